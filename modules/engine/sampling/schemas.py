"""Takes from a JSON Schema what llguidance cannot enforce, and names it. It runs in the grammar's trial."""

import json
import re
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher

ONE_SCHEMA = ("items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else")
SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
TRIED_ALONE = {"pattern": "string", "multipleOf": "number"}  # some of their values make a whole schema fail
ONLY_A_NAME = re.compile(r"\^([\w -]+)\$")
KEYWORDS = re.compile(r'"([^"]+)"')


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    waiting = [schema]
    while waiting:
        if isinstance(own := waiting.pop(), dict):
            yield own
            waiting += [own.get(key) for key in ONE_SCHEMA]
            waiting += [each for key in SCHEMA_LISTS if isinstance(own.get(key), list) for each in own[key]]
            waiting += [
                each for key in SCHEMA_MAPS if isinstance(own.get(key), dict) for each in own[key].values()
            ]


def within(root: Any, schema: Any) -> Any:
    """A part of a schema as one of its own, with its references still good."""
    if not any("$ref" in each for each in subschemas(schema)):
        return schema
    whole = json.loads(json.dumps({**schema, "$defs": {"root": root}}))
    for each in subschemas(whole):
        each.pop("$id", None)
        if isinstance(reference := each.get("$ref"), str) and reference.startswith("#"):
            each["$ref"] = f"#/$defs/root{reference[1:]}"
    return whole


def enforceable(schema: Any, layout: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """The schema with llguidance's options, and what will not be enforced. ValueError if it is invalid."""
    if not isinstance(schema, dict | bool):
        raise ValueError("a schema must be an object")
    schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
    left_out: set[str] = set()
    for own in subschemas(schema):
        if own.get("propertyNames") in (True, {}, {"type": "string"}):  # every key is a string
            del own["propertyNames"]
        _merge_named_patterns(own)
        for keyword, kind in TRIED_ALONE.items():
            if keyword in own and _verdict({"type": kind, keyword: own[keyword]})[0]:
                left_out.add(keyword)
                del own[keyword]
    schema = {**schema, "x-guidance": {**layout, "lenient": True}}
    failed, messages = _verdict(schema)
    if failed:
        raise ValueError(messages[0])
    return schema, left_out.union(*map(_named_in, messages))


def _merge_named_patterns(schema: dict[str, Any]) -> None:
    """llguidance starts a key for a pattern that only a property matches, and cannot finish it."""
    patterns, properties = schema.get("patternProperties"), schema.get("properties")
    if not (isinstance(patterns, dict) and isinstance(properties, dict)):
        return
    for pattern in list(patterns):
        if (name := ONLY_A_NAME.fullmatch(pattern)) and name[1] in properties:
            properties[name[1]] = {"allOf": [properties[name[1]], patterns.pop(pattern)]}
    if not patterns:
        del schema["patternProperties"]


def _verdict(schema: dict[str, Any]) -> tuple[bool, list[str]]:
    return LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_json_schema(json.dumps(schema)))


def _named_in(warning: str) -> list[str]:
    if warning.startswith("Unimplemented keys"):
        return KEYWORDS.findall(warning)
    return ["format"] if warning.startswith("Unknown format") else [warning.split()[0]]
