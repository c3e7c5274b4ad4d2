"""Runs a chat template in Jinja's sandbox, with the settings and functions that templates count on."""

import json
import time
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from halfbyte.loaders.tokenizer import time_limit

REMEMBERED_TEMPLATES = 16


def render(template: str, variables: Mapping[str, Any]) -> str:
    """The template may change the lists and dicts in `variables`."""
    return _compiled(template).render({"tools": None, "documents": None, **variables})


@lru_cache(REMEMBERED_TEMPLATES)
def variables_read(template: str) -> frozenset[str]:
    return frozenset(meta.find_undeclared_variables(_sandbox().parse(template)))


class _Sandbox(ImmutableSandboxedEnvironment):
    """Lets a template add to a list or a dict, as Kimi's does."""

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) in (list, dict):
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's part for training, and writes nothing itself."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


@lru_cache(REMEMBERED_TEMPLATES)
def _compiled(template: str) -> jinja2.Template:
    return _sandbox().from_string(time_limit.with_checks(_sandbox().parse(template)))


@cache
def _sandbox() -> _Sandbox:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
    sandbox.filters |= {"tojson": _to_json, time_limit.FILTER: time_limit.check}
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda layout: time.strftime(layout)}
    return sandbox


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own, it leaves HTML's characters and the keys' order alone."""
    layout: dict[str, Any] = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
    return json.dumps(value, ensure_ascii=ensure_ascii, default=list, **layout)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
