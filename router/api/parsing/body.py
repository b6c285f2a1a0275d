"""Reads a request's body and checks it against a schema. Whatever is wrong with it becomes a 4xx."""

import json
import re
from array import array
from itertools import accumulate
from typing import Any, TypeVar

import msgspec
from fastapi import Request

from pdserve.router.api.errors import ApiError, invalid
from pdserve.router.api.guards.caller import caller_of
from pdserve.router.api.guards.memory import BYTES_PER_VALUE
from pdserve.router.api.limits import MAX_BODY_BYTES, MAX_CONTAINERS, MAX_NESTING, MAX_STRINGS, MAX_VALUES
from pdserve.router.api.parsing.aliases import ALIAS_FIELDS, resolve_aliases
from pdserve.router.api.parsing.unsupported import UNSUPPORTED_FIELDS, refuse_unsupported
from pdserve.router.api.threads import off_loop

Schema = TypeVar("Schema", bound=msgspec.Struct)

_LOCATED = re.compile(r"(?P<problem>.*) - at (?:`key` in )?`\$\.(?P<path>[^`]*)`", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(?P<name>\w+)`")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
# So much JSON takes about a millisecond to parse.
_SLICE_BYTES = 2**16
_MAX_EXPLAINED_BYTES = 2**20  # Python's parser holds the interpreter's lock for the whole text.


async def read_request(http: Request, schema: type[Schema]) -> tuple[Schema, int]:
    """Returns the request, and the size of its body in bytes."""
    body = await _read_body(http)
    caller_of(http).memory.take(count_parsed_bytes(body))
    return await off_loop(lambda: parse_body(body, schema), len(body) if len(body) > _SLICE_BYTES else 0), len(body)


def count_parsed_bytes(text: bytes | bytearray) -> int:
    """About what JSON takes once it is parsed. More values than the limit are refused, and never parsed."""
    return len(text) + BYTES_PER_VALUE * min(text.count(b","), MAX_VALUES)


async def _read_body(request: Request) -> bytearray:
    memory = caller_of(request).memory
    body = bytearray()
    declared = request.headers.get("content-length", "")
    if declared.isdecimal():
        _check_size(int(declared))
    async for chunk in request.stream():
        _check_size(len(body) + len(chunk))
        memory.take(len(chunk))
        body += chunk
    return body


def parse_body(body: bytearray, schema: type[Schema]) -> Schema:
    check_structure(body)
    return convert_fields(_decode(body, schema), schema)


def check_structure(text: bytes | bytearray, param: str | None = None) -> None:
    """Bounds the nesting and the number of parts of JSON text, in far less time than parsing it takes."""
    if problem := _structure_problem(text):
        raise invalid(param, problem) if param else ApiError(400, f"the request body {problem}")


def convert_fields(fields: dict[str, Any], schema: type[Schema]) -> Schema:
    refuse_unsupported(fields, schema.__struct_fields__)
    sent_as = resolve_aliases(fields, schema.__struct_fields__)
    present = {name: _whole(fields[name]) for name in schema.__struct_fields__ if fields.get(name) is not None}
    try:
        return msgspec.convert(present, schema)
    except msgspec.ValidationError as error:
        if located := _LOCATED.fullmatch(str(error)):
            raise invalid(sent_as.get(located["path"], located["path"]), located["problem"]) from None
        if missing := _MISSING.fullmatch(str(error)):
            raise invalid(missing["name"], "this field is required") from None
        raise ApiError(400, str(error)) from None


def _whole(value: object) -> object:
    """JSON Schema counts 40.0 as an integer, and so do the other servers."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _structure_problem(text: bytes | bytearray) -> str | None:
    # Without the escaped ones, quotes come in pairs.
    marks = bytes(text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE))
    if marks.count(b'"') > 2 * MAX_STRINGS:
        return f"has more than {MAX_STRINGS} strings"
    marks = b"".join(marks.split(b'"')[::2])
    steps = marks.translate(_DEPTH_STEPS, b",")
    if len(marks) - len(steps) >= MAX_VALUES:
        return f"has more than {MAX_VALUES} token ids and other values"
    if max(accumulate(array("b", steps[: 2 * MAX_CONTAINERS])), default=0) > MAX_NESTING:
        return f"is nested too deeply; the limit is {MAX_NESTING} levels"
    return f"has more than {MAX_CONTAINERS} arrays and objects" if len(steps) > 2 * MAX_CONTAINERS else None


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        raise ApiError(413, f"the request body is over the limit of {MAX_BODY_BYTES} bytes", code="request_too_large")


def _decode(body: bytearray, schema: type[msgspec.Struct]) -> dict[str, Any]:
    try:
        if len(body) <= _SLICE_BYTES:
            fields = msgspec.json.decode(body)
        else:
            texts = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
            known = texts.keys() & {*schema.__struct_fields__, *UNSUPPORTED_FIELDS, *ALIAS_FIELDS}
            fields = {name: _decode_in_slices(bytes(texts[name])) for name in known}
    except (msgspec.DecodeError, ValueError) as error:
        if name := _field_outside_json(body, schema):
            raise invalid(name, "holds NaN, a number out of range, or text that is not valid Unicode") from None
        raise ApiError(400, f"the request body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the request body must be a JSON object")
    return fields


def _decode_in_slices(text: bytes) -> object:
    """Takes valid JSON. A long list of token ids is parsed by many calls, between which the event loop can run."""
    if len(text) <= _SLICE_BYTES or not text.startswith(b"[") or b'"' in text:
        return msgspec.json.decode(text)
    if text.find(b"[", 1) > 0:
        return [_decode_in_slices(bytes(item)) for item in msgspec.json.decode(text, type=list[msgspec.Raw])]
    values = []
    start = 1
    last = len(text) - 1
    while start < last:
        end = last if (comma := text.find(b",", start + _SLICE_BYTES)) < 0 else comma
        values += msgspec.json.decode(b"[%b]" % text[start:end])
        start = end + 1
    return values


def _field_outside_json(body: bytearray, schema: type[msgspec.Struct]) -> str | None:
    """The strict parser reports only a byte offset. Python's own takes such values, so it can tell whose they are."""
    if len(body) > _MAX_EXPLAINED_BYTES:
        return None
    try:
        fields = json.loads(body.decode(errors="surrogateescape"))
    except ValueError:
        return None
    if not isinstance(fields, dict):
        return None
    for name in schema.__struct_fields__:
        try:
            json.dumps(fields.get(name), allow_nan=False, ensure_ascii=False).encode()
        except ValueError:
            return name
    return None
