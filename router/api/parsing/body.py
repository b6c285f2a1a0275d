"""Reads a request's body and checks it against a schema. Whatever is wrong with it becomes a 4xx."""

import asyncio
import json
import re
from array import array
from collections.abc import AsyncIterator, Callable
from contextlib import nullcontext
from itertools import accumulate
from typing import Any, TypeVar

import msgspec
from fastapi import Request

from pdserve.router.api.errors import ApiError, invalid
from pdserve.router.api.guards.key_guard import caller_of
from pdserve.router.api.guards.memory import BYTES_PER_VALUE
from pdserve.router.api.limits import (
    MAX_BODY_BYTES,
    MAX_CONTAINERS,
    MAX_MEDIA_BODY_BYTES,
    MAX_NESTING,
    MAX_STRINGS,
    MAX_VALUES,
)
from pdserve.router.api.media.attachments import Attachments, Splitter
from pdserve.router.api.parsing.aliases import ALIAS_FIELDS, resolve_aliases
from pdserve.router.api.parsing.unsupported import UNSUPPORTED_FIELDS, refuse_unsupported
from pdserve.router.api.sending.connection import RECEIVE_DISCONNECT, while_connected
from pdserve.router.text.surrogates import replace_lone_surrogates
from pdserve.router.text.threads import run_off_loop

Schema = TypeVar("Schema", bound=msgspec.Struct)

_ERROR_WITH_PATH = re.compile(r"(?P<problem>.*) - at (?:`key` in )?`\$\.(?P<path>[^`]*)`", re.DOTALL)
_ERROR_MISSING_FIELD = re.compile(r"Object missing required field `(?P<name>\w+)`")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
# Turns an opening bracket into 1 and a closing one into -1, as signed bytes.
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
# This much JSON takes about a millisecond to parse.
_SLICE_BYTES = 2**16
# A larger body gets a less exact error, because Python's JSON parser holds the GIL for the whole text.
_MAX_EXPLAINED_BYTES = 2**20
_FIELDS_WITH_MEDIA = frozenset({"messages", "input"})
_GUESSED_MEDIA_BODY_BYTES = 16 * 2**20  # For a body that is chunked or compressed.
# An upload that is silent for this long gives up the room for its rest, and waits for it again if it goes on.
_STALL_S = 1.0
# All uploads of media share this much of a turn of the event loop. Reading their sockets costs a few times as much.
UPLOAD_SLICE_S = 0.0005


async def read_request(http: Request, schema: type[Schema]) -> tuple[Schema, int]:
    """Returns the request, and the size of its body in bytes, which leaves out the caller's attachments."""
    caller = caller_of(http)
    takes_media = not _FIELDS_WITH_MEDIA.isdisjoint(schema.__struct_fields__)
    body = await (_read_body_with_media(http) if takes_media else _read_body(http))
    caller.memory.reserve(count_parsed_bytes(body))
    if len(body) <= _SLICE_BYTES and not caller.attachments:
        request = parse_body(body, schema)
    else:
        # Even a short text can grow, when attachments are put back.
        work_bytes = max(len(body), _SLICE_BYTES)
        request = await run_off_loop(lambda: parse_body(body, schema, caller.attachments), work_bytes)
    return request, len(body)


def count_parsed_bytes(text: bytes | bytearray) -> int:
    """Estimates the memory of parsed JSON. Text with more than `MAX_VALUES` values is refused before it is parsed."""
    return len(text) + BYTES_PER_VALUE * min(text.count(b","), MAX_VALUES)


async def _read_body(request: Request) -> bytearray:
    memory = caller_of(request).memory
    body = bytearray()
    _check_size(_declared_bytes(request))
    async for chunk in request.stream():
        _check_size(len(body) + len(chunk))
        memory.reserve(len(chunk))
        body += chunk
    return body


