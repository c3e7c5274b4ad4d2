"""The other tabs in Chromium, against a real server."""

import re

import pytest
import yaml
from playwright.sync_api import expect

from tests.library.samples import TAVERN, card_png
from tests.ui.driving import MARKUP, button, downloaded, last_prompt, open_tab, pick, say, upload

pytestmark = pytest.mark.slow


def test_a_card_is_imported_edited_and_chatted_with_as_text(page, home):
    name = f'A/B: "C"? {MARKUP}'
    open_tab(page, "Characters")
    upload(page, "Import", "package.json", b'{"name": "left-pad"}')
    expect(page.get_by_role("alert")).to_contain_text("package.json: it is not a character card")
    card = TAVERN | {"name": name, "first_mes": "<script>window.ran=1</script> Hi {{user}}"}
    upload(page, "Import", "card.png", card_png(chara={"spec": "chara_card_v2", "data": card}))
    expect(page.get_by_label("Name", exact=True)).to_have_value(name)
    expect(page.locator(".people button")).to_have_text([name])
    expect(page.locator(".people img")).to_have_js_property("naturalHeight", 256)

    page.get_by_label("Calls you").fill("Sailor")
    button(page, "Save").click()
    expect(page.locator(".notice")).to_have_text(f"Saved {name}")
    assert yaml.safe_load(downloaded(page, button(page, "Export"))[1])["your_name"] == "Sailor"

    button(page, "Start a chat").click()
    expect(page.locator(".reply")).to_have_text("<script>window.ran=1</script> Hi Sailor")
    expect(page.locator(".speaker")).to_have_text(name)
    say(page, "hello")
    assert "A storm; Sailor knocks." in last_prompt(page)
    assert not any("dog.png" in url and "picture" not in url for url in page.asked)

    open_tab(page, "Characters")
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete").click()
    expect(page.locator(".people")).to_contain_text("No characters yet")
    assert list(home.glob("data/characters/*.*")) == []


def test_settings_and_presets_persist(page, home):
    temperature = page.get_by_label("number input for Temperature")
    open_tab(page, "Settings")
    expect(temperature).to_have_value("0.7")
    pick(page, "Sampling preset", "Precise")
    expect(temperature).to_have_value("0.2")
    upload(page, "Import", "Old one.txt", b"temperature=1.3\r\npenalty_alpha=0.6\r\n")
    expect(page.locator(".notice")).to_contain_text("Not used from Old one.txt: penalty_alpha")
    expect(temperature).to_have_value("1.3")

    temperature.fill("0.4")
    expect(page.locator(".notice")).to_have_text("Saved")
    page.get_by_label("Save these values as").fill("Mine")
    button(page, "Save preset").click()
    expect(page.get_by_label("Sampling preset")).to_have_value("Mine")
    page.get_by_label("Save these values as").fill("Old one")
    button(page, "Save preset").click()
    expect(page.locator(".notice")).to_contain_text("Another preset is called Old one")
    page.get_by_label("Save these values as").fill("Mine")
    button(page, "Save preset").click()
    expect(page.locator(".notice")).to_have_text("Saved the preset Mine")
    saved = yaml.safe_load((home / "data/presets/Mine.yaml").read_text())
    assert (saved["temperature"], saved["top_k"]) == (0.4, 50)
    page.get_by_label("System prompt").fill("Pasted")
    expect(page.locator(".notice")).to_have_text("Saved")
    pick(page, "Theme", "Dark")
    expect(page.locator("body.dark")).to_be_attached()

    page.reload()
    open_tab(page, "Settings")
    expect(temperature).to_have_value("0.4")
    expect(page.get_by_label("System prompt")).to_have_value("Pasted")
    expect(page.locator("body.dark")).to_be_attached()
    exported = yaml.safe_load(downloaded(page, button(page, "Export settings"))[1])
    assert (exported["preset"], exported["custom_system_message"]) == ("Mine", "Pasted")
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete").click()
    expect(page.get_by_label("Sampling preset")).to_have_value("Balanced")


