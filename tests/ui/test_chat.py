"""The Chat tab in Chromium, against a real server."""

import json
import re
import signal
import time

import pytest
from playwright.sync_api import expect

from tests.library.samples import pdf
from tests.photos import saved, turned
from tests.ui.driving import (
    CONTEXT,
    MARKUP,
    button,
    downloaded,
    edit,
    last_generation,
    last_prompt,
    open_tab,
    say,
    start_saying,
    upload,
)

pytestmark = pytest.mark.slow

GOOD_DAY = "Good day to you."


def test_replies_show_their_speed_and_markup_shows_as_text(server, page):
    expect(page.locator("#model")).to_contain_text("scripted")
    say(page, "hello")
    expect(page.locator(".reply strong")).to_have_text("day")
    expect(page.locator(".note")).to_contain_text("tokens/s · 5 tokens · first in")
    expect(page.locator(".meter")).to_have_text("5 / 32,768 tokens")
    expect(page.get_by_label("Message")).to_have_value("")
    shown_speed = float(page.locator(".note").inner_text().split()[0])
    assert shown_speed == pytest.approx(last_generation(server)[0], abs=0.06)

    say(page, f"{MARKUP} markup")
    expect(page.locator(".reply").last).to_have_text("<b>bold</b> <script>window.ran=1</script> cat ${6*7}")
    expect(page.locator(".chat").locator("img, b, script, .said i")).to_have_count(0)
    assert last_prompt(page) == f"hello Good **day** to you. {MARKUP} markup"
    assert not any(url.endswith(("cat.png", "dog.png")) for url in page.asked)


def test_regenerate_step_edit_continue_branch_and_remove(page):
    said, replies, last = page.locator(".said"), page.locator(".reply"), page.locator(".last")
    say(page, "hello")
    edit(last, "Good", "Save")
    expect(replies).to_have_text(["Good"])
    button(last, "Continue").click()
    expect(replies).to_have_text([GOOD_DAY])
    edit(last, "My words", "Save")
    expect(replies).to_have_text(["My words"])

    button(last, "Regenerate").click()
    expect(last.locator(".stepper")).to_have_text("2 / 2")
    expect(replies).to_have_text([GOOD_DAY])
    button(last, "Previous version").click()
    expect(replies).to_have_text(["My words"])

    say(page, "again hello")
    edit(page.locator(".user").last, "day to", "Save and resend")
    expect(replies).to_have_text(["My words", "you."])
    button(last, "Remove the last turn").click()
    expect(page.get_by_label("Message")).to_have_value("day to")
    expect(said).to_have_text(["hello", "again hello"])
    button(page, "Undo").click()
    expect(said).to_have_text(["hello", "day to"])

    button(page.locator(".assistant").first, "Branch from here").click()
    expect(page.locator(".entry[aria-current=true]")).to_have_text("hello (branch)")
    expect(replies).to_have_text(["My words"])


def test_a_reply_streams_through_a_reload_and_in_a_second_tab_until_it_is_stopped(server, page):
    start_saying(page, "forever")
    expect(page.locator(".reply")).to_contain_text("forever forever")
    with page.context.new_page() as other:
        other.goto(server.url)  # it opens the newest chat
        expect(button(other, "Stop")).to_be_visible()  # or a slow reload would leave the reply unwatched
        page.reload()
        button(page, "Stop").click()
        for tab in (page, other):
            expect(tab.locator(".note")).to_contain_text("Stopped")
        made = last_generation(server)[1]
        assert made < CONTEXT - 1
        assert len(page.locator(".reply").inner_text().split()) == made

        edit(page.locator(".last"), "short", "Save")
        expect(page.locator(".editor")).to_have_count(0)
        say(page, "first hello")
        say(other, "second hello")  # this tab has not seen the first
        expect(other.locator(".said")).to_have_text(["forever", "first hello", "second hello"])


def test_a_slow_save_leaves_the_focus_where_the_user_has_put_it_since(server, page):
    say(page, "hello")
    server.process.send_signal(signal.SIGSTOP)
    try:
        edit(page.locator(".last"), "short", "Save")
        page.get_by_label("Message").fill("next")
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect(page.locator(".editor")).to_have_count(0)
    assert page.get_by_label("Message").evaluate("input => input === document.activeElement")


