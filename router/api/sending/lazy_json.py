"""Encodes a large JSON value in blocks, so that it neither holds up the event loop nor has to be in memory whole."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import TypeVar, cast

import msgspec

T = TypeVar("T")

_BATCH_ITEMS = 128
_BLOCK_BYTES = 2**16
# A block also ends after this long. A list of short numbers would take far longer to reach `_BLOCK_BYTES`.
_MAX_BLOCK_S = 0.005
_PLACEHOLDER = b"\0"  # JSON never contains this byte, so it can mark where a lazy array goes.


class _LazyArray:
    """This must not be a dataclass, because msgspec would encode a dataclass without calling the hook."""

    def __init__(self, batches: Iterable[list[object]]) -> None:
        self.batches = batches  # No batch may be empty.


def lazy_array(items: Iterable[T]) -> list[T]:
    """Returns a stand-in for a list whose items are made while it is sent. Only `encode_in_blocks` can use it."""
    return cast(list[T], _LazyArray([item] for item in items))


def batched_array(count: int, make: Callable[[slice], list[T]]) -> list[T]:
    """Like `lazy_array`, for `count` items that `make` gives one slice at a time. A short array is a real list."""
    if count <= _BATCH_ITEMS:
        return make(slice(0, count))
    batches = (make(slice(start, start + _BATCH_ITEMS)) for start in range(0, count, _BATCH_ITEMS))
    return cast(list[T], _LazyArray(cast(Iterable[list[object]], batches)))


async def encode_in_blocks(value: object, before: bytes = b"", after: bytes = b"") -> AsyncIterator[bytes]:
    """Yields the value's JSON between `before` and `after`. A small value is one block, and never suspends."""
    pieces = [before]
    size_bytes = 0
    began_at = time.perf_counter()
    for piece in _encode_pieces(value):
        is_full = size_bytes >= _BLOCK_BYTES
        if is_full or (size_bytes and time.perf_counter() - began_at > _MAX_BLOCK_S):
            yield b"".join(pieces)
            await asyncio.sleep(0)
            pieces = []
            size_bytes = 0
            began_at = time.perf_counter()
        pieces.append(piece)
        size_bytes += len(piece)
    yield b"".join([*pieces, after])


def _encode_pieces(value: object, *, without_brackets: bool = False) -> Iterator[bytes]:
    arrays: list[_LazyArray] = []

    def leave_placeholder(array: _LazyArray) -> msgspec.Raw:
        arrays.append(array)
        return msgspec.Raw(_PLACEHOLDER)

    text = msgspec.json.encode(value, enc_hook=leave_placeholder)
    if without_brackets:
        text = text[1:-1]
    first, *rest = text.split(_PLACEHOLDER)
    yield first
    for array, following in zip(arrays, rest, strict=True):
        yield b"["
        for number, batch in enumerate(array.batches):
            yield b"," if number else b""
            yield from _encode_pieces(batch, without_brackets=True)
        yield b"]"
        yield following
