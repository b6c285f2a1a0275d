"""Block hashes. Each covers its block and all before it, so equal hashes mean equal prefixes."""

from array import array
from collections.abc import Iterator, Sequence
from hashlib import sha3_256, sha256

HASH_BYTES = 32
_ROOT = bytes(HASH_BYTES)


def hash_tokens(tokens: Sequence[int]) -> bytes:
    return sha256(array("I", tokens)).digest()


def short_salt(cache_salt: str) -> bytes:
    """The form that placement and nodes get, whatever the length of a client's. Empty for none."""
    return sha256(cache_salt.encode(errors="surrogatepass")).digest() if cache_salt else b""


def chain_hashes(tokens: Sequence[int], block_size: int, salt: bytes = b"") -> Iterator[bytes]:
    """Yields the hash of each full block."""
    # Another function than the blocks', or a salt could be chosen to stand for some prefix.
    return _chain(tokens, block_size, sha3_256(salt).digest() if salt else _ROOT)


def extend_hashes(hashes: list[bytes], tokens: Sequence[int], block_size: int, salt: bytes = b"") -> list[bytes]:
    """Appends the hashes of the full blocks of `tokens` that `hashes` does not cover yet, and returns it."""
    rest = tokens[len(hashes) * block_size :]
    hashes += _chain(rest, block_size, hashes[-1]) if hashes else chain_hashes(rest, block_size, salt)
    return hashes


def _chain(tokens: Sequence[int], block_size: int, parent: bytes) -> Iterator[bytes]:
    data = array("I", tokens).tobytes()
    size = 4 * block_size
    for start in range(0, len(data) - size + 1, size):
        parent = sha256(parent + data[start : start + size]).digest()
        yield parent


def short_hash(block_hash: bytes) -> int:
    """The form in cache events. A collision can only mislead placement, since nodes match whole hashes."""
    return int.from_bytes(block_hash[:8], "little")
