"""The input of a sequence: everything that its KV depends on, apart from the model."""

from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from hashlib import sha3_256, sha256
from operator import attrgetter

import msgspec

from pdserve.common.media import MediaSpan

HASH_BYTES = 32
_START = attrgetter("start")


def make_salt(cache_salt: str) -> bytes:
    """Turns a client's `cache_salt`, which may have any length, into a prompt's salt. No text gives no salt."""
    return sha256(cache_salt.encode(errors="surrogatepass")).digest() if cache_salt else b""


def short_hash(block_hash: bytes) -> int:
    """Returns the form in cache events. A collision can only mislead placement, since nodes match whole hashes."""
    return int.from_bytes(block_hash[:8], "little")


class Prompt(msgspec.Struct, array_like=True, gc=False):
    """Token ids, media and a cache salt. It is always passed on whole, and every hash of KV is computed from it.

    A resumed sequence's prompt includes the tokens that it had generated.
    """

    tokens: Sequence[int]
    salt: bytes = b""  # Prompts with different salts share no cached blocks.
    media: tuple[MediaSpan, ...] = ()  # In order. The last span of a prefix may reach past its tokens.
    media_source: str = ""  # This names the router that has the pixels. It is no part of any hash.

    def with_tokens(self, tokens: Sequence[int]) -> "Prompt":
        return msgspec.structs.replace(self, tokens=tokens)

    def prefix(self, length: int) -> "Prompt":
        media = tuple(span for span in self.media if span.start < length)
        return msgspec.structs.replace(self, tokens=self.tokens[:length], media=media)

    def digest(self) -> bytes:
        """A hash of the whole prompt, by which a lender confirms what it has lent."""
        digest = sha256(self._root_hash() + array("I", self.tokens).tobytes()).digest()
        for span in self.media:
            digest = sha3_256(digest + span.packed()).digest()
        return digest

    def block_hashes(self, block_size: int, known: list[bytes] | None = None) -> Iterator[bytes]:
        """Yields the hash of each full block after those whose hashes are `known`.

        Each hash covers its block and all blocks before it, so equal hashes mean equal prefixes.
        """
        start = len(known) * block_size if known else 0
        parent = known[-1] if known else self._root_hash()
        data = array("I", self.tokens[start:]).tobytes()
        block_bytes = 4 * block_size
        # All images have the same token ids, so a span goes into the hash of the block in which it begins.
        spans_at: dict[int, bytes] = {}
        for span in self.media[bisect_left(self.media, start, key=_START) :]:
            offset = (span.start - start) // block_size * block_bytes
            spans_at[offset] = spans_at.get(offset, b"") + span.packed()
        for offset in range(0, len(data) - block_bytes + 1, block_bytes):
            parent = sha256(parent + data[offset : offset + block_bytes]).digest()
            if offset in spans_at:
                parent = sha3_256(parent + spans_at[offset]).digest()
            yield parent

    def _root_hash(self) -> bytes:
        # The salt has another hash function than the blocks, or it could be chosen to stand for some prefix.
        return sha3_256(self.salt).digest() if self.salt else bytes(HASH_BYTES)
