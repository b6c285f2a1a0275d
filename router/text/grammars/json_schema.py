"""Prepares clients' JSON schemas for llguidance, which refuses any keyword that it cannot enforce."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

Json = dict[str, Any]

_OPEN_ENDED_KEYWORDS = ("$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties")
_ENFORCED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# These keywords and values rule nothing out. Zod writes the first of them for every record.
_VACUOUS: tuple[tuple[str, object], ...] = (
    ("propertyNames", {"type": "string"}),
    ("propertyNames", {}),
    ("uniqueItems", False),
)
_ANNOTATIONS = ("title", "description", "default", "examples", "$comment")
# Zod and Java's generators write the range of a double as a number's bounds.
_LARGEST_BOUND = 1e308
OPTIONS = "x-guidance"  # The keyword for llguidance's options, which only the router may set.
DEFINITIONS = ("$defs", "definitions")
WITH_NAMED_SCHEMAS = ("properties", "patternProperties", *DEFINITIONS)
WITH_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")


def arguments_schema(parameters: Json | None) -> Json:
    """Returns the schema for a tool's arguments, which are an object.

    Unless the schema says otherwise, only the listed arguments are allowed, because a model would invent more.
    """
    schema: Json = {"type": "object", **(parameters or {"properties": {}})}
    if schema["type"] != "object":
        # Another type is a mistake. A strict tool is refused for it, and in another tool it is passed over.
        others = schema["allOf"] if isinstance(schema.get("allOf"), list) else []
        schema |= {"type": "object", "allOf": [*others, {"type": schema["type"]}]}
    properties = schema.get("properties")
    required = schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return schema
    is_open_ended = any(schema.get(keyword) for keyword in _OPEN_ENDED_KEYWORDS)
    lists_all_required = all(isinstance(name, str) and name in properties for name in required)
    if is_open_ended or not lists_all_required:
        return schema
    return {"additionalProperties": False, **schema}


def simplified_schema(schema: Any) -> Any:
    """Drops the keywords that rule nothing out. That includes an unknown format, such as pydantic's `path`."""
    if isinstance(schema, list):
        return list(map(simplified_schema, schema))
    if not isinstance(schema, dict):
        return schema
    kept: Json = {}
    for keyword, value in schema.items():
        if keyword in WITH_NAMED_SCHEMAS and isinstance(value, dict):
            kept[keyword] = {name: simplified_schema(subschema) for name, subschema in value.items()}
        elif keyword == "anyOf" and isinstance(value, list):
            # Zod writes an optional value as a union with the schema that nothing fits.
            kept[keyword] = [simplified_schema(branch) for branch in value if branch != {"not": {}}]
        elif keyword == "$ref" and isinstance(value, str):
            # Generators leave names such as `Page[Item]` unescaped, and llguidance takes only a valid URI.
            kept[keyword] = quote(value, safe="#/%$:?&=@+,;!*'()")
        elif keyword in WITH_SCHEMAS:
            kept[keyword] = simplified_schema(value)
        elif not _is_vacuous(keyword, value):
            kept[keyword] = value
    return kept


def _is_vacuous(keyword: str, value: object) -> bool:
    if keyword == "format":
        return value not in _ENFORCED_FORMATS
    if keyword in ("minimum", "maximum") and isinstance(value, float):
        return value < -_LARGEST_BOUND if keyword == "minimum" else value > _LARGEST_BOUND
    return keyword in _ANNOTATIONS or keyword == OPTIONS or (keyword, value) in _VACUOUS


def walk(schema: object, pointer: str = "#") -> Iterator[tuple[str, Json]]:
    """Yields the schema and then its subschemas, with their JSON pointers. The caller may change each as it gets it."""
    if isinstance(schema, list):
        for index, member in enumerate(schema):
            yield from walk(member, f"{pointer}/{index}")
    if not isinstance(schema, dict):
        return
    yield pointer, schema
    for keyword, value in schema.items():
        if keyword in WITH_SCHEMAS:
            yield from walk(value, f"{pointer}/{keyword}")
        elif keyword in WITH_NAMED_SCHEMAS and isinstance(value, dict):
            for name, subschema in value.items():
                yield from walk(subschema, f"{pointer}/{keyword}/{name}")


def is_lenient(part: Json) -> bool:
    """Returns whether a part of a grammar is a schema in which whatever cannot be enforced is passed over."""
    return bool(part.get("json_schema", {}).get(OPTIONS, {}).get("lenient"))
