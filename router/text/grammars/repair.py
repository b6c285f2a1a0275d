"""Finds the keywords of a JSON schema that llguidance cannot compile, in order to drop them or to name them.

llguidance itself judges each keyword, so there is no list here of what it supports. Compiling can crash or hang, so
only the checker's child process may call these functions.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import msgspec
from llguidance import LLMatcher

from pdserve.router.text.grammars.json_schema import (
    DEFINITIONS,
    OPTIONS,
    WITH_NAMED_SCHEMAS,
    WITH_SCHEMAS,
    Json,
    walk,
)
from pdserve.router.text.grammars.unions import rewrite_unions
from pdserve.router.text.parsers.schemas import TYPE_NAMES, resolve

# These keywords cannot be judged apart from the rest of the schema.
_NOT_LOCAL = ("$ref", OPTIONS, *DEFINITIONS)
# Where keywords contradict each other, the earlier one stays. The keywords that are not listed come last.
_PRECEDENCE = ("type", "properties", "additionalProperties", "items")
_COMPOSITIONS = ("allOf", "$ref", "oneOf", "anyOf")


def repair_schema(root: Json) -> None:
    """Changes `root` in place into as much of it as can be enforced."""
    for _, schema in walk(root):
        _mend_spelling(schema)
        for keyword, _problem in list(_failing_keywords(schema, lenient=True)):
            del schema[keyword]
    rewrite_unions(root)
    if not _problem_of(root):
        return
    for _, schema in walk(root):
        schema.pop("$id", None)
        if "$ref" in schema and not isinstance(resolve(str(schema["$ref"]), root), dict | bool):
            del schema["$ref"]
    # What fails now is a combination of schemas, such as an `allOf` whose members contradict each other.
    for keyword in _COMPOSITIONS:
        if not _problem_of(root):
            return
        for _, schema in walk(root):
            schema.pop(keyword, None)


def locate_problem(root: Json, problem: str) -> str | None:
    """Returns the JSON pointer of the keyword that causes `problem`, if one keyword does."""
    for pointer, schema in walk(root):
        for keyword, own_problem in _failing_keywords(schema, lenient=False):
            if own_problem.partition("\n")[0] in problem:
                return f"{pointer}/{keyword}"
    return None


def _mend_spelling(schema: Json) -> None:
    """Rewrites the common mistakes whose meaning is clear, and makes every subschema a schema."""
    if "type" in schema:
        declared = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
        names = [TYPE_NAMES.get(str(name).lower()) for name in declared]
        if schema.get("nullable") is True:  # This is OpenAPI's way to allow null.
            names.append("null")
        if all(names) and names != ["null"]:
            schema["type"] = names[0] if len(names) == 1 else list(dict.fromkeys(names))
        elif declared != ["null"]:
            del schema["type"]
    if isinstance(schema.get("required"), list):
        schema["required"] = [name for name in schema["required"] if isinstance(name, str)]
    for keyword in WITH_NAMED_SCHEMAS:
        if isinstance(schema.get(keyword), dict):
            schema[keyword] = {name: _as_schema(value) for name, value in schema[keyword].items()}
        else:
            schema.pop(keyword, None)
    for keyword in schema.keys() & WITH_SCHEMAS:
        value = schema[keyword]
        schema[keyword] = list(map(_as_schema, value)) if isinstance(value, list) else _as_schema(value)


def _as_schema(value: object) -> Json | bool:
    if isinstance(value, dict | bool):
        return value
    return {"type": value} if isinstance(value, str) else {}


def _failing_keywords(schema: Json, *, lenient: bool) -> Iterator[tuple[str, str]]:
    """Yields the schema's own keywords that cannot be compiled, each with the reason. Subschemas are not looked at."""
    options = {OPTIONS: {"lenient": lenient}}
    own = {keyword: _without_subschemas(keyword, schema[keyword]) for keyword in schema if keyword not in _NOT_LOCAL}
    if not _problem_of(options | own):
        return
    accepted: Json = options
    for keyword in dict.fromkeys([*_PRECEDENCE, *own]):
        if keyword not in own:
            continue
        candidate = accepted | {keyword: own[keyword]}
        if problem := _problem_of(candidate):
            yield keyword, problem
        else:
            accepted = candidate


def _without_subschemas(keyword: str, value: Any) -> Any:
    def emptied(subschema: object) -> object:
        return {} if isinstance(subschema, dict) else subschema

    if keyword in WITH_NAMED_SCHEMAS and isinstance(value, dict):
        return {name: emptied(subschema) for name, subschema in value.items()}
    if keyword in WITH_SCHEMAS:
        return list(map(emptied, value)) if isinstance(value, list) else emptied(value)
    return value


def _problem_of(schema: Json) -> str:
    """Returns llguidance's error, which is empty if the schema compiles."""
    return _validate(msgspec.json.encode({"grammars": [{"json_schema": schema}]}).decode())


# Most subschemas are the same few, such as a plain string. The cache is small, because one entry may be large.
@lru_cache(maxsize=32)
def _validate(grammar: str) -> str:
    return LLMatcher.validate_grammar(grammar)
