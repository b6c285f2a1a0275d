"""What a sequence's pages are cached under."""

from pdserve.common.cache_shape import resume_key
from pdserve.common.prompt import Prompt


class PageKeys:
    """Hashes each full block of a prompt once. The prompt grows as its sequence gets tokens."""

    __slots__ = ("_block_size", "_hashes", "_lookahead", "_prompt")

    def __init__(self, prompt: Prompt, block_size: int, lookahead: int) -> None:
        self._prompt = prompt
        self._block_size = block_size
        self._lookahead = lookahead
        self._hashes: list[bytes] = []

    def full(self, pages: range) -> list[bytes]:
        """Returns the keys of these pages of full attention: their hashes, and any later token that their KV has."""
        block_size = self._block_size
        if len(self._hashes) < pages.stop:
            self._hashes += list(self._prompt.block_hashes(block_size, self._hashes))
        hashes = self._hashes[pages.start : pages.stop]
        if not self._lookahead:
            return hashes
        next_tokens = self._prompt.tokens[(pages.start + 1) * block_size : pages.stop * block_size + 1 : block_size]
        return [block_hash + token.to_bytes(4) for block_hash, token in zip(hashes, next_tokens, strict=True)]

    def recent(self, pages: range) -> list[bytes]:
        """Returns the keys of these pages of a window, or of the states at their ends."""
        return [resume_key(key) for key in self.full(pages)]
