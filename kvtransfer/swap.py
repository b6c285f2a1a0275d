"""A tier of host memory beside a pool, for blocks that would otherwise be dropped."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from kvtransfer.pool import Pool, check_blocks


class SwapSpace:
    """Has slots that each hold one block. Copies run in the order of the calls, so a load sees every earlier save."""

    def __init__(self, pool: Pool, num_slots: int) -> None:
        if num_slots < 0:
            raise ValueError(f"num_slots must not be negative, not {num_slots}")
        self.num_slots = num_slots
        self._pool = pool
        self._slots = pool.host_rows(num_slots)
        self._copier = ThreadPoolExecutor(1, "kvtransfer-swap")

    def save(self, blocks: Sequence[int], slots: Sequence[int]) -> Future[None]:
        self._check(blocks, slots)
        return self._copier.submit(self._pool.copy_out, list(blocks), self._slots, list(slots))

    def load(self, slots: Sequence[int], blocks: Sequence[int]) -> Future[None]:
        self._check(blocks, slots)
        return self._copier.submit(self._pool.copy_in, self._slots, list(slots), list(blocks))

    def close(self) -> None:
        """Finishes the copies already asked for, then frees the slots."""
        self._copier.shutdown()
        self._slots = self._pool.host_rows(0)

    def _check(self, blocks: Sequence[int], slots: Sequence[int]) -> None:
        if len(blocks) != len(slots):
            raise ValueError(f"{len(blocks)} blocks do not pair with {len(slots)} slots")
        check_blocks(blocks, self._pool.num_blocks)
        check_blocks(slots, self.num_slots, "slot")
