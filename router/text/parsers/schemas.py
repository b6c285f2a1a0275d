"""Reads a tool's JSON schema as far as XML arguments need it: which arguments there are, and of which types.

A schema comes from a client and may be malformed, so whatever cannot be read counts as allowing anything.
"""

import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

# One way to satisfy a schema: a value must satisfy all of these schemas, apart from their references and unions.
Branch = list[dict[str, Any]]

ALL_TYPES = frozenset({"string", "number", "boolean", "null", "array", "object"})
MAX_SCHEMA_STEPS = 2000
_MAX_SCHEMA_DEPTH = 64
_VALUES_PER_STEP = 256
_CHARS_PER_STEP = 64
_MAX_REFERENCE_CHARS = 1024
_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")
# Authors of tools often write their own language's name for a type.
TYPE_NAMES = {name: name for name in _TYPES} | {
    "str": "string",
    "int": "integer",
    "long": "integer",
    "float": "number",
    "double": "number",
    "bool": "boolean",
    "list": "array",
    "tuple": "array",
    "dict": "object",
    "none": "null",
}
_JSON_TYPES = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}


class SchemaError(Exception):
    """A tool's schema cannot be enforced in the model's format."""


def type_of(value: object) -> str:
    return _JSON_TYPES.get(type(value), "null")


def resolve(reference: str, root: object) -> object:
    """Returns the schema that a `$ref` points to, or None if it is not in `root`."""
    if len(reference) > _MAX_REFERENCE_CHARS:
        return None
    origin, *steps = unquote(reference).split("/")
    target = root if origin == "#" else None
    for step in steps:
        if isinstance(target, dict):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(target, list) and re.fullmatch("[0-9]{1,9}", step) and int(step) < len(target):
            target = target[int(step)]
        else:
            return None
    return target


def branches(schema: object, root: object, on_steps: Callable[[int], None] = lambda _: None) -> list[Branch]:
    """Multiplies out the references and unions at the top of `schema`. Raises `SchemaError` if there are too many.

    `on_steps` is told of the work as it is done, so that a caller can limit the work of many calls together.
    """
    steps = 0

    def spend(count: int, depth: int) -> None:
        nonlocal steps
        steps += count
        on_steps(count)
        if steps > MAX_SCHEMA_STEPS or depth > _MAX_SCHEMA_DEPTH:
            raise SchemaError("the references and unions of one argument are too many or too deep")

    def expand(node: object, depth: int) -> list[Branch]:
        spend(1, depth)
        if not isinstance(node, dict):
            return [] if node is False else [[]]
        factors = [expand(member, depth + 1) for member in listed(node, "allOf")]
        if isinstance(node.get("$ref"), str):
            spend(len(node["$ref"]) // _CHARS_PER_STEP, depth)
            factors.append(expand(resolve(node["$ref"], root), depth + 1))
        for keyword in ("anyOf", "oneOf"):
            if members := listed(node, keyword):
                factors.append([branch for member in members for branch in expand(member, depth + 1)])
        product = [[node]]
        for factor in factors:
            size = _size(product) * len(factor) + _size(factor) * len(product)
            spend(len(product) * len(factor) + size // _VALUES_PER_STEP, depth)
            product = [left + right for left in product for right in factor]
        return product

    return expand(schema, 0)


def _size(options: list[Branch]) -> int:
    """Returns about how many values a reader of these branches goes through."""
    keywords = ("enum", "type", "required")
    return sum(
        len(schema) + len(properties(schema)) + sum(len(listed(schema, keyword)) for keyword in keywords)
        for branch in options
        for schema in branch
    )


def listed(schema: dict[str, Any], keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def properties(schema: dict[str, Any]) -> dict[str, Any]:
    value = schema.get("properties")
    return value if isinstance(value, dict) else {}


def constants(schema: dict[str, Any]) -> list[Any]:
    """Returns the values of `const` or `enum`. The list is empty if the schema has neither."""
    return [schema["const"]] if "const" in schema else listed(schema, "enum")


def branch_types(branch: Branch, *, heeds_nullable: bool = True) -> frozenset[str]:
    """`nullable` is OpenAPI's way to allow null. It means nothing in JSON Schema."""
    types = ALL_TYPES
    for schema in branch:
        names = listed(schema, "type") or [schema.get("type")]
        known = {TYPE_NAMES.get(name.lower(), "") for name in names if _may_name_a_type(name)}
        declared = {"number" if name == "integer" else name for name in known} & ALL_TYPES
        if declared:
            types &= declared | {"null"} if heeds_nullable and schema.get("nullable") is True else declared
        if values := constants(schema):
            types &= set(map(type_of, values))
    return types


def _may_name_a_type(name: object) -> bool:
    return isinstance(name, str) and len(name) <= _CHARS_PER_STEP


def argument_schema(branch: Branch, key: str | None) -> object:
    """Returns the schema of one argument. The key None stands for any argument that is not listed."""
    schemas = [
        properties(schema)[key] if key in properties(schema) else schema.get("additionalProperties", True)
        for schema in branch
    ]
    binding = [schema for schema in schemas if schema is not True]
    if len(binding) > 1:
        return {"allOf": binding}
    return binding[0] if binding else {}


def argument_types(parameters: object, key: str) -> frozenset[str]:
    """Returns the JSON types that a tool's argument may have."""
    try:
        objects = branches(parameters, parameters)
        listing = [branch for branch in objects if any(key in properties(schema) for schema in branch)]
        options = [argument_schema(branch, key) for branch in listing or objects]
        types = map(branch_types, branches({"anyOf": options}, parameters))
        return frozenset[str]().union(*types) or ALL_TYPES
    except SchemaError:
        return ALL_TYPES
