"""The canonical form from which identities are hashed. Members of different releases compare these hashes."""

import dataclasses
import hashlib
import json
from collections.abc import Collection
from typing import Any

import msgspec

# Raising this changes every identity, so that no loan and no resume would cross the upgrade from an earlier release.
FORM_VERSION = 1


def canonical_form(kind: str, value: object) -> str:
    """JSON that does not depend on the names of classes, the order of fields, or how a number is spelled."""
    document = {"version": FORM_VERSION, "kind": kind, "value": _to_json_value(value)}
    return json.dumps(document, sort_keys=True, separators=(",", ":"))


def identify(kind: str, value: object) -> str:
    """Returns a short hash of the value's canonical form."""
    return hashlib.sha256(canonical_form(kind, value).encode()).hexdigest()[:16]


def set_fields(record: Any, *, without: Collection[str] = ()) -> dict[str, Any]:
    """The fields of a dataclass or struct that differ from their defaults.

    A new field therefore changes no identity, provided that its default means what was done before it existed.
    """
    fields = msgspec.structs.fields(record) if isinstance(record, msgspec.Struct) else dataclasses.fields(record)
    values = {}
    for field in fields:
        default = field.default_factory() if callable(field.default_factory) else field.default
        value = getattr(record, field.name)
        if field.name not in without and value != default:
            values[field.name] = value
    return values


def _to_json_value(value: object) -> object:
    if isinstance(value, msgspec.Struct) or dataclasses.is_dataclass(value):
        return _to_json_value(set_fields(value))
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value
