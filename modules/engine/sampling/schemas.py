"""Takes from a JSON Schema what llguidance cannot enforce, and names it. It runs in the grammar's trial."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

import regex
from llguidance import LLMatcher, LLTokenizer

ONE_SCHEMA = ("items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else")
SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
TRIED_ALONE = {"pattern": "string", "multipleOf": "number"}  # some of their values make a whole schema fail
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
LARGEST_EXACT = 2**53  # libraries give the bounds of 64-bit types, which are beyond it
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
        _respell(own)
        left_out |= _merge_patterns(own) | _drop_failing(own)
    schema = {**schema, "x-guidance": {**layout, "lenient": True}}
    failed, messages = _verdict(schema)
    if failed:
        raise ValueError(messages[0])
    return schema, left_out.union(*map(_named_in, messages))


def _respell(schema: dict[str, Any]) -> None:
    """Says what libraries write in the words that llguidance knows."""
    for keyword in [key for key, value in schema.items() if value is None and key != "const"]:
        del schema[keyword]  # Go's, for an empty list
    if schema.get("propertyNames") in (True, {}, {"type": "string"}):  # every key is a string
        del schema["propertyNames"]
    if schema.get("not") == {}:  # Zod's, for an absent value
        del schema["not"]
        schema["enum"] = []


def _drop_failing(schema: dict[str, Any]) -> set[str]:
    """Takes out the keywords that would make the whole schema fail, and gives their names."""
    failing = {
        keyword
        for keyword, kind in TRIED_ALONE.items()
        if keyword in schema and _verdict({"type": kind, keyword: schema[keyword]})[0]
    }
    bounds = {key: schema[key] for key in BOUNDS if isinstance(schema.get(key), int | float)}
    huge = {key for key, bound in bounds.items() if abs(bound) > LARGEST_EXACT}
    if huge and _verdict({"type": schema.get("type", "number"), **bounds})[0]:
        failing |= huge
    for keyword in failing:
        del schema[keyword]
    return failing


def _merge_patterns(schema: dict[str, Any]) -> set[str]:
    """Gives a pattern's schema to the named keys, if it matches no others or overlaps another pattern.

    llguidance refuses the second. For the first it begins another key, and cannot finish it.
    """
    patterns, properties = schema.get("patternProperties"), schema.get("properties", {})
    if not (isinstance(patterns, dict) and isinstance(properties, dict)):
        return set()
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    names = [*dict.fromkeys([*properties, *map(str, required)])]
    are_refused = _verdict({"type": "object", "patternProperties": dict.fromkeys(patterns, True)})[0]
    for pattern in [each for each in patterns if are_refused or not _has_other_keys(each, names)]:
        own = patterns.pop(pattern)
        with contextlib.suppress(regex.error):
            for name in filter(regex.compile(pattern).search, names):
                properties[name] = {"allOf": [properties.get(name, True), own]}
    if properties:
        schema["properties"] = properties
    if not patterns:
        del schema["patternProperties"]
    return {"patternProperties"} if are_refused else set()


def _has_other_keys(pattern: str, names: list[str]) -> bool:
    others = {"properties": dict.fromkeys(names, False), "patternProperties": {pattern: True}}
    grammar = LLMatcher.grammar_from_json_schema({"type": "object", "additionalProperties": False, **others})
    return LLMatcher(LLTokenizer("byte"), grammar, log_level=0).consume_tokens(list(b'{"'))


def _verdict(schema: dict[str, Any]) -> tuple[bool, list[str]]:
    return LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_json_schema(json.dumps(schema)))


def _named_in(warning: str) -> list[str]:
    if warning.startswith("Unimplemented keys"):
        return KEYWORDS.findall(warning)
    return ["format"] if warning.startswith("Unknown format") else [warning.split()[0]]
