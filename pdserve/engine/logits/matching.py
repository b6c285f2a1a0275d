"""What the engine and its grammar process say to each other."""

import msgspec

from pdserve.common.hub.download import ModelFiles

AHEAD_S = 0.001  # of processor time, after which no further mask is begun for a sequence's drafts


class Opening(msgspec.Struct, array_like=True):
    """The first message. It carries the tokenizer that the node started with, whatever is on disk by now."""

    files: ModelFiles
    vocab_size: int


class Advance(msgspec.Struct, array_like=True):
    sequence: int
    source: str  # empty after the first time
    tokens: list[int]  # since the last time
    drafts: list[int] = []  # what may follow them
    tenant: int = 0


class Orders(msgspec.Struct, array_like=True):
    advances: list[Advance]  # Each is answered by a `Match` in some list of them.
    ended: list[int]


class Match(msgspec.Struct, array_like=True):
    sequence: int
    allowed: bytes = b""  # a bit for each token that can come next, in whole 32-bit words
    may_end: bool = False
    error: str = ""
    ahead: list["Match"] = []  # after each draft, for as long as they fit the grammar and there was time
