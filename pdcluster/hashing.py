"""Block hashes. Each covers its block and all before it, so equal hashes mean equal prefixes."""

from array import array
from collections.abc import Iterator, Sequence
from hashlib import sha256

_ROOT = bytes(32)


def hash_tokens(tokens: Sequence[int]) -> bytes:
    return sha256(array("I", tokens)).digest()


def chain_hashes(tokens: Sequence[int], block_size: int, parent: bytes = _ROOT) -> Iterator[bytes]:
    """Yields the hash of each full block."""
    data, size = array("I", tokens).tobytes(), 4 * block_size
    for start in range(0, len(data) - size + 1, size):
        parent = sha256(parent + data[start : start + size]).digest()
        yield parent


def extend_hashes(hashes: list[bytes], tokens: Sequence[int], block_size: int) -> list[bytes]:
    """Appends the hashes of the full blocks of `tokens` that `hashes` does not cover yet, and returns it."""
    hashes += chain_hashes(tokens[len(hashes) * block_size :], block_size, hashes[-1] if hashes else _ROOT)
    return hashes


def short_hash(block_hash: bytes) -> int:
    """The form in cache events. A collision can only mislead placement, since nodes match whole hashes."""
    return int.from_bytes(block_hash[:8], "little")
