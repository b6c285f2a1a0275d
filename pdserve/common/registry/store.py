"""What the cluster needs of etcd: keys under leases, and a view of a prefix that keeps itself current."""

from collections.abc import AsyncGenerator, Mapping
from typing import Protocol


class RegistryError(Exception):
    """The registry could not be reached, or refused. The message names the endpoints and the cause."""


class Store(Protocol):
    """Every call ends within a few seconds, with a result or a `RegistryError`."""

    async def get(self, key: str) -> bytes | None: ...

    async def list(self, prefix: str) -> dict[str, bytes]: ...

    async def put(self, key: str, value: bytes, lease: int = 0) -> None: ...

    async def create(self, key: str, value: bytes, lease: int = 0) -> bytes:
        """Stores `value` unless the key exists. Returns the value that the key has afterwards."""

    async def replace(self, key: str, value: bytes, expected: bytes) -> bool:
        """Changes a key that holds `expected`, and leaves its lease as it is. Returns whether it now holds `value`."""

    async def grant(self, ttl_s: int) -> int: ...

    async def refresh(self, lease: int) -> bool:
        """Returns False if the lease is gone, and its keys with it."""

    async def revoke(self, lease: int) -> None: ...

    def watch(self, prefix: str) -> AsyncGenerator[Mapping[str, bytes], None]:
        """Yields everything under `prefix`: at once, and again after each change.

        It never ends or raises. It waits out an outage, and lists again after a compaction or a loss of data.
        """

    async def close(self) -> None: ...
