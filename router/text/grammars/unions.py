"""Rewrites the unions in a JSON schema so that llguidance can enforce them.

llguidance cannot check that a value fits exactly one branch of a `oneOf`. But where no value can fit two branches,
`oneOf` means the same as `anyOf`. That is so in a *tagged* union, whose branches give one property different constants.
"""

from itertools import combinations, product
from typing import Any

from pdserve.router.text.grammars.json_schema import Json, walk
from pdserve.router.text.parsers.schemas import listed, properties, resolve

_UNIONS = ("oneOf", "anyOf")


def rewrite_unions(root: Json) -> None:
    """Changes `root` in place. Every value that fits the new schema fits the old one too."""
    schemas = [schema for _, schema in walk(root)]
    if any("$id" in schema for schema in schemas[1:]) and any("$ref" in schema for schema in schemas):
        return  # An inner `$id` changes what references mean.
    for schema in schemas:
        keywords = [keyword for keyword in _UNIONS if isinstance(schema.get(keyword), list)]
        if len(keywords) != 1 or (keywords == ["anyOf"] and "discriminator" not in schema):
            continue
        branches = [_variants(branch, root, seen=()) for branch in schema[keywords[0]]]
        if _make_exclusive(branches, root, discriminator=_discriminator(schema)):
            schema["anyOf"] = schema.pop(keywords[0])
    for schema in schemas:
        if any(keyword in schema for keyword in ("$ref", *_UNIONS)):
            _drop_idle_siblings(schema, root)


def _drop_idle_siblings(schema: Json, root: Json) -> None:
    """llguidance refuses a recursive reference, or a union with one, beside any other keyword, even an unknown one."""
    for keyword in list(schema):
        if keyword in ("discriminator", "nullable") or (keyword.startswith("x-") and schema is not root):
            del schema[keyword]
    if "type" in schema and schema is not root:
        rest = {keyword: value for keyword, value in schema.items() if keyword != "type"}
        if all(variant.get("type") == schema["type"] for variant in _variants(rest, root, seen=(id(schema),))):
            del schema["type"]


def _discriminator(union: Json) -> object:
    discriminator = union.get("discriminator")
    return discriminator.get("propertyName") if isinstance(discriminator, dict) else discriminator


def _variants(schema: Any, root: Json, *, seen: tuple[int, ...]) -> list[Json]:
    """Follows references and inner unions. A value that fits `schema` fits one of the schemas returned."""
    if not isinstance(schema, dict) or id(schema) in seen:
        return [{}]
    if "properties" in schema:
        return [schema]
    seen = (*seen, id(schema))
    if "$ref" in schema:
        return _variants(resolve(str(schema["$ref"]), root), root, seen=seen)
    for keyword in (*_UNIONS, "allOf"):
        members = schema.get(keyword)
        if isinstance(members, list) and (keyword != "allOf" or len(members) == 1):
            return [variant for member in members for variant in _variants(member, root, seen=seen)]
    return [schema]


def _make_exclusive(branches: list[list[Json]], root: Json, *, discriminator: object) -> bool:
    """Requires the tags that tell the branches apart. Returns False, and changes nothing, if two may still overlap."""
    tagged = []
    for branch, other_branch in combinations(branches, 2):
        for first, second in product(branch, other_branch):
            if _have_no_common_value(first, second):
                continue
            if tag := _find_tag(first, second, root, discriminator=discriminator):
                tagged += [(first, tag), (second, tag)]
            elif not (_requires_what_is_forbidden(first, second) or _requires_what_is_forbidden(second, first)):
                return False
    for variant, tag in tagged:
        # pydantic does not list a tag that has a default as required, but cannot read a value without it.
        variant["type"] = "object"
        if tag not in listed(variant, "required"):
            variant["required"] = [*listed(variant, "required"), tag]
    return True


def _find_tag(first: Json, second: Json, root: Json, *, discriminator: object) -> str | None:
    if first.get("type", "object") != "object" or second.get("type", "object") != "object":
        return None
    tags = []
    for name, schema in properties(first).items():
        pairs = product(_variants(schema, root, seen=()), _variants(properties(second).get(name), root, seen=()))
        if all(_have_no_common_constant(*pair) for pair in pairs):
            tags.append(name)
    if discriminator in tags:
        return str(discriminator)
    already_required = [tag for tag in tags if tag in listed(first, "required") and tag in listed(second, "required")]
    return next(iter(already_required or tags), None)


def _have_no_common_value(first: Json, second: Json) -> bool:
    first_types = _types(first)
    second_types = _types(second)
    if first_types and second_types and first_types.isdisjoint(second_types):
        return True
    return _have_no_common_constant(first, second)


def _have_no_common_constant(first: Json, second: Json) -> bool:
    first_values = [first["const"]] if "const" in first else first.get("enum")
    second_values = [second["const"]] if "const" in second else second.get("enum")
    if not isinstance(first_values, list) or not isinstance(second_values, list):
        return False
    return not any(value in second_values for value in first_values)


def _requires_what_is_forbidden(first: Json, second: Json) -> bool:
    """Rust's serde tells variants apart in this way: each is an object whose only property is the variant's name."""
    is_closed = second.get("additionalProperties") is False and "patternProperties" not in second
    if first.get("type") != "object" or not is_closed:
        return False
    return any(isinstance(name, str) and name not in properties(second) for name in listed(first, "required"))


def _types(schema: Json) -> set[str]:
    declared = schema.get("type", [])
    names = declared if isinstance(declared, list) else [declared]
    return {"number" if name == "integer" else str(name) for name in names}
