"""The stored responses in one router's memory. When it is full, the key that has the most loses its oldest."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

ENTRY_BYTES = 400  # the name, and the bookkeeping


@dataclass(frozen=True, slots=True)
class Entry:
    value: bytes
    expiry: float

    @property
    def size_bytes(self) -> int:
        return len(self.value) + ENTRY_BYTES


def owner_of(name: str) -> str:
    return name.rpartition(":")[0]


class HeldResponses:
    def __init__(self, size_bytes: int, on_drop: Callable[[str], None]) -> None:
        self._room_bytes = size_bytes
        self._on_drop = on_drop
        # Both have the oldest first.
        self._entries: OrderedDict[str, Entry] = OrderedDict()
        self._names_by_owner: dict[str, OrderedDict[str, None]] = {}
        self._bytes_by_owner: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def get(self, name: str) -> Entry | None:
        return self._entries.get(name)

    def put(self, name: str, value: bytes, expiry: float) -> None:
        self.drop(name)
        entry = Entry(value, expiry)
        owner = owner_of(name)
        self._entries[name] = entry
        self._names_by_owner.setdefault(owner, OrderedDict())[name] = None
        self._bytes_by_owner[owner] += entry.size_bytes
        self._room_bytes -= entry.size_bytes
        while self._room_bytes < 0:
            largest = max(self._bytes_by_owner, key=self._bytes_by_owner.__getitem__)
            self.drop(next(iter(self._names_by_owner[largest])))

    def expire(self, now: float) -> None:
        while self._entries:
            name, entry = next(iter(self._entries.items()))
            if entry.expiry > now:
                return
            self.drop(name)

    def drop(self, name: str) -> None:
        if (entry := self._entries.pop(name, None)) is None:
            return
        owner = owner_of(name)
        self._room_bytes += entry.size_bytes
        self._bytes_by_owner[owner] -= entry.size_bytes
        del self._names_by_owner[owner][name]
        if not self._names_by_owner[owner]:
            del self._names_by_owner[owner]
            del self._bytes_by_owner[owner]
        self._on_drop(name)
