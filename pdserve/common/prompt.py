"""The input of a sequence: everything that its KV depends on, apart from the model."""

from array import array
from collections.abc import Iterator, Sequence
from hashlib import sha3_256, sha256

import msgspec

HASH_BYTES = 32


def make_salt(cache_salt: str) -> bytes:
    """Turns a client's `cache_salt`, which may have any length, into a prompt's salt. No text gives no salt."""
    return sha256(cache_salt.encode(errors="surrogatepass")).digest() if cache_salt else b""


def short_hash(block_hash: bytes) -> int:
    """Returns the form in cache events. A collision can only mislead placement, since nodes match whole hashes."""
    return int.from_bytes(block_hash[:8], "little")


class Prompt(msgspec.Struct, array_like=True, gc=False):
    """Token ids and a cache salt. It is always passed on whole, and every hash of KV is computed from it.

    A resumed sequence's prompt includes the tokens that it had generated.
    """

    tokens: Sequence[int]
    salt: bytes = b""  # Prompts with different salts share no cached blocks.

    def with_tokens(self, tokens: Sequence[int]) -> "Prompt":
        return msgspec.structs.replace(self, tokens=tokens)

    def prefix(self, length: int) -> "Prompt":
        return self.with_tokens(self.tokens[:length])

    def digest(self) -> bytes:
        """A hash of the whole prompt, by which a lender confirms what it has lent."""
        return sha256(self._root_hash() + array("I", self.tokens).tobytes()).digest()

    def block_hashes(self, block_size: int, known: list[bytes] | None = None) -> Iterator[bytes]:
        """Yields the hash of each full block after those whose hashes are `known`.

        Each hash covers its block and all blocks before it, so equal hashes mean equal prefixes.
        """
        start = len(known) * block_size if known else 0
        parent = known[-1] if known else self._root_hash()
        data = array("I", self.tokens[start:]).tobytes()
        block_bytes = 4 * block_size
        for offset in range(0, len(data) - block_bytes + 1, block_bytes):
            parent = sha256(parent + data[offset : offset + block_bytes]).digest()
            yield parent

    def _root_hash(self) -> bytes:
        # The salt has another hash function than the blocks, or it could be chosen to stand for some prefix.
        return sha3_256(self.salt).digest() if self.salt else bytes(HASH_BYTES)
