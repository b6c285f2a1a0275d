"""Prepares clients' JSON schemas for llguidance, which refuses any keyword that it cannot enforce."""

from typing import Any

Json = dict[str, Any]

_OPEN_ENDED_KEYWORDS = ("$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties")
_ENFORCED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# These keywords and values rule nothing out. Zod writes the first of them for every record.
_VACUOUS: tuple[tuple[str, object], ...] = (
    ("propertyNames", {"type": "string"}),
    ("propertyNames", {}),
    ("uniqueItems", False),
)
_WITH_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_WITH_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")


def arguments_schema(parameters: Json | None) -> Json:
    """Returns the schema for a tool's arguments, which are an object.

    Unless the schema says otherwise, only the listed arguments are allowed, because a model would invent more.
    """
    schema: Json = {"type": "object", **(parameters or {"properties": {}})}
    properties = schema.get("properties")
    required = schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return schema
    is_open_ended = any(schema.get(keyword) for keyword in _OPEN_ENDED_KEYWORDS)
    lists_all_required = all(isinstance(name, str) and name in properties for name in required)
    if is_open_ended or not lists_all_required:
        return schema
    return {"additionalProperties": False, **schema}


def without_vacuous_keywords(schema: Any) -> Any:
    """Drops the keywords that rule nothing out. That includes an unknown format, such as pydantic's `path`."""
    if isinstance(schema, list):
        return list(map(without_vacuous_keywords, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for keyword, value in schema.items():
        if keyword in _WITH_NAMED_SCHEMAS and isinstance(value, dict):
            kept[keyword] = {name: without_vacuous_keywords(subschema) for name, subschema in value.items()}
        elif keyword in _WITH_SCHEMAS:
            kept[keyword] = without_vacuous_keywords(value)
        elif not _is_vacuous(keyword, value):
            kept[keyword] = value
    return kept


def _is_vacuous(keyword: str, value: object) -> bool:
    if keyword == "format":
        return value not in _ENFORCED_FORMATS
    return (keyword, value) in _VACUOUS