async def _read_body_with_media(request: Request) -> bytearray:
    """Returns the body's text, and leaves its base64 in the caller's attachments."""
    caller = caller_of(request)
    splitter = Splitter(caller.attachments)
    declared_bytes = _declared_bytes(request)
    await _check_media_size(request, declared_bytes)
    received_bytes = 0
    has_media = False
    has_room = False

    def give_up_room() -> None:
        nonlocal has_room
        has_room = False
        caller.memory.release_unused()

    chunks = request.stream()
    while chunk := await _next_chunk(chunks, on_stall=give_up_room if has_room else None):
        await _check_media_size(request, received_bytes + len(chunk))
        # A socket is not read while its chunk waits here, so a burst of uploads cannot fill one turn of the loop.
        async with request.app.state.upload_slicer if caller.attachments else nullcontext():
            splitter.feed(chunk)
        _check_size(len(splitter.text))
        has_media = has_media or bool(caller.attachments)
        if has_media and not has_room:
            await _wait_for_room(request, received_bytes)
            has_room = True
        if has_media:
            caller.memory.reserve_media(len(chunk))
        else:
            caller.memory.reserve(len(chunk))
        received_bytes += len(chunk)
    if has_room:
        give_up_room()
    return splitter.text


async def _next_chunk(chunks: AsyncIterator[bytes], *, on_stall: Callable[[], None] | None) -> bytes:
    """Returns no bytes at the body's end."""
    timer = asyncio.get_running_loop().call_later(_STALL_S, on_stall) if on_stall else None
    try:
        return await anext(chunks, b"")
    finally:
        if timer:
            timer.cancel()


async def _wait_for_room(request: Request, received_bytes: int) -> None:
    """Leaves the rest of the body with the client until there is room for all of it, or the client has left."""
    declared_bytes = _declared_bytes(request)
    is_guess = not declared_bytes or "content-encoding" in request.headers
    size_bytes = max(declared_bytes, _GUESSED_MEDIA_BODY_BYTES) if is_guess else declared_bytes - received_bytes
    receive_disconnect = request.scope.get(RECEIVE_DISCONNECT)
    async with while_connected(receive_disconnect) if receive_disconnect else nullcontext():
        await caller_of(request).memory.wait_for_media(size_bytes, is_guess=is_guess)


def _declared_bytes(request: Request) -> int:
    declared = request.headers.get("content-length", "")
    return int(declared) if declared.isdecimal() else 0


def parse_body(body: bytearray, schema: type[Schema], attachments: Attachments | None = None) -> Schema:
    """An attachment that turns out to be no image or video is put back into `body`."""
    check_structure(body)
    replace_lone_surrogates(body)
    fields = _decode(body, schema)
    if attachments and (references := attachments.outside_media(fields)):
        _check_size(len(body) + sum(attachments.find(reference).text_bytes for reference in references))
        body[:] = attachments.put_back(body, only=references)
        for reference in references:
            attachments.remove(reference)
        return parse_body(body, schema)
    return convert_fields(fields, schema)


def check_structure(text: bytes | bytearray, param: str | None = None) -> None:
    """Limits the nesting and the number of values in JSON text, in far less time than parsing it takes."""
    problem = _structure_problem(text)
    if problem is None:
        return
    if param:
        raise invalid(param, problem)
    raise ApiError(400, f"the request body {problem}")


def convert_fields(fields: dict[str, Any], schema: type[Schema]) -> Schema:
    refuse_unsupported(fields, schema.__struct_fields__)
    sent_as = resolve_aliases(fields, schema.__struct_fields__)
    present = {name: _int_if_whole(fields[name]) for name in schema.__struct_fields__ if fields.get(name) is not None}
    try:
        return msgspec.convert(present, schema)
    except msgspec.ValidationError as error:
        if located := _ERROR_WITH_PATH.fullmatch(str(error)):
            path = located["path"]
            raise invalid(sent_as.get(path, path), located["problem"]) from None
        if missing := _ERROR_MISSING_FIELD.fullmatch(str(error)):
            raise invalid(missing["name"], "this field is required") from None
        raise ApiError(400, str(error)) from None


