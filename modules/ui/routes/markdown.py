"""A reply's Markdown as HTML. Raw HTML stays text, and an image becomes a link, so nothing is fetched."""

import contextlib
import functools
import re
from collections.abc import Sequence
from html import escape
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from mdit_py_plugins.dollarmath import dollarmath_plugin
from pygments import highlight
from pygments.formatters.html import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

DEEPEST_LEVEL = 32  # a quotation takes one level, and a list two. At 100 the parser would drop the rest
LONGEST_MARKDOWN = 500_000  # characters
LONGEST_HIGHLIGHTED = 30_000  # characters of one code block
INDENTED_LINE = re.compile(r"\n([ \t]{2,}|\t)")
INDENTED_FENCE = re.compile(r"^( +)(```\w+\n)((?:(?! *```).*(?:\n|\Z))*)( *```)?", re.MULTILINE)
LONGEST_FORMULA = 2_000
# $inline$ (with no space inside the signs, no code, and no digit after), \(inline\), and the two displayed.
FORMULA = re.compile(
    r"\$(?!\s)([^$`\n]*[^$`\s\\])\$(?!\d)|\\\((.+?)\\\)|\$\$(.+?)\$\$|\\\[(.+?)\\\]", re.DOTALL
)


class Markdown:
    def __init__(self) -> None:
        parser = self._parser = MarkdownIt("js-default", {"breaks": True})
        dollarmath_plugin(parser, allow_labels=False, allow_blank_lines=False)
        parser.inline.ruler.at("math_inline", _inline_math)  # the plugin's takes prices for formulas
        parser.core.ruler.before("block", "mend_fences", _mend_fences)
        parser.block.ruler.before(parser.block.ruler.get_all_rules()[0], "plain_text", _past_limits)
        parser.add_render_rule("plain_text", lambda _, tokens, at, *rest: _plain(tokens[at].content))
        parser.inline.ruler.before("newline", "indentation", _indentation)
        for name in ("math_inline", "math_inline_double", "math_block"):
            parser.add_render_rule(name, _math)
        parser.add_render_rule("image", _image)
        parser.add_render_rule("link_open", lambda _, tokens, at, *rest: _link(tokens[at].attrs["href"]))
        for name in ("fence", "code_block"):
            parser.add_render_rule(name, lambda _, tokens, at, options, env: self._code(tokens[at], env))
        formatter = HtmlFormatter(nowrap=True)
        self._highlighted = functools.lru_cache(32)(functools.partial(_highlighted, formatter))
        self.render = functools.lru_cache(256)(self._render)
        # The parser compiles its rules at their first use, which is not safe among threads.
        self.render("*a*")

    def blocks(self, text: str) -> list[tuple[int, str]]:
        """The first line and the HTML of each top-level block, of a text that is still growing."""
        env: dict[str, Any] = {}
        tokens = self._parse(text, env)
        env["growing"] = tokens[-1] if tokens else None
        starts = [at for at, token in enumerate(tokens) if token.level == 0 and token.nesting >= 0]
        return [
            (
                (tokens[start].map or [0])[0],
                self._parser.renderer.render(tokens[start:end], self._parser.options, env),
            )
            for start, end in zip(starts, [*starts[1:], len(tokens)], strict=False)
        ]

    def _render(self, text: str) -> str:
        env: dict[str, Any] = {}
        return self._parser.renderer.render(self._parse(text, env), self._parser.options, env)

    def _parse(self, text: str, env: dict[str, Any]) -> list[Token]:
        if len(text) <= LONGEST_MARKDOWN:
            with contextlib.suppress(RecursionError):  # images within images
                return self._parser.parse(text, env)
        return [Token("plain_text", "", 0, content=text)]

    def _code(self, token: Token, env: dict[str, Any]) -> str:
        language = next(iter(token.info.split()), "")
        lines = [f"{line}\n" for line in token.content.removesuffix("\n").split("\n")]
        coloured = len(lines)
        if token is env.get("growing"):
            # Colouring starts from the top each time, so a long block is coloured in ever longer strides.
            stride = 1 << (coloured // 16).bit_length()
            coloured = max(0, coloured - 1) // stride * stride
        code = self._highlighted(language, "".join(lines[:coloured])) + escape("".join(lines[coloured:]))
        return (
            f'<div class="code"><header><span>{escape(language)}</span>'
            f'<button type="button" data-copy-code>Copy</button></header><pre><code>{code}</code></pre></div>'
        )


class GrowingMarkdown:
    """Renders only the end of a text that grows: a block is final once two others have followed it."""

    def __init__(self, markdown: Markdown) -> None:
        self._markdown = markdown
        self._settled_text = ""
        self._settled_blocks = 0
        self._open: list[str] = []  # the HTML after those, as it was last given

    def update(self, text: str) -> tuple[int, list[str]]:
        """How many of the blocks given so far stand, and the blocks that follow them."""
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        if not text.startswith(self._settled_text):
            self._settled_text, self._settled_blocks, self._open = "", 0, []
        rest = text[len(self._settled_text) :]
        blocks = self._markdown.blocks(rest)
        fresh = [html for _, html in blocks]
        pairs = enumerate(zip(fresh, self._open, strict=False))
        same = next((at for at, (new, old) in pairs if new != old), min(len(fresh), len(self._open)))
        change = self._settled_blocks + same, fresh[same:]
        if len(blocks) > 2:
            self._settled_text += "".join(f"{line}\n" for line in rest.split("\n")[: blocks[-2][0]])
            self._settled_blocks += len(blocks) - 2
        self._open = fresh[-2:]
        return change


def _highlighted(formatter: HtmlFormatter, language: str, code: str) -> str:
    if not code or not language or len(code) > LONGEST_HIGHLIGHTED:
        return escape(code)
    try:
        return highlight(code, get_lexer_by_name(language, stripnl=False), formatter)
    except ClassNotFound:
        return escape(code)


def _mend_fences(state: StateCore) -> None:
    """Models indent a fence under a list item but not its code, which would turn the reply inside out."""

    def mended(found: re.Match[str]) -> str:
        indent, opening, code, closing = found.groups("")
        if all(line.startswith(indent) for line in code.split("\n") if line.strip()):
            return found[0]
        return opening + code + closing.lstrip()

    state.src = INDENTED_FENCE.sub(mended, state.src)


def _past_limits(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Takes the rest of a list item or a quotation that lies too deep, as it was written."""
    if state.level < DEEPEST_LEVEL:
        return False
    state.line = start + 1
    while state.line < end and (state.isEmpty(state.line) or state.sCount[state.line] >= state.blkIndent):
        state.line += 1
    state.push("plain_text", "", 0).content = state.getLines(start, state.line, state.blkIndent, False)
    return True


def _plain(text: str) -> str:
    return f'<p class="verbatim">{escape(text.rstrip())}</p>'


def _indentation(state: StateInline, silent: bool) -> bool:
    """Small models write code with no fence, and Markdown would flatten it."""
    found = INDENTED_LINE.match(state.src, state.pos, state.posMax)
    if found and not silent:
        state.push("html_inline", "", 0).content = f'<br><span class="indent">{found[1]}</span>'
    state.pos = found.end() if found else state.pos
    return bool(found)


def _inline_math(state: StateInline, silent: bool) -> bool:
    found = FORMULA.match(state.src, state.pos, min(state.posMax, state.pos + LONGEST_FORMULA))
    if found is None:
        return False
    if not silent:
        token = state.push("math_inline" if found[1] or found[2] else "math_inline_double", "math", 0)
        token.content = "".join(found.groups(""))
    state.pos = found.end()
    return True


def _math(_: object, tokens: Sequence[Token], at: int, *rest: object) -> str:
    """The browser typesets it."""
    display = "" if tokens[at].type == "math_inline" else " display"
    return f'<span class="math{display}">{escape(tokens[at].content.strip())}</span>'


def _image(_: object, tokens: Sequence[Token], at: int, *rest: object) -> str:
    return f"{_link(tokens[at].attrs['src'])}{escape(tokens[at].content or 'image')}</a>"


def _link(address: object) -> str:
    return f'<a href="{escape(str(address))}" target="_blank" rel="noreferrer">'
