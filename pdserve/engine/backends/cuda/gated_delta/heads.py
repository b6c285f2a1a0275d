"""What the kernels for decodes and for chunks share: their arguments, and where each head's data is."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from pdserve.engine.layers import gated_delta
from pdserve.engine.layers.ops import Tensor

L2_NORM_EPS = tl.constexpr(gated_delta.L2_NORM_EPS)
MAX_PENDING = tl.constexpr(gated_delta.MAX_PENDING)
LOG2_E = tl.constexpr(math.log2(math.e))


@dataclass(frozen=True)
class Sizes:
    """One rank's sizes, for which the kernels are compiled."""

    key_heads: int
    value_heads: int
    dim: int
    conv_width: int
    state_rows: int  # Of one value head.
    num_shards: int
    rows_per_block: int
    state_blocks: int
    norm_eps: float

    @property
    def channels(self) -> int:
        """The width of q, k and v together."""
        return (2 * self.key_heads + self.value_heads) * self.dim

    @property
    def segment_rows(self) -> int:
        """No aligned run of so many rows of a head is split between two blocks."""
        return math.gcd(self.dim, self.state_rows, self.rows_per_block)

    @property
    def pending_keys_row(self) -> int:
        return self.pending_updates_row - gated_delta.MAX_PENDING

    @property
    def pending_updates_row(self) -> int:
        return self.scalars_row - gated_delta.MAX_PENDING

    @property
    def scalars_row(self) -> int:
        return self.state_rows - 1


@dataclass(frozen=True, slots=True)
class LayerTensors:
    pool: Tensor  # FP32 [block, shard, row, dim]
    first_state_row: int  # Where the layer's rows begin in each shard's part of a state.
    conv: Tensor  # [tap, channel]
    a_log: Tensor
    dt_bias: Tensor
    output_norm: Tensor


class Place(NamedTuple):
    """Where one value head's state is."""

    pool: tl.tensor
    blocks: tl.tensor  # Points to the list of the state's blocks.
    head_start: tl.tensor  # The head's first row in its shard's part of the state.
    shard: tl.tensor


@triton.jit
def locate_state(
    pool: tl.tensor, blocks: tl.tensor, first_state_row: tl.tensor, head: tl.tensor, SIZES: tl.constexpr
) -> Place:
    heads_per_shard: tl.constexpr = SIZES.value_heads // SIZES.num_shards
    head_start = first_state_row + head % heads_per_shard * SIZES.state_rows
    return Place(pool, blocks, head_start, head // heads_per_shard)


@triton.jit
def row_pointers(place: Place, rows: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Returns where these rows of a value head's state begin."""
    pool, blocks, head_start, shard = place
    # A head spans only a few blocks. Choosing among those takes far fewer registers than a lookup for each row.
    MAX_BLOCKS: tl.constexpr = (SIZES.state_rows - SIZES.segment_rows - 1) // SIZES.rows_per_block + 2
    rows_in_segment = rows & (SIZES.segment_rows - 1)
    segments = rows & -SIZES.segment_rows
    shifts = 0
    for step in tl.static_range(MAX_BLOCKS):
        index = tl.minimum(head_start // SIZES.rows_per_block + step, SIZES.state_blocks - 1)
        first_row = index * SIZES.rows_per_block - head_start
        first_pool_row = (tl.load(blocks + index) * SIZES.num_shards + shard) * SIZES.rows_per_block
        shifts = tl.where((segments >= first_row) | (step == 0), first_pool_row - first_row, shifts)
    return pool + (segments + shifts).to(tl.uint32).to(tl.int64) * SIZES.dim + rows_in_segment * SIZES.dim


@triton.jit
def history_row(slot: tl.tensor, part: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Returns the row of a state that has an earlier input of the convolution. Slot 0 is the oldest token's."""
    return SIZES.dim + 3 * slot + part


@triton.jit
def first_column(head: tl.tensor, part: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Returns where a value head's q, k, v or z, which are the parts 0 to 3, begins in a row of the projections."""
    key_head = head // (SIZES.value_heads // SIZES.key_heads)
    among_keys = part * SIZES.key_heads + key_head
    among_values = 2 * SIZES.key_heads + (part - 2) * SIZES.value_heads + head
    return tl.where(part < 2, among_keys, among_values) * SIZES.dim


@triton.jit
def log_decay(a: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor) -> tl.tensor:
    x = a.to(tl.float32) + dt_bias
    softplus = tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))
    return -tl.exp(a_log) * softplus


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    """This takes fewer instructions than x * sigmoid(x), and their number limits the convolution's speed."""
    return tl.fdiv(x, 1 + tl.exp2(x * -LOG2_E))
