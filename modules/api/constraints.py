"""Constraints on a reply, as the clients of vLLM, SGLang and TabbyAPI spell them."""

import json
from collections.abc import Mapping
from typing import Any

from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.request import Grammar

GROUP = "structured_outputs"  # its keys are the kinds
KINDS = ("json", "json_object", "regex", "choice", "grammar")
KIND_OF = {
    "guided_json": "json",
    "guided_choice": "choice",
    **dict.fromkeys(("guided_regex", "regex", "regex_pattern"), "regex"),
}


def foreign_constraints(fields: Mapping[str, Any]) -> list[Grammar]:
    group = fields.get(GROUP) or {}
    if not isinstance(group, dict):
        raise RequestError(f"{GROUP} must be an object", GROUP)
    given = [(name, kind, fields.get(name)) for name, kind in KIND_OF.items()]
    given += [(f"{GROUP}.{kind}", kind, group.get(kind)) for kind in KINDS]
    return [_grammar(name, kind, value) for name, kind, value in given if value]


def unread_constraints(fields: Mapping[str, Any]) -> list[str]:
    group = fields.get(GROUP)
    return (
        [f"{GROUP}.{key}" for key, value in group.items() if value and key not in KINDS]
        if isinstance(group, dict)
        else []
    )


def _grammar(name: str, kind: str, value: Any) -> Grammar:
    match kind, value:
        case "json_object", True:
            return Grammar("json_schema", '{"type": "object"}', name)
        case "json", dict() | str():
            return Grammar("json_schema", value if isinstance(value, str) else json.dumps(value), name)
        case "grammar", str():
            return Grammar("grammar", value, name)
        case "regex", str():
            return Grammar("regex", value, name)
        case "choice", list() if all(isinstance(each, str) for each in value):
            return Grammar(
                "grammar",
                "start: " + " | ".join(json.dumps(each, ensure_ascii=False) for each in value),
                name,
            )
    raise RequestError(f"{name} is not of the type that a {kind} constraint has", name)