def test_the_notebook_completes_stops_undoes_and_shows_alternatives(page):
    text = page.get_by_label("Notebook text")
    open_tab(page, "Notebook")
    text.fill("🙂 hello")
    button(page, "Generate").click()
    expect(text).to_have_value("🙂 hello Good **day** to you.")
    expect(page.locator(".notebook .note")).to_contain_text("6 tokens in all")

    page.get_by_label("Colour by probability").check()
    expect(page.locator(".tokens mark")).to_have_text(["Good", "**day**", "to", "you."])
    text.press("Control+End")
    expect(page.locator(".alternatives p")).to_contain_text("you. had 100.0%")
    expect(page.locator(".alternatives button")).to_have_count(5)
    button(page, "Undo").click()
    expect(text).to_have_value("🙂 hello")

    text.fill("forever")
    page.get_by_label("new tokens").fill("30000")
    text.press("Control+Enter")
    expect(text).to_have_value(re.compile("forever forever"))
    button(page, "Stop").click()
    expect(text).to_be_editable()
    assert len(text.input_value().split()) < 30000

    with page.expect_response(lambda response: response.request.post_data == '{"text":"kept"}'):
        text.fill("kept")
    page.reload()
    open_tab(page, "Notebook")
    expect(text).to_have_value("kept")


def test_generate_cannot_overwrite_a_notebook_that_has_not_been_read(page, server):
    server.http.post("/ui/notebook", json={"text": "precious"})
    page.route("**/ui/notebook", lambda route: route.abort())
    page.reload()
    open_tab(page, "Notebook")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    button(page, "Generate").click()
    page.wait_for_timeout(300)
    assert server.http.get("/ui/notebook").json() == "precious"


def test_compare_marks_where_two_models_part_and_plots_their_speed(page, server):
    open_tab(page, "Compare")
    expect(page.get_by_label("Model A")).to_have_value("scripted")
    pick(page, "Model B", "plain")
    pick(page, "Send it as", "Text to continue")
    page.get_by_label("Prompt", exact=True).fill("hello")
    button(page, "Compare").click()
    expect(page.locator(".written mark")).to_have_text(["**day**", "night"])
    expect(page.locator(".verdict")).to_contain_text("They agree for 1 token,")
    expect(page.locator(".measured")).to_have_text(
        [re.compile(r"tokens/s.*MiBweights a token\d+ MiBprocess")] * 2
    )
    expect(page.locator(".plot ul")).to_contain_text("plain · 4-bit")

    workers = len(server.children())
    button(page, "Compare").click()
    expect(page.locator(".sides")).to_contain_text("Loading…")
    button(page, "Stop").click()
    expect(page.locator(".verdict")).to_have_text("Stopped.")
    server.wait_until(lambda: len(server.children()) <= workers)


def test_switching_to_a_model_with_no_template_and_back(page, home):
    open_tab(page, "Models")
    expect(page.get_by_role("row", name="plain")).to_contain_text("llamafloat16-bit")
    page.get_by_label("Context size").fill("1")  # both models have the same, which would hide the update
    pick(page, "Model to load", "plain")
    expect(page.get_by_label("Context size")).to_have_value("32768")
    page.get_by_label("Context size").fill("500")
    pick(page, "Precision", "8-bit")
    button(page, "Load with these options").click()
    expect(page.locator("#model")).to_have_text("plain8-bit")
    expect(page.get_by_role("row", name="plain")).to_contain_text("Loaded as llama, rtn, 8-bit")
    expect(page.get_by_text("Rounding to 8 bits while loading costs next to nothing")).to_have_count(1)
    remembered = yaml.safe_load((home / "data/models.yaml").read_text())["models"]["plain"]
    assert (remembered["bits"], remembered["context_size"]) == (8, 500)

    open_tab(page, "Chat")
    say(page, "hello")
    assert last_prompt(page) == "User: hello\nAssistant:"
    expect(page.locator(".meter")).to_contain_text("/ 500 tokens")

    open_tab(page, "Models")
    button(page, "Unload plain").click()
    expect(page.locator("#model")).to_have_text("No model")
    button(page, "Load scripted").click()
    expect(page.locator("#model")).to_have_text("scripted16-bit")


def test_a_flag_is_no_hub_id_and_quantizing_can_be_cancelled(page):
    open_tab(page, "Models")
    page.get_by_label("Hugging Face id").fill("--force")
    button(page, "Download").click()
    expect(page.get_by_role("alert")).to_contain_text("'--force' is not a Hugging Face id")

    expect(page.get_by_label("Model to quantize")).to_have_value("scripted")
    button(page, "Quantize").click()
    button(page.locator("#jobs"), "Cancel").click()
    expect(page.locator("#jobs")).to_contain_text("Quantize scriptedCancelled")
