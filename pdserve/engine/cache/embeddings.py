"""Decides which media items' embeddings a backend keeps. The backend is told through its steps, which run in order."""

from collections import OrderedDict


class EmbeddingCache:
    """Evicts the least recently used items, but none that the step being made uses."""

    def __init__(self, capacity_tokens: int) -> None:
        self._free_tokens = capacity_tokens
        self._tokens: OrderedDict[bytes, int] = OrderedDict()  # By key, with the least recently used first.
        self._in_step: set[bytes] = set()
        self._evictable_tokens = 0

    def __contains__(self, key: bytes) -> bool:
        return key in self._tokens

    def begin_step(self) -> None:
        self._evictable_tokens += sum(self._tokens[key] for key in self._in_step)
        self._in_step.clear()

    def use(self, key: bytes) -> None:
        self._tokens.move_to_end(key)
        if key not in self._in_step:
            self._in_step.add(key)
            self._evictable_tokens -= self._tokens[key]

    def has_room(self, num_tokens: int) -> bool:
        return num_tokens <= self._free_tokens + self._evictable_tokens

    def add(self, key: bytes, num_tokens: int) -> list[bytes]:
        """Takes an item for which there is room, and returns the keys of those that it evicts."""
        evicted = []
        while self._free_tokens < num_tokens:
            oldest, its_tokens = self._tokens.popitem(last=False)
            evicted.append(oldest)
            self._free_tokens += its_tokens
            self._evictable_tokens -= its_tokens
        self._free_tokens -= num_tokens
        self._tokens[key] = num_tokens
        self._in_step.add(key)
        return evicted
