"""The messages between the engine and its grammar process."""

import msgspec

from pdserve.common.hub.download import ModelFiles

# After this much CPU time on the masks that follow a sequence's drafts, no further one is begun.
AHEAD_S = 0.001


class Setup(msgspec.Struct, array_like=True):
    """The first message. It carries the tokenizer that the node started with, whatever is on disk by now."""

    files: ModelFiles
    vocab_size: int


class Advance(msgspec.Struct, array_like=True):
    """Feeds tokens to a sequence's matcher, and asks for the mask of the next token."""

    sequence: int
    source: str  # The grammar. Only the first message for a sequence has it, and in later ones it is empty.
    tokens: list[int]  # The tokens since the previous message.
    drafts: list[int] = []  # Tokens that may follow those. They do not change the matcher.
    tenant: int = 0


class Batch(msgspec.Struct, array_like=True):
    """Each advance is answered by one `Match`. The process sends matches in lists, as they become ready."""

    advances: list[Advance]
    ended: list[int]  # The sequences whose matchers can be dropped.


class Match(msgspec.Struct, array_like=True):
    sequence: int
    allowed: bytes = b""  # A bit for each token that can come next, in whole 32-bit words.
    may_end: bool = False
    error: str = ""
    # The match after each draft, for as long as the drafts fit the grammar and there was time.
    ahead: list["Match"] = []
