"""What a tool's JSON Schema says of an argument's type, where a form writes values without quotes."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]
MAX_STEPS = 256  # references and branches that are followed for one value
TYPE_NAMES: Mapping[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def resolved(schema: object, root: Schema) -> Schema:
    """The schema that a local reference names. Anything unreadable allows every value."""
    for _ in range(MAX_STEPS):
        if not isinstance(schema, Mapping):
            return {}
        if not isinstance(reference := schema.get("$ref"), str):
            return schema
        schema = root if reference.startswith("#") else None
        for key in unquote(reference).split("/")[1:]:
            schema = (
                schema.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(schema, Mapping) else None
            )
    return {}


def branches(schema: object, root: Schema) -> list[Schema]:
    """Its alternatives, none of which has any itself."""
    found, waiting = list[Schema](), [schema]
    for _ in range(MAX_STEPS):
        if not waiting:
            return found
        own = resolved(waiting.pop(), root)
        others = own.get("anyOf") or own.get("oneOf") or (None if "type" in own else own.get("allOf"))
        if isinstance(others, list) and "properties" not in own:
            waiting += reversed(others)
        else:
            found.append(own)
    return [{}]


def constants(schema: Schema) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def types_of(schema: object, root: Schema) -> frozenset[str]:
    """None at all where it allows any."""
    names: set[str] = set()
    for branch in branches(schema, root):
        stated = branch.get("type")
        if (values := constants(branch)) is not None:
            names.update(TYPE_NAMES[type(value)] for value in values)
        elif isinstance(stated, str | list):
            names.update(map(str, [stated] if isinstance(stated, str) else stated))
        else:
            return frozenset()
    return frozenset(names)


def properties_of(schema: object, root: Schema) -> dict[str, Any]:
    own = (branch.get("properties") for branch in branches(schema, root))
    return {key: value for each in own if isinstance(each, Mapping) for key, value in each.items()}
