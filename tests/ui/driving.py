"""What a user does in the page."""

import re

from playwright.sync_api import expect

CONTEXT = 32768  # "forever" takes long enough to fill it that it can be stopped
ROOMY = ("--ctx-size", CONTEXT, "--threads", 1)
GENERATED = re.compile(r"Output generated in \S+ seconds \((\S+) tokens/s, (\d+) tokens, context (\d+)")
MARKUP = "<img/src=/dog.png><i>*mine*</i>{{7}}${7}"
# Playwright's own routing would turn the browser's cache off, which costs each load seconds.
REFUSING_FETCH = """window.realFetch ??= fetch;
window.fetch = async (url, options) =>
    options?.method === "POST" && new URL(url, location).pathname.endsWith(sessionStorage.refused)
        ? Response.json({ error: "Disk full" }, { status: 507 })
        : realFetch.call(window, url, options);
undefined"""


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def start_saying(page, text):
    expect(button(page, "Send")).to_be_visible()
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def say(page, text):
    """Returns once the reply is whole."""
    start_saying(page, text)
    expect(page.locator(".said").last).to_have_text(text)
    expect(page.locator(".last .note")).to_be_attached()


def edit(turn, text, finish):
    button(turn, "Edit").click()
    turn.get_by_label("Edited text").fill(text)
    button(turn, finish).click()


def new_chat(page):
    button(page, "New chat").click()
    expect(page.locator(".welcome")).to_be_visible()


def open_chat(page, title):
    button(page, title).click()
    expect(page.locator(".conversation > header h2")).to_have_text(title)


def open_tab(page, name):
    page.get_by_role("tab", name=name).click()


def pick(page, label, option):
    page.get_by_label(label, exact=True).click()
    page.get_by_role("option", name=option, exact=True).click()


def upload(page, control, name, data):
    with page.expect_file_chooser() as chooser:
        button(page, control).click()
    chooser.value.set_files({"name": name, "mimeType": "application/octet-stream", "buffer": data})


def refuse_saves(page, path):
    """Every POST to this path fails, through reloads, until `allow_saves`."""
    page.add_init_script(REFUSING_FETCH)
    page.evaluate(REFUSING_FETCH)
    page.evaluate("path => sessionStorage.setItem('refused', path)", path)


def allow_saves(page):
    page.evaluate("sessionStorage.removeItem('refused')")


def downloaded(page, control):
    with page.expect_download() as download:
        control.click()
    return download.value.suggested_filename, download.value.path().read_text()


def last_prompt(page):
    button(page, "Show prompt").click()
    expect(page.get_by_role("dialog")).to_be_visible()
    text = page.locator("dialog pre").text_content()
    button(page, "Close").click()
    return text


def last_generation(server):
    """(tokens/s, tokens, context) in the log."""
    speed, made, context = GENERATED.findall(server.log)[-1]
    return float(speed), int(made), int(context)
