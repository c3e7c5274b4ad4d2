import re
from html import unescape

import pytest
from hypothesis import given
from hypothesis import strategies as st

from halfbyte.modules.ui.routes.markdown import GrowingMarkdown, Markdown
from halfbyte.modules.ui.tabs.plot import axis

MARKDOWN = Markdown()
PIECES = [
    "word",
    "\n",
    "\n\n",
    "\r\n",
    "1. ",
    "2",
    "- ",
    "  ",
    "    ",
    "# ",
    "---",
    "```",
    "```py\n",
    "> ",
    "**",
]
PIECES += ["$$", "\\(", "\\)", "<b>", "|a|\n|-|\n"]


def uncoloured(html):
    return unescape(re.sub(r"</?span[^>]*>", "", html))


@given(st.lists(st.sampled_from(PIECES), min_size=10, max_size=40))
def test_a_growing_text_always_shows_as_it_would_whole(pieces):
    growing, shown, text = GrowingMarkdown(MARKDOWN), [], ""
    for piece in pieces:
        text += piece
        keep, blocks = growing.update(text)
        shown[keep:] = blocks
        assert uncoloured("".join(shown)) == uncoloured(MARKDOWN.render(text))


def test_an_update_carries_only_the_blocks_that_changed():
    growing, text = GrowingMarkdown(MARKDOWN), "A paragraph.\n\n" * 500
    growing.update(text + "The")
    assert growing.update(text + "The end") == (500, ["<p>The end</p>\n"])


@pytest.mark.parametrize(
    ("text", "formulas"),
    [
        (r"So $a_1 * b_2 * c$ and \(x<y\).", ["a_1 * b_2 * c", "x&lt;y"]),
        ("It is:\n\\[\n\\frac12\n\\]\nand\n\n$$\nx\n- y\n$$", [r"\frac12", "x\n- y"]),
        ("It costs $5 or $6, and `$x$` is code.", []),
    ],
)
def test_formulas_are_found_and_money_is_not(text, formulas):
    assert re.findall(r'class="math[^>]*>([^<]*)', MARKDOWN.render(text)) == formulas


@pytest.mark.parametrize(
    "text",
    [
        "<i>",
        "```<i>\n<i>\n```",
        "```html\n<i>\n```",
        "$<i>$",
        "![<i>](/x.png)",
        '[a](/"><i>)',
        "[a](javascript:b)",
    ],
)
def test_nothing_in_a_reply_becomes_markup_of_its_own(text):
    assert not re.search('<i>|<img|href="javascript', MARKDOWN.render(text))


@pytest.mark.parametrize("indent", ["", "   "])
def test_a_fence_under_a_list_item_holds_its_code_however_that_is_indented(indent):
    html = uncoloured(MARKDOWN.render(f"1. So:\n\n   ```py\n{indent}a = 1\n{indent}b\n   ```\n\n2. Next"))
    assert re.findall("<code>(.*?)</code>", html, re.DOTALL) == ["a = 1\nb\n"]


def test_code_with_no_fence_keeps_its_indentation():
    assert uncoloured(MARKDOWN.render("if a:\n    b")) == "<p>if a:<br>    b</p>\n"


@given(st.floats(0, 1e6))
def test_a_plots_axis_covers_its_values_with_a_few_ticks(highest):
    ticks = axis(highest)
    assert ticks[0] == 0 and ticks[-1] >= highest and 2 <= len(ticks) <= 6


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"{'  ' * depth}- w{depth}\n" for depth in range(60)) + "\nw60 <i>",
        "".join(f"{'>' * (depth + 1)} w{depth} <i>\n" for depth in range(120)),
        "- " * 200 + "w0 <i>\n\nw1",
        "![" * 300 + "w0 <i>" + "](a)" * 300,
        "**w0** <i>\n" * 50_000,
    ],
    ids=["list", "quotation", "one line", "images", "length"],
)
def test_past_a_limit_every_word_still_shows(text):
    for html in (MARKDOWN.render(text), "".join(GrowingMarkdown(MARKDOWN).update(text)[1])):
        assert re.findall(r"w\d+", html) == re.findall(r"w\d+", text)
        assert "<i>" not in html
