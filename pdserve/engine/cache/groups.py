"""Cache groups, and how their layers lie in the pool's blocks. All groups draw on one pool of equal blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from pdserve.common.arithmetic import ceil_div, round_down
from pdserve.common.cache_shape import CacheShape
from pdserve.common.errors import UserError

STATE_VALUE_BYTES = 4  # A state is FP32 whatever the KV's type, since its rounding errors add up over the tokens.


class Retention(Protocol):
    """Says which pages of its past a sequence must keep. That decides its hits, what it frees and what it lends."""

    def needed(self, position: int, block_size: int) -> range:
        """Returns the indices of the pages that a sequence needs in order to go on from `position`."""


@dataclass(frozen=True)
class Full:
    """Full attention reads every earlier token, so a sequence keeps all of its pages."""

    def needed(self, position: int, block_size: int) -> range:
        return range(ceil_div(position, block_size))


@dataclass(frozen=True)
class Window:
    """A token attends to itself and to the `size` - 1 tokens before it."""

    size: int

    def needed(self, position: int, block_size: int) -> range:
        # The window is counted from the last block's edge, so that whoever has these pages can lend from there too.
        first_token = max(0, round_down(position, block_size) - self.size + 1)
        return range(first_token // block_size, ceil_div(position, block_size))


@dataclass(frozen=True)
class State:
    """A recurrent layer sums all earlier tokens up in one state, which counts as the page of the newest token."""

    row_values: int  # No run of this many values is split between two blocks.

    def needed(self, position: int, block_size: int) -> range:
        num_pages = ceil_div(position, block_size)
        return range(max(0, num_pages - 1), num_pages)


@dataclass(frozen=True)
class LayerCache:
    """What one layer stores on one rank: for each token or, if it has a state, for each sequence."""

    shards: range  # The model's KV heads that this rank holds. A loan between unequal ranks is split by them.
    values_per_shard: int  # For attention, this is a key and a value.
    retention: Retention


@dataclass(frozen=True)
class CacheGroup:
    """Layers whose caches are alike. They share one block table."""

    layers: tuple[int, ...]
    cache: LayerCache


class PagePlace(NamedTuple):
    """Where one attention layer's tokens lie in a page of its group."""

    block: int  # Among the page's blocks. It is 0 for full attention.
    slot: int  # Along that block's layer axis.


class BlockLayout:
    """A block is [shard, layer, byte], with room for `block_size` tokens of each full-attention layer.

    Windowed layers fill the same slots, in as many blocks as they need. A state is a run of FP32 values for each
    shard, layer after layer, of which each of its blocks takes `state_values_per_block`.
    """

    def __init__(self, groups: Sequence[CacheGroup], *, block_size: int, value_bytes: int) -> None:
        check_groups(groups)
        self.block_size = block_size
        self.full = _find_group(groups, Full)
        self.window = _find_group(groups, Window)
        self.state = _find_group(groups, State)
        paged = self.full or self.window
        assert paged
        self.shards = paged.cache.shards
        self.layers_per_block = len(paged.layers)
        self.shard_bytes = self.layers_per_block * block_size * paged.cache.values_per_shard * value_bytes
        self.block_bytes = len(self.shards) * self.shard_bytes

        window = 0
        window_blocks = 0
        if self.window and isinstance(self.window.cache.retention, Window):
            window = self.window.cache.retention.size
            window_blocks = ceil_div(len(self.window.layers), self.layers_per_block)
        state_blocks = 0
        self.state_values_per_block = 0
        if self.state and isinstance(self.state.cache.retention, State):
            row_values = self.state.cache.retention.row_values
            if self.shard_bytes % (row_values * STATE_VALUE_BYTES):
                raise UserError(f"--block-size {block_size} gives blocks that do not hold whole rows of the state")
            self.state_values_per_block = self.shard_bytes // STATE_VALUE_BYTES
            state_values = len(self.state.layers) * self.state.cache.values_per_shard
            state_blocks = ceil_div(state_values, self.state_values_per_block)
        self.shape = CacheShape(
            has_full=self.full is not None, window=window, window_blocks=window_blocks, state_blocks=state_blocks
        )

    def place(self, layer: int) -> PagePlace:
        (group,) = (group for group in (self.full, self.window) if group and layer in group.layers)
        return PagePlace(*divmod(group.layers.index(layer), self.layers_per_block))

    def state_offset(self, layer: int) -> int:
        """Returns where a recurrent layer's values begin in each shard's run."""
        assert self.state
        return self.state.layers.index(layer) * self.state.cache.values_per_shard


def check_groups(groups: Sequence[CacheGroup]) -> None:
    """Refuses a model whose caches cannot share one pool of equal blocks."""
    kinds = [type(group.cache.retention) for group in groups]
    paged = [group.cache for group in groups if not isinstance(group.cache.retention, State)]
    if not paged:
        raise UserError("this model has no attention layer, which is not supported")
    if len(set(kinds)) < len(kinds) or len({cache.values_per_shard for cache in paged}) > 1:
        raise UserError("this model's layers have windows or caches of different sizes, which is not supported")
    if Window in kinds and State in kinds:
        raise UserError("this model has both windowed and recurrent layers, which is not supported")
    if len({group.cache.shards for group in groups}) > 1:
        raise UserError("this model's layers have different numbers of KV heads, which is not supported")


def _find_group(groups: Sequence[CacheGroup], kind: type) -> CacheGroup | None:
    return next((group for group in groups if isinstance(group.cache.retention, kind)), None)
