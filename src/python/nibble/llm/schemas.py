"""Makes users' JSON schemas fit for llguidance, and refuses those that would take it long or overrun its stack."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from nibble import Error

Schema = Mapping[str, Any]

# The first two count all the schemas of one grammar. The time to compile an object grows as its properties' square.
MOST_BYTES, MOST_OBJECTS, MOST_DEPTH, MOST_PROPERTIES = 256 << 10, 4096, 64, 256
FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"}
VALUES = {"const", "enum", "default", "examples"}
# Without a bound, a model that is kept from what it wants to say writes spaces for ever.
OPTIONS = {"whitespace_pattern": r"[ \t\n]{1,40}"}


def _containers(root: Schema, what: str) -> Iterator[dict[str, Any] | list[Any]]:
    level: list[Any] = [root]
    for _ in range(MOST_DEPTH):
        yield from level
        items = (item for holder in level for item in (holder.values() if isinstance(holder, dict) else holder))
        level = [item for item in items if isinstance(item, dict | list)]
    if level:
        raise Error(f"{what} is nested more than {MOST_DEPTH} levels deep, which is the limit")


def check_limits(schemas: Mapping[str, Schema]) -> None:
    """The keys say what each schema is, for messages."""
    objects = size = 0
    for what, schema in schemas.items():
        for holder in _containers(schema, what):
            if not isinstance(holder, dict):
                continue
            if (objects := objects + 1) > MOST_OBJECTS:
                raise Error(f"{what} is too large: the limit for a request's schemas is {MOST_OBJECTS} JSON objects")
            for names in holder.get("properties"), holder.get("required"):
                if isinstance(names, dict | list) and len(names) > MOST_PROPERTIES:
                    raise Error(f"{what} has an object of {len(names)} properties, and the limit is {MOST_PROPERTIES}")
        try:
            size += len(json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode())
        except ValueError as error:
            raise Error(f"{what} is not valid JSON: {error}") from error
        if size > MOST_BYTES:
            raise Error(f"{what} is too large: the limit for a request's schemas is {MOST_BYTES} bytes")


def _cleaned(schema: object) -> Any:  # noqa: ANN401
    """Without llguidance's own options, and without the formats that it does not know, which are only remarks."""
    if isinstance(schema, list):
        return [_cleaned(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = {}
    for key, value in schema.items():
        if key in NAMED_SCHEMAS and isinstance(value, dict):
            result[key] = {name: _cleaned(item) for name, item in value.items()}
        elif key != "x-guidance" and not (key == "format" and isinstance(value, str) and value not in FORMATS):
            result[key] = value if key in VALUES else _cleaned(value)
    return result


def rule_for(schema: Schema) -> str:
    """The right side of a rule in llguidance's Lark, for a schema that is within the limits."""
    return "%json " + json.dumps(_cleaned(schema) | {"x-guidance": OPTIONS}, ensure_ascii=False)


def arguments_schema(parameters: Schema) -> Schema:
    """A function takes an object, and unless its schema says more, no other arguments than it lists."""
    schema = {"type": "object", **parameters}
    listed, required = schema.get("properties", {} if not parameters else None), schema.get("required", [])
    is_simple = schema.keys() <= {"type", "properties", "required", "title", "description", "$defs", "$schema"}
    if is_simple and isinstance(listed, dict) and isinstance(required, list) and all(map(list(listed).count, required)):
        schema["additionalProperties"] = False
    return schema
