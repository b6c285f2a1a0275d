"""One rank's heads of the node's blocks, and how they are read from a node whose ranks divide the heads otherwise."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import lru_cache, partial
from typing import Protocol, TypeVar

import msgspec

from kvtransfer import Agent, Pool, SwapSpace, Transfer, TransferError
from pdserve.engine.distributed.futures import Joined

T = TypeVar("T")


class Blocks(Protocol):
    """What the engine does to blocks outside of steps. A future is done once every rank has done its part."""

    card: bytes  # how other nodes reach them

    def read(self, card: bytes, key: bytes, source: list[int], target: list[int]) -> Future[Transfer]: ...

    def connect(self, card: bytes) -> Future[str]: ...

    def grant(self, key: bytes, blocks: list[int]) -> None: ...

    def revoke(self, key: bytes) -> None: ...

    def swap(self, to_host: bool, blocks: list[int], slots: list[int]) -> Future[None]: ...

    def poison(self, block: int) -> None: ...


class Holder(msgspec.Struct, frozen=True):
    """A rank that has the KV heads from `start` up to `stop`. A node's card is a list of these."""

    start: int
    stop: int
    card: bytes


class Piece(msgspec.Struct, frozen=True):
    """Heads to read from one holder, each range counted from the first head that its side has."""

    card: bytes
    source_heads: range
    target_heads: range


def node_card(holders: Sequence[Holder]) -> bytes:
    return msgspec.msgpack.encode(holders)


@lru_cache(1024)
def find_pieces(card: bytes, heads: range, rank: int) -> list[Piece]:
    try:
        holders = msgspec.msgpack.decode(card, type=list[Holder])
    except msgspec.DecodeError as error:
        raise TransferError(f"the lender's card is malformed ({error})") from None
    pieces = []
    head = heads.start
    while head < heads.stop:
        replicas = [holder for holder in holders if holder.start <= head < holder.stop]
        if not replicas:
            raise TransferError(f"no rank of the lender has KV head {head}")
        holder = replicas[rank % len(replicas)]  # so that our ranks do not all read from one of theirs
        stop = min(holder.stop, heads.stop)
        source, target = (range(head - first, stop - first) for first in (holder.start, heads.start))
        pieces.append(Piece(holder.card, source, target))
        head = stop
    return pieces


def name_paths(paths: Iterable[str]) -> str:
    """One rank that fell back to a slower path must show."""
    return "+".join(sorted({name for path in paths for name in path.split("+")}))


def add_transfers(transfers: list[Transfer], duration: Callable[[Iterable[float]], float]) -> Transfer:
    paths = name_paths(each.path for each in transfers)
    size_bytes = sum(each.size_bytes for each in transfers)
    return Transfer(paths, size_bytes, duration(each.duration_s for each in transfers))


class RankBlocks:
    """With one rank, these are the node's `Blocks`."""

    def __init__(self, pool: Pool, agent: Agent, swap_space: SwapSpace | None, heads: range, rank: int) -> None:
        self._pool = pool
        self._agent = agent
        self._swap_space = swap_space
        self._heads = heads
        self._rank = rank
        self.holder = Holder(heads.start, heads.stop, agent.card)
        self.card = node_card([self.holder])

    def read(self, card: bytes, key: bytes, source: list[int], target: list[int]) -> Future[Transfer]:
        def read(piece: Piece) -> Future[Transfer]:
            return self._agent.read(piece.card, key, source, target, piece.source_heads, piece.target_heads)

        # The pieces share this rank's device and links, so their times add up.
        return self._for_each_piece(card, read, partial(add_transfers, duration=sum))

    def connect(self, card: bytes) -> Future[str]:
        return self._for_each_piece(card, lambda piece: self._agent.connect(piece.card), name_paths)

    def grant(self, key: bytes, blocks: list[int]) -> None:
        self._agent.grant(key, blocks)

    def revoke(self, key: bytes) -> None:
        self._agent.revoke(key)

    def swap(self, to_host: bool, blocks: list[int], slots: list[int]) -> Future[None]:
        assert self._swap_space is not None
        return self._swap_space.save(blocks, slots) if to_host else self._swap_space.load(slots, blocks)

    def poison(self, block: int) -> None:
        self._pool.write([block], memoryview(b"\xff" * self._pool.block_bytes))  # NaN in every float type

    def _for_each_piece(
        self, card: bytes, start: Callable[[Piece], Future[T]], combine: Callable[[list[T]], T]
    ) -> Future[T]:
        try:
            parts = [start(piece) for piece in find_pieces(card, self._heads, self._rank)]
        except TransferError as error:
            parts = [Future()]
            parts[0].set_exception(error)
        return parts[0] if len(parts) == 1 else Joined(parts, combine)
