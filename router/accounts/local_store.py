"""The stored responses in one router's memory.

When the memory is full, the API key that stores the most bytes loses its oldest response.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

ENTRY_BYTES = 400  # What an entry takes besides its value: its name and the bookkeeping.


@dataclass(frozen=True, slots=True)
class Entry:
    value: bytes
    expires_at: float

    @property
    def size_bytes(self) -> int:
        return len(self.value) + ENTRY_BYTES


def owner_of(name: str) -> str:
    """Returns the digest of the API key that a response's name begins with."""
    return name.rpartition(":")[0]


class LocalStore:
    def __init__(self, size_bytes: int, on_drop: Callable[[str], None]) -> None:
        self._free_bytes = size_bytes
        self._on_drop = on_drop
        # The entries, and each owner's names, are ordered from the oldest to the newest.
        self._entries: OrderedDict[str, Entry] = OrderedDict()
        self._names_by_owner: dict[str, OrderedDict[str, None]] = {}
        self._bytes_by_owner: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def get(self, name: str) -> Entry | None:
        return self._entries.get(name)

    def put(self, name: str, value: bytes, expires_at: float) -> None:
        self.drop(name)
        entry = Entry(value, expires_at)
        owner = owner_of(name)
        self._entries[name] = entry
        self._names_by_owner.setdefault(owner, OrderedDict())[name] = None
        self._bytes_by_owner[owner] += entry.size_bytes
        self._free_bytes -= entry.size_bytes
        while self._free_bytes < 0:
            largest_owner = max(self._bytes_by_owner, key=self._bytes_by_owner.__getitem__)
            oldest_name = next(iter(self._names_by_owner[largest_owner]))
            self.drop(oldest_name)

    def expire(self, now: float) -> None:
        while self._entries:
            name, entry = next(iter(self._entries.items()))
            if entry.expires_at > now:
                return
            self.drop(name)

    def drop(self, name: str) -> None:
        entry = self._entries.pop(name, None)
        if entry is None:
            return
        owner = owner_of(name)
        self._free_bytes += entry.size_bytes
        self._bytes_by_owner[owner] -= entry.size_bytes
        del self._names_by_owner[owner][name]
        if not self._names_by_owner[owner]:
            del self._names_by_owner[owner]
            del self._bytes_by_owner[owner]
        self._on_drop(name)
