"""Encodes a large JSON value a piece at a time, so that it neither holds the event loop nor lies in memory whole."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import TypeVar, cast

import msgspec

T = TypeVar("T")

_BATCH_ITEMS = 128
_BLOCK_BYTES = 2**16
_BLOCK_S = 0.005  # A column of short numbers takes far longer than this to fill a block.
_GAP = b"\0"  # JSON never has this byte, so it can mark where a lazy array goes.


class _LazyArray:
    """It is no dataclass, since msgspec would encode that without asking its hook."""

    def __init__(self, batches: Iterable[list[object]]) -> None:
        self.batches = batches  # none is empty


def lazy_array(items: Iterable[T]) -> list[T]:
    """Stands for a list whose items are made as they are sent. Only `blocks_of` can use it."""
    return cast(list[T], _LazyArray([item] for item in items))


def batched_array(count: int, make: Callable[[slice], list[T]]) -> list[T]:
    """The same for `count` items, of which `make` gives a slice. A short one is a real list."""
    if count <= _BATCH_ITEMS:
        return make(slice(0, count))
    batches = (make(slice(start, start + _BATCH_ITEMS)) for start in range(0, count, _BATCH_ITEMS))
    return cast(list[T], _LazyArray(cast(Iterable[list[object]], batches)))


async def blocks_of(value: object, before: bytes = b"", after: bytes = b"") -> AsyncIterator[bytes]:
    """The value's JSON between `before` and `after`. A small one comes as one block, with no turn of the loop."""
    pieces = [before]
    size_bytes = 0
    began = time.perf_counter()
    for piece in _pieces_of(value):
        if size_bytes >= _BLOCK_BYTES or (size_bytes and time.perf_counter() - began > _BLOCK_S):
            yield b"".join(pieces)
            await asyncio.sleep(0)
            pieces = []
            size_bytes = 0
            began = time.perf_counter()
        pieces.append(piece)
        size_bytes += len(piece)
    yield b"".join([*pieces, after])


def _pieces_of(value: object, *, without_brackets: bool = False) -> Iterator[bytes]:
    arrays: list[_LazyArray] = []

    def leave_gap(array: _LazyArray) -> msgspec.Raw:
        arrays.append(array)
        return msgspec.Raw(_GAP)

    text = msgspec.json.encode(value, enc_hook=leave_gap)
    first, *rest = (text[1:-1] if without_brackets else text).split(_GAP)
    yield first
    for array, following in zip(arrays, rest, strict=True):
        yield b"["
        for number, batch in enumerate(array.batches):
            yield b"," if number else b""
            yield from _pieces_of(batch, without_brackets=True)
        yield b"]"
        yield following