def test_a_long_reply_reaches_the_page_in_few_updates(server):
    server.http.post("/ui/import/settings?name=s", content="max_new_tokens: 2000\ncharacter: ''")
    chat = server.http.post("/ui/send", json={"text": "forever"}).json()["id"]
    *changes, end = map(json.loads, server.http.get(f"/ui/chats/{chat}/reply").iter_lines())
    reply = end["chat"]["messages"][-1]
    assert reply["text"].split() == ["forever"] * 2000
    seconds = 2000 / reply["details"]["tokens_per_second"]
    assert len(changes) <= 2 + 10 * seconds


def test_code_formulas_and_reasoning(page):
    code = "def f():\n    return '<b>'\n"
    say(page, "hello")
    edit(page.locator(".last"), f"<think>secret</think>So $x^2$:\n```python\n{code}```", "Save")
    expect(page.locator(".reply .katex msup")).to_be_attached()
    expect(page.locator(".reply .k").first).to_have_text("def")
    expect(page.get_by_text("secret")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text("secret")).to_be_visible()
    button(page.locator(".code"), "Copy").click()
    expect(button(page, "Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == code


PASTE = """([kind, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], `${kind}.png`));
    const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
    const event = kind === "paste" ? new ClipboardEvent(kind, options) : new DragEvent(kind, options);
    document.querySelector("[aria-label=Message]").dispatchEvent(event);
}"""


def test_pictures_are_pasted_dropped_or_attached_and_stay_with_their_message(page):
    for kind in ("paste", "drop"):
        page.evaluate(PASTE, [kind, list(saved())])
    upload(page, "Attach a file", "photo.jpg", turned())
    expect(page.locator(".composer img")).to_have_count(3)
    button(page, "Remove drop.png").click()
    page.reload()
    expect(page.locator(".composer img")).to_have_count(2)
    say(page, "hello")
    expect(page.locator(".failure")).to_contain_text("cannot see pictures")
    page.reload()
    expect(page.locator(".user").get_by_alt_text("photo.jpg")).to_have_js_property("naturalWidth", 64)
    expect(page.locator(".user img")).to_have_count(2)
    button(page, "Remove the last turn").click()
    expect(page.locator(".composer img")).to_have_count(2)


def test_attachments_and_old_turns_that_are_dropped(server, page):
    open_tab(page, "Settings")
    expect(page.get_by_label("Your name")).to_have_value("User")
    page.get_by_label("System prompt").fill("Stay")
    page.get_by_label("Context limit").fill("24")
    kept = ("custom_system_message: Stay", "truncation_length: 24")
    server.wait_until(lambda: all(line in server.http.get("/ui/export/settings").text for line in kept))
    open_tab(page, "Chat")

    upload(page, "Attach a file", "photo.jpg", b"\xff\xd8\xff\xe0")
    expect(page.get_by_role("alert")).to_contain_text("photo.jpg: The picture is")
    upload(page, "Attach a file", "paper.pdf", pdf("one two three four five six seven"))
    say(page, "and hello")
    expect(page.locator(".user .file")).to_have_text("paper.pdf")
    assert "five six seven" in last_prompt(page)

    say(page, "a b c d e f hello")
    expect(page.locator(".dropped")).to_contain_text("2 old messages left out")
    assert last_prompt(page) == "Stay a b c d e f hello"


def test_import_search_rename_export_delete_and_undo(page):
    rows = [[f"question {index}", f"answer {index}"] for index in range(500)]
    upload(page, "Import chats", "log.json", json.dumps({"internal": rows}).encode("utf-16"))
    expect(page.locator(".reply").last).to_be_in_viewport()
    expect(page.locator(".turn")).to_have_count(40)
    button(page, "Show earlier (960 messages)").click()
    expect(page.locator(".said").first).to_have_text("question 460")

    page.get_by_label("Search chats").fill("ANSWER 123")
    expect(page.locator(".entry")).to_have_text(["question 0"])

    def menu(item):
        button(page, "Chat options").click()
        return page.get_by_role("menuitem", name=item)

    menu("Rename").click()
    page.get_by_label("Chat title").fill("<i>Zoë</i>")
    page.get_by_label("Chat title").press("Enter")
    expect(page.locator(".entry, .conversation > header h2")).to_have_text(["<i>Zoë</i>"] * 2)
    name, text = downloaded(page, menu("Export as JSON"))
    assert (name, len(json.loads(text)["messages"])) == ("_i_Zoë__i_.json", 1000)
    assert downloaded(page, menu("Export as Markdown"))[1].endswith("## Assistant\n\nanswer 499\n")

    menu("Delete").click()
    expect(page.locator(".entry, .turn")).to_have_count(0)
    button(page, "Undo").click()
    expect(page.locator(".reply").last).to_have_text("answer 499")


def test_at_phone_width_every_tab_fits_and_the_input_is_in_view(page):
    page.set_viewport_size({"width": 375, "height": 667})
    say(page, f"{'w' * 200} hello")
    expect(page.get_by_label("Message")).to_be_in_viewport(ratio=1)
    edit(page.locator(".last"), "".join(f"{'  ' * depth}- w{depth}\n" for depth in range(60)), "Save")
    deepest = page.locator(".reply .verbatim")
    expect(deepest).to_contain_text("w59")
    box = deepest.bounding_box()
    assert box["x"] + 50 < box["x"] + box["width"] <= 375
    button(page, "Show or hide the chats").click()
    button(page, "New chat").click()
    expect(page.get_by_role("navigation")).to_be_hidden()
    for name in ("Notebook", "Compare", "Characters", "Settings", "Chat"):
        open_tab(page, name)
        panel = page.get_by_role("tabpanel")
        expect(panel.get_by_role("textbox").first).to_be_visible()
        expect(page.locator("#model")).to_be_in_viewport(ratio=1)
        assert panel.evaluate("panel => panel.scrollWidth") <= 375


def test_a_long_model_name_covers_neither_the_logo_nor_a_tab(page):
    expect(page.locator("#model")).to_contain_text("scripted")
    page.locator("#model .name").evaluate("name => name.textContent = 'long'.repeat(40)")
    for width in (320, 1024, 1280):
        page.set_viewport_size({"width": width, "height": 667})
        left = page.get_by_role("tab").last if width > 320 else page.locator("#top h1")
        other, pill = left.bounding_box(), page.locator("#model").bounding_box()
        assert 90 < other["x"] + other["width"] <= pill["x"] <= width - pill["width"]


def test_a_chat_shows_the_present_name_of_its_character(server, home):
    server.http.post("/ui/import/character?name=a", content="name: Ada\ncontext: Dry.")
    server.http.post("/ui/draft", json={"character": "Ada"})
    chat = server.http.post("/ui/send", json={"text": "hello"}).json()["id"]
    file = home / "data/characters/Ada.yaml"
    file.write_text("name: Bea\ncontext: Dry.")
    shown = server.http.get(f"/ui/chats/{chat}").json()["character"]
    file.unlink()
    assert shown == "Bea"


def test_no_file_can_be_fetched_or_uploaded_through_gradio(server, home):
    (home / "gradio/note.txt").write_text("private")
    for file in (home / "gradio/note.txt", home / "data/chats.sqlite", "data/chats.sqlite"):
        assert (home / file).exists()
        for route in (
            "/gradio_api/file=",
            "/gradio_api/file/",
            "/file=",
            "/static/",
            "/assets/",
            "/ui/static/",
        ):
            assert server.http.get(f"{route}{file}").status_code in (403, 404)
    assert server.http.get("/ui/picture", params={"name": "../chats.sqlite"}).status_code == 404
    assert server.http.post("/gradio_api/upload", files={"files": b"x"}).status_code == 404


def test_a_long_prompt_shows_its_progress_until_it_is_stopped(page, server):
    reading = page.get_by_role("progressbar", name="Reading the prompt")

    def shows_after_a_slice_of_work():
        """A fast processor would otherwise read the whole prompt before the bar is due."""
        server.signal_children(signal.SIGCONT)
        time.sleep(0.005)
        server.signal_children(signal.SIGSTOP)
        return reading.is_visible()

    server.signal_children(signal.SIGSTOP)
    try:
        start_saying(page, "to " * 24000)
        server.wait_until(shows_after_a_slice_of_work)
        expect(reading).to_have_text(re.compile(r"Reading the prompt: [\d,]+ of 24,000 tokens"))
        page.keyboard.press("Escape")
    finally:
        server.signal_children(signal.SIGCONT)
    expect(page.locator(".last .note")).to_be_attached()
    expect(reading).to_have_count(0)
