"""The page shows what is so, and answers an impatient mouse and the keyboard."""

import re

import pytest
import yaml
from playwright.sync_api import expect

from tests.ui.driving import CONTEXT, button, edit, last_prompt, new_chat, open_tab, pick, say, start_saying

pytestmark = pytest.mark.slow


def settings(server):
    return yaml.safe_load(server.http.get("/ui/export/settings").text)


def test_seven_replies_at_once_leave_the_page_working(page, server):
    for number in range(7):
        new_chat(page)
        start_saying(page, f"{number} forever")
        expect(page.locator(".reply")).to_contain_text("forever forever")
    page.get_by_label("Search chats").fill("0 forever")
    expect(page.locator(".entry")).to_have_text(["0 forever"])
    chats = [f"/ui/chats/{chat['id']}" for chat in server.http.get("/ui/chats?limit=7").json()]
    writing = [bool(server.http.get(chat).json()["writing"]) for chat in chats]
    for chat in chats[1:]:
        server.http.post(f"{chat}/deleted", json={"deleted": True})
    page.get_by_label("Message").press("Escape")
    expect(page.locator(".note")).to_contain_text("Stopped")
    assert writing == [True] * 7

    # Behind a proxy that passes no sockets, a reply still comes.
    page.evaluate("""() => {
        window.WebSocket = class extends WebSocket { constructor(url) { super(`${url}/absent`) } }
    }""")
    new_chat(page)
    start_saying(page, "proxied forever")
    expect(page.locator(".reply")).to_contain_text("forever forever")
    button(page, "Stop").click()
    expect(page.locator(".note")).to_contain_text("Stopped")
    assert any(url.endswith("/reply") for url in page.asked)


def test_the_prompt_the_figures_and_the_meter_are_those_of_what_is_shown(page):
    meter, last = page.locator(".meter"), page.locator(".last")
    say(page, "a hello")
    edit(page.locator(".user"), "b c hello", "Save and resend")
    expect(meter).to_have_text(re.compile("^7 /"))
    button(page, "Previous version").press("Enter")
    expect(meter).to_have_text(re.compile("^6 /"))
    expect(button(page, "Next version")).to_be_focused()
    assert last_prompt(page) == "a hello"

    edit(page.locator(".user"), "a b c d hello", "Save")
    expect(meter).to_have_text(re.compile("^9 /"))
    edit(last, "Good", "Save")
    expect(meter).to_have_text(re.compile("^6 /"))
    button(last, "Continue").click()
    expect(last.locator(".note")).to_contain_text("4 tokens added")
    expect(page.get_by_label("Message")).to_be_focused()
    expect(meter).to_have_text(re.compile("^9 /"))


def test_a_double_click_acts_once(page, server):
    say(page, "twice hello")
    say(page, "again hello")
    button(page.locator(".last"), "Remove the last turn").dblclick(delay=100)
    page.get_by_label("Message").fill("forever")
    button(page, "Send").dblclick(delay=100)  # Stop takes its place
    expect(page.locator(".reply").last).to_contain_text("forever forever")
    page.keyboard.press("Escape")
    expect(page.locator(".last .note")).to_contain_text("Stopped")
    expect(page.locator(".said")).to_have_text(["twice hello", "forever"])
    assert sum(url.endswith("/stop") for url in page.asked) == 1

    button(page.locator(".user").first, "Branch from here").dblclick()
    say(page, "last hello")
    assert len(server.http.get("/ui/chats", params={"search": "twice hello (branch)"}).json()) == 1


def test_settings_show_what_is_saved(page, server):
    temperature, notice = page.get_by_label("number input for Temperature"), page.locator(".notice")
    open_tab(page, "Settings")
    expect(temperature).to_have_value("0.7")
    presets = page.get_by_label("Sampling preset")
    presets.focus()
    presets.press("ArrowDown")
    expect(page.locator("[role=option].active")).to_contain_text("Creative")
    presets.press("Enter")
    expect(temperature).to_have_value("1")
    assert settings(server)["preset"] == "Creative"

    temperature.fill("5")
    expect(notice).to_have_text("Saved")
    page.get_by_label("number input for Top-p").fill("7")
    expect(notice).to_contain_text("must be between 0 and 1. It is still 1")
    expect(temperature).to_have_value("5")
    assert settings(server)["temperature"] == 5
    page.get_by_label("Context limit").fill("99999")
    expect(notice).to_contain_text(f"context ends at {CONTEXT:,} tokens")

    expect(page.get_by_label("Save these values as")).to_have_value("")
    page.get_by_label("Save these values as").fill("Balanced")
    button(page, "Save preset").click()
    expect(notice).to_contain_text("Balanced is built in")


def test_compare_loads_a_model_with_its_saved_options(page, home):
    (home / "data/models.yaml").write_text("models: {plain: {bits: 8, group_size: 64}}")
    open_tab(page, "Compare")
    expect(page.get_by_label("Model A")).to_have_value("scripted")
    pick(page, "Model A", "plain")
    button(page, "Compare").click()
    expect(page.locator(".sides .card").first).to_contain_text(re.compile("8-bit.*64"))
    (home / "data/models.yaml").unlink()
    page.keyboard.press("Escape")
    expect(page.locator(".verdict")).to_have_text("Stopped.")


def test_tabbing_quickly_leaves_no_list_open(page):
    open_tab(page, "Compare")
    page.get_by_label("Model A").focus()
    for _ in range(4):
        page.keyboard.press("Tab")
    expect(page.get_by_label("Prompt", exact=True)).to_be_focused()
    expect(page.get_by_role("listbox").filter(visible=True)).to_have_count(0)
