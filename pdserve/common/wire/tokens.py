"""A sequence's tokens as bytes. A repeated field would take the router 100 ms for a prompt of a million."""

from array import array
from collections.abc import Sequence

TOKEN_BYTES = 4


def pack_tokens(tokens: Sequence[int]) -> bytes:
    return array("I", tokens).tobytes()


def unpack_tokens(data: bytes) -> list[int]:
    """Bytes that are not whole tokens give none, and a node refuses a sequence with none."""
    return [] if len(data) % TOKEN_BYTES else array("I", data).tolist()
