"""Records which blocks a lender has granted under each key."""

from collections.abc import Callable, Sequence

from kvtransfer.errors import NotLentError


class Loans:
    """Each change is one atomic operation on a dict or a set, so the lender's own thread never waits for a lock."""

    def __init__(self, probe_block: int) -> None:
        self._probe_block = probe_block
        self._granted: dict[bytes, set[int]] = {}

    def grant(self, key: bytes, blocks: Sequence[int]) -> None:
        self._granted.setdefault(key, set()).update(blocks)

    def revoke(self, key: bytes) -> None:
        self._granted.pop(key, None)

    def claim(self, key: bytes, blocks: list[int]) -> Callable[[], bool]:
        """Checks that the blocks are lent under `key`. Returns a function that tells whether that loan still stands.

        A new loan under the same key does not count. The probe block needs no loan.
        """
        if blocks == [self._probe_block]:
            return lambda: True
        loan = self._granted.get(key)
        if loan is None:
            raise NotLentError("the lender has no loan under this key")
        for block in blocks:
            if block not in loan:
                raise NotLentError(f"block {block} is not part of the loan")
        return lambda: self._granted.get(key) is loan