def _int_if_whole(value: object) -> object:
    """JSON Schema counts 40.0 as an integer, and so do other servers."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value


def _structure_problem(text: bytes | bytearray) -> str | None:
    # Once the escaped quotes are removed, all quotes come in pairs.
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    punctuation = bytes(unescaped.translate(None, _NOT_STRUCTURE))
    if punctuation.count(b'"') > 2 * MAX_STRINGS:
        return f"has more than {MAX_STRINGS} strings"
    outside_strings = b"".join(punctuation.split(b'"')[::2])
    depth_steps = outside_strings.translate(_DEPTH_STEPS, b",")
    num_commas = len(outside_strings) - len(depth_steps)
    if num_commas >= MAX_VALUES:
        return f"has more than {MAX_VALUES} token ids and other values"
    depths = accumulate(array("b", depth_steps[: 2 * MAX_CONTAINERS]))
    if max(depths, default=0) > MAX_NESTING:
        return f"is nested too deeply; the limit is {MAX_NESTING} levels"
    if len(depth_steps) > 2 * MAX_CONTAINERS:
        return f"has more than {MAX_CONTAINERS} arrays and objects"
    return None


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        message = f"the request body is over the limit of {MAX_BODY_BYTES} bytes, apart from images and videos"
        raise ApiError(413, message, code="request_too_large")


async def _check_media_size(request: Request, size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES and not await request.app.state.takes_media():
        message = f"the request body is over the limit of {MAX_BODY_BYTES} bytes, and this model takes text only"
        raise ApiError(413, message, code="request_too_large")
    if size_bytes > MAX_MEDIA_BODY_BYTES:
        message = f"the request body is over the limit of {MAX_MEDIA_BODY_BYTES} bytes, with its images and videos"
        raise ApiError(413, message, code="request_too_large")


def _decode(body: bytearray, schema: type[msgspec.Struct]) -> dict[str, Any]:
    try:
        if len(body) <= _SLICE_BYTES:
            fields = msgspec.json.decode(body)
        else:
            # In a large body, only the fields that mean something to us are parsed, and each of them on its own.
            raw_fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
            known = raw_fields.keys() & {*schema.__struct_fields__, *UNSUPPORTED_FIELDS, *ALIAS_FIELDS}
            fields = {name: _decode_in_slices(bytes(raw_fields[name])) for name in known}
    except (msgspec.DecodeError, ValueError) as error:
        if name := _find_non_json_field(body, schema):
            raise invalid(name, "holds NaN, a number out of range, or text that is not valid Unicode") from None
        raise ApiError(400, f"the request body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the request body must be a JSON object")
    return fields


def _decode_in_slices(text: bytes) -> object:
    """Decodes valid JSON. A long list of token ids takes many calls, between which the event loop can get the GIL."""
    is_long_list_without_strings = len(text) > _SLICE_BYTES and text.startswith(b"[") and b'"' not in text
    if not is_long_list_without_strings:
        return msgspec.json.decode(text)
    has_inner_lists = text.find(b"[", 1) > 0
    if has_inner_lists:
        return [_decode_in_slices(bytes(item)) for item in msgspec.json.decode(text, type=list[msgspec.Raw])]
    values = []
    start = 1
    closing_bracket = len(text) - 1
    while start < closing_bracket:
        comma = text.find(b",", start + _SLICE_BYTES)
        end = closing_bracket if comma < 0 else comma
        values += msgspec.json.decode(b"[%b]" % text[start:end])
        start = end + 1
    return values


def _find_non_json_field(body: bytearray, schema: type[msgspec.Struct]) -> str | None:
    """Returns the field that holds NaN, a number out of range or invalid Unicode.

    msgspec reports only a byte offset for these. Python's own parser accepts them, so it can tell which field has one.
    """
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
