"""Prepares clients' JSON schemas for llguidance, which refuses any keyword that it cannot enforce."""

from typing import Any

Json = dict[str, Any]

_OPEN_ENDED_KEYWORDS = ("$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties")
_ENFORCED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# Zod writes the first of these for every record.
_VACUOUS: tuple[tuple[str, object], ...] = (
    ("propertyNames", {"type": "string"}),
    ("propertyNames", {}),
    ("uniqueItems", False),
)
_WITH_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_WITH_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")


def arguments_schema(parameters: Json | None) -> Json:
    """An object. Unless the schema says otherwise it has only the listed arguments, or a model invents more."""
    schema: Json = {"type": "object", **(parameters or {"properties": {}})}
    listed = schema.get("properties")
    required = schema.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list) or any(map(schema.get, _OPEN_ENDED_KEYWORDS)):
        return schema
    closed = all(isinstance(name, str) and name in listed for name in required)
    return {"additionalProperties": False, **schema} if closed else schema


def without_idle_keywords(schema: Any) -> Any:
    """Drops what rules nothing out. By the standard that includes an unknown format, such as pydantic's `path`."""
    if isinstance(schema, list):
        return list(map(without_idle_keywords, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for keyword, value in schema.items():
        if keyword in _WITH_NAMED_SCHEMAS and isinstance(value, dict):
            kept[keyword] = {name: without_idle_keywords(each) for name, each in value.items()}
        elif keyword in _WITH_SCHEMAS:
            kept[keyword] = without_idle_keywords(value)
        elif (keyword, value) not in _VACUOUS and (keyword != "format" or value in _ENFORCED_FORMATS):
            kept[keyword] = value
    return kept
