"""One rank's KV heads of the node's blocks, and how they are read from a lender of another tensor-parallel size."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import lru_cache, partial
from typing import Protocol, TypeVar

import msgspec

from kvtransfer import Agent, Pool, SwapSpace, Transfer, TransferError
from pdserve.engine.distributed.futures import JoinedFuture

T = TypeVar("T")


class Blocks(Protocol):
    """What the engine does to blocks outside of steps. A future is done once every rank has done its part."""

    card: bytes  # This tells other nodes how to reach the blocks.

    def read(self, card: bytes, key: bytes, source: list[int], target: list[int]) -> Future[Transfer]: ...

    def connect(self, card: bytes) -> Future[str]: ...

    def grant(self, key: bytes, blocks: list[int]) -> None: ...

    def revoke(self, key: bytes) -> None: ...

    def swap(self, to_host: bool, blocks: list[int], slots: list[int]) -> Future[None]: ...

    def poison(self, block: int) -> None: ...


class RankCard(msgspec.Struct, frozen=True):
    """The kvtransfer card of a rank that has the KV heads from `start` up to `stop`. A node's card lists these."""

    start: int
    stop: int
    card: bytes


class Piece(msgspec.Struct, frozen=True):
    """Heads to read from one of the lender's ranks. Each range counts from the first head that its own rank has."""

    card: bytes
    source_heads: range
    target_heads: range


def node_card(rank_cards: Sequence[RankCard]) -> bytes:
    return msgspec.msgpack.encode(rank_cards)


@lru_cache(1024)
def find_pieces(card: bytes, heads: range, rank: int) -> list[Piece]:
    """Works out which of the lender's ranks this rank reads each of its heads from."""
    try:
        rank_cards = msgspec.msgpack.decode(card, type=list[RankCard])
    except msgspec.DecodeError as error:
        raise TransferError(f"the lender's card is malformed ({error})") from None
    pieces = []
    head = heads.start
    while head < heads.stop:
        replicas = [rank_card for rank_card in rank_cards if rank_card.start <= head < rank_card.stop]
        if not replicas:
            raise TransferError(f"no rank of the lender has KV head {head}")
        # Where several of the lender's ranks have the head, our ranks spread their reads over them.
        rank_card = replicas[rank % len(replicas)]
        stop = min(rank_card.stop, heads.stop)
        source_heads = range(head - rank_card.start, stop - rank_card.start)
        target_heads = range(head - heads.start, stop - heads.start)
        pieces.append(Piece(card=rank_card.card, source_heads=source_heads, target_heads=target_heads))
        head = stop
    return pieces


def merge_paths(paths: Iterable[str]) -> str:
    """Names every path that was used, such as "shm+tcp", so that one rank which fell back to a slower path shows."""
    return "+".join(sorted({name for path in paths for name in path.split("+")}))


def merge_transfers(transfers: list[Transfer], merge_durations: Callable[[Iterable[float]], float]) -> Transfer:
    return Transfer(
        path=merge_paths(transfer.path for transfer in transfers),
        size_bytes=sum(transfer.size_bytes for transfer in transfers),
        duration_s=merge_durations(transfer.duration_s for transfer in transfers),
    )


class RankBlocks:
    """One rank's part of the blocks. On a node with a single rank, this is the node's `Blocks`."""

    def __init__(self, pool: Pool, agent: Agent, swap_space: SwapSpace | None, heads: range, rank: int) -> None:
        self._pool = pool
        self._agent = agent
        self._swap_space = swap_space
        self._heads = heads
        self._rank = rank
        self.rank_card = RankCard(start=heads.start, stop=heads.stop, card=agent.card)
        self.card = node_card([self.rank_card])

    def read(self, card: bytes, key: bytes, source: list[int], target: list[int]) -> Future[Transfer]:
        def read(piece: Piece) -> Future[Transfer]:
            return self._agent.read(piece.card, key, source, target, piece.source_heads, piece.target_heads)

        # The pieces share this rank's device and links, so their times add up.
        return self._for_each_piece(card, read, partial(merge_transfers, merge_durations=sum))

    def connect(self, card: bytes) -> Future[str]:
        return self._for_each_piece(card, lambda piece: self._agent.connect(piece.card), merge_paths)

    def grant(self, key: bytes, blocks: list[int]) -> None:
        self._agent.grant(key, blocks)

    def revoke(self, key: bytes) -> None:
        self._agent.revoke(key)

    def swap(self, to_host: bool, blocks: list[int], slots: list[int]) -> Future[None]:
        assert self._swap_space is not None
        return self._swap_space.save(blocks, slots) if to_host else self._swap_space.load(slots, blocks)

    def poison(self, block: int) -> None:
        # These bytes are NaN in every float type.
        self._pool.write([block], memoryview(b"\xff" * self._pool.block_bytes))

    def _for_each_piece(
        self, card: bytes, start: Callable[[Piece], Future[T]], combine: Callable[[list[T]], T]
    ) -> Future[T]:
        try:
            parts = [start(piece) for piece in find_pieces(card, self._heads, self._rank)]
        except TransferError as error:
            failed = Future[T]()
            failed.set_exception(error)
            return failed
        return parts[0] if len(parts) == 1 else JoinedFuture(parts, combine)
