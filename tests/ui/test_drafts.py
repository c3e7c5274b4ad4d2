"""What a person typed or attached survives, and stays with the chat in which they began it."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.library.samples import FULL_CARD, pdf
from tests.ui.driving import (
    allow_saves,
    button,
    last_prompt,
    new_chat,
    open_chat,
    open_tab,
    refuse_saves,
    say,
    start_saying,
    upload,
)

pytestmark = pytest.mark.slow


def test_each_chat_keeps_its_draft_files_and_open_edit_through_a_failed_save_and_a_reload(page, server):
    box, files = page.get_by_label("Message"), page.locator(".composer .file")
    editor = page.get_by_label("Edited text")
    say(page, "drafting hello")
    upload(page, "Attach a file", "notes.txt", b"some words")
    expect(files).to_have_text(["notes.txt"])
    box.fill("for the first")
    button(page.locator(".user"), "Edit").click()
    editor.fill("half an edit")

    new_chat(page)
    expect(box).to_have_value("")
    expect(files).to_have_count(0)
    refuse_saves(page, "/ui/drafts")
    box.fill("for a new one")
    expect(page.locator(".unsaved")).to_contain_text("Disk full")
    page.evaluate("sessionStorage.typed = 'from the last release'")
    page.reload()
    expect(box).to_have_value("for a new one\nfrom the last release")
    expect(page.locator(".unsaved")).to_be_visible()
    allow_saves(page)
    server.wait_until(lambda: "last release" in server.http.get("/ui/drafts").text)
    expect(page.locator(".unsaved")).to_have_count(0)

    open_chat(page, "drafting hello")
    expect(box).to_have_value("for the first")
    expect(files).to_have_text(["notes.txt"])
    expect(editor).to_have_value("half an edit")
    editor.press("Escape")
    expect(editor).to_have_count(0)
    button(page, "Undo").click()
    button(page, "Save").click()
    expect(page.locator(".said")).to_have_text(["half an edit"])
    expect(editor).to_have_count(0)
    box.press("Enter")
    expect(page.locator(".user .file")).to_have_text(["notes.txt"])
    expect(box).to_have_value("")
    expect(files).to_have_count(0)


def test_a_message_that_waits_for_its_file_goes_to_the_chat_where_it_was_sent(page):
    say(page, "waiting hello")
    page.evaluate("""() => {
        const real = fetch, held = new Promise(resolve => (window.release = resolve));
        window.fetch = (url, options) => (/attach/.test(url) ? held : Promise.resolve())
            .then(() => real(url, options));
    }""")
    upload(page, "Attach a file", "long.pdf", pdf("many pages"))
    expect(page.locator(".composer .files")).to_contain_text("Reading long.pdf")
    start_saying(page, "read hello")
    expect(page.locator(".composer .files")).to_contain_text("Will be sent once read")
    new_chat(page)
    page.get_by_label("Message").fill("unrelated")
    with page.expect_response("**/ui/send"):
        page.evaluate("release()")

    open_chat(page, "waiting hello")
    expect(page.locator(".said")).to_have_text(["waiting hello", "read hello"])
    expect(page.locator(".user .file")).to_have_text(["long.pdf"])
    new_chat(page)
    expect(page.get_by_label("Message")).to_have_value("unrelated")


def test_the_trash_gives_a_chat_back_and_escape_closes_it(page):
    say(page, "binned hello")
    button(page.locator(".entry[aria-current=true]"), "Chat options").press("Enter")
    page.keyboard.press("ArrowUp")
    page.keyboard.press("Enter")
    expect(button(page, "binned hello")).to_have_count(0)
    button(page, "Trash").click()
    button(page, "Restore binned hello").click()
    expect(page.locator(".said")).to_have_text(["binned hello"])
    expect(page.locator(".entry[aria-current=true]")).to_have_text("binned hello")

    button(page, "Trash").click()
    page.get_by_label("Message").press("Escape")
    expect(button(page, "Trash")).to_be_visible()


def test_the_notebooks_undo_spares_what_was_typed_and_a_failed_save_is_tried_again(page, server):
    text = page.get_by_label("Notebook text")
    open_tab(page, "Notebook")
    text.fill("hello")
    button(page, "Generate").click()
    expect(text).to_have_value("hello Good **day** to you.")
    expect(text).to_be_editable()
    refuse_saves(page, "/ui/notebook")
    text.press("Control+End")
    text.press_sequentially(" to me")
    text.press("Control+Home")
    text.press_sequentially("oh ")
    expect(page.locator(".unsaved")).to_contain_text("not saved yet. Disk full")

    # An alternative takes the place of all that follows it, until Undo.
    page.get_by_label("Colour by probability").check()
    text.evaluate("area => area.setSelectionRange(10, 10)")
    text.press("ArrowRight")
    page.locator(".alternatives button").first.click()
    expect(text).to_have_value("oh hello Good **day** to you.")
    expect(text).to_be_editable()

    page.reload()
    open_tab(page, "Notebook")
    button(page, "Undo").click()
    expect(text).to_have_value("oh hello Good **day** to you. to me")
    button(page, "Undo").click()
    expect(text).to_have_value("oh hello to me")
    expect(button(page, "Undo")).to_be_disabled()
    allow_saves(page)
    server.wait_until(lambda: server.http.get("/ui/notebook").json() == "oh hello to me")

    # Esc stops it even when the focus is not in the text.
    text.fill("forever")
    page.get_by_label("new tokens").fill("30000")
    button(page, "Generate").click()
    expect(text).to_have_value(re.compile("forever forever"))
    page.keyboard.press("Escape")
    expect(button(page, "Generate")).to_be_focused()
    assert len(text.input_value().split()) < 30000


def test_an_open_edit_of_a_character_waits_and_saving_keeps_its_greetings_and_lore(page, home):
    context, note = page.get_by_role("textbox", name=re.compile("^Context")), page.locator(".edited")
    name = page.get_by_label("Name", exact=True)
    open_tab(page, "Characters")
    upload(page, "Import", "card.json", json.dumps(FULL_CARD).encode())
    expect(page.get_by_text("alternate greetings (2), lorebook entries (4)")).to_be_visible()
    context.fill("Rewritten.")
    button(page, "New character").click()
    expect(note).to_have_text("Unsaved changes wait in: Zoë.")
    name.fill("Nobody")
    button(page, "Discard them").click()
    expect(name).to_have_value("")

    page.reload()
    open_tab(page, "Characters")
    button(page, "Zoë").click()
    expect(context).to_have_value("Rewritten.")
    name.fill("Ida")
    button(page, "Save").click()
    expect(button(page, "Ida")).to_be_visible()
    expect(note).to_be_hidden()

    button(page, "Start a chat").click()
    button(page, "Next version").click()
    expect(page.locator(".reply")).to_have_text("Go away, User.")
    say(page, "the light hello")
    assert last_prompt(page) == "It is 1890.\nRewritten.\nIda lit the lamp. Go away, User. the light hello"
    (home / "data/characters/Zoë.yaml").unlink()


def test_the_prompts_of_compare_and_settings_survive_a_failed_save_and_a_reload(page, server):
    prompt, compared = page.get_by_label("System prompt"), page.get_by_label("Prompt", exact=True)
    open_tab(page, "Compare")
    expect(page.get_by_label("Model A")).to_have_value("scripted")
    compared.fill("A hard question")
    open_tab(page, "Settings")
    expect(page.get_by_label("Your name")).to_have_value("User")
    refuse_saves(page, "/queue/join")
    prompt.fill("Long and careful")
    page.reload()
    allow_saves(page)
    open_tab(page, "Settings")
    expect(prompt).to_have_value("Long and careful")
    server.wait_until(lambda: "Long and careful" in server.http.get("/ui/export/settings").text)
    open_tab(page, "Compare")
    expect(compared).to_have_value("A hard question")
