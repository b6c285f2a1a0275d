"""Block hashes. Each covers its block and all before it, so equal hashes mean equal prefixes."""

from array import array
from collections.abc import Sequence
from hashlib import sha256


def hash_tokens(tokens: Sequence[int], parent: bytes = b"") -> bytes:
    return sha256(parent + array("I", tokens).tobytes()).digest()


def extend_hashes(hashes: list[bytes], tokens: Sequence[int], block_size: int) -> list[bytes]:
    """Appends the hashes of the full blocks of `tokens` that `hashes` does not cover yet, and returns it."""
    for start in range(len(hashes) * block_size, len(tokens) - block_size + 1, block_size):
        hashes.append(hash_tokens(tokens[start : start + block_size], hashes[-1] if hashes else bytes(32)))
    return hashes


def short_hash(block_hash: bytes) -> int:
    """The form in cache events. A collision can only mislead placement, since nodes match whole hashes."""
    return int.from_bytes(block_hash[:8], "little")
