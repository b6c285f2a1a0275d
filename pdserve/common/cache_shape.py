"""How many blocks of a KV pool a sequence takes. Engines, routers and plans all count by this.

A *page* is the cache of one block's worth of tokens in all layers of one kind. A page of full attention is one block.
A page of windowed attention, and a recurrent state, may each be several.
"""

from typing import Annotated

import msgspec

from pdserve.common.arithmetic import ceil_div

# A later prompt often lacks the last few tokens of an earlier one, such as a stop string or the opening of a reply.
# What cannot be rewound is therefore kept from this many tokens earlier.
MARGIN_TOKENS = 16

_Size = Annotated[int, msgspec.Meta(ge=0, le=2**31)]


class CacheShape(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A model has windows or a state, but not both. The default describes one whose layers all have full attention."""

    has_full: bool = True  # Whether any layer has full attention.
    window: _Size = 0  # The tokens that a windowed layer attends to, the newest included.
    window_blocks: _Size = 0  # The blocks in each page of the windowed layers.
    state_blocks: _Size = 0  # The blocks in one state of the recurrent layers.

    @property
    def resumes_anywhere(self) -> bool:
        """Whether a cached sequence can go on from every block's edge, and not only from its resume points."""
        return not (self.window or self.state_blocks)

    @property
    def blocks_per_page(self) -> int:
        """The most blocks that a sequence takes at once as it grows."""
        return self.has_full + self.window_blocks

    def blocks_held(self, tokens: int, block_size: int) -> int:
        """Returns the blocks that a decoding sequence of this length holds."""
        window_pages = ceil_div(self.window + window_slack(MARGIN_TOKENS), block_size) + 1
        return self._count_blocks(tokens, block_size, max_window_pages=window_pages, num_states=1)

    def blocks_lent(self, tokens: int, block_size: int) -> int:
        """Returns the blocks that a loan of a whole prompt of this length carries."""
        window_pages = ceil_div(self.window, block_size) + 1
        return self._count_blocks(tokens, block_size, max_window_pages=window_pages, num_states=1)

    def max_blocks(self, tokens: int, block_size: int, margin: int = MARGIN_TOKENS) -> int:
        """Returns the size of the smallest pool in which any one sequence of this length can run."""
        cached_pages = ceil_div(self.window, block_size)
        window_pages = cached_pages + self.reserved_window_pages(block_size, margin)
        # A sequence may hold the cached state that it starts from, and two that its steps write in turn.
        return self._count_blocks(tokens, block_size, max_window_pages=window_pages, num_states=3)

    def reserved_window_pages(self, block_size: int, margin: int) -> int:
        """Returns the window pages that a long prompt is sure of. Beside the window, they hold one short chunk."""
        return ceil_div(self.window + 2 * window_slack(margin), block_size) + 2

    def _count_blocks(self, tokens: int, block_size: int, *, max_window_pages: int, num_states: int) -> int:
        num_pages = ceil_div(tokens, block_size)
        window_blocks = min(num_pages, max_window_pages) * self.window_blocks
        return self.has_full * num_pages + window_blocks + num_states * self.state_blocks


FULL_CACHE = CacheShape()


def window_slack(margin: int) -> int:
    """A sequence holds this many tokens behind its window, so that it can migrate from a slightly earlier position."""
    return 4 * margin


def resume_hash(short_hash: int) -> int:
    """Returns the hash by which cache events say that a sequence can go on from the end of this block.

    It is announced while the node has the state at that position, or the last page of the window there.
    """
    return short_hash ^ 1


def resume_key(block_key: bytes) -> bytes:
    """Returns what that state or page is cached under. Its short hash is the `resume_hash` of the block's."""
    return bytes([block_key[0] ^ 1]) + block_key[1:]
