"""What the kernels for decodes and for chunks share: their arguments, and where each head's data is."""

from dataclasses import dataclass

import triton
import triton.language as tl

from pdserve.engine.layers import gated_delta
from pdserve.engine.layers.ops import Tensor

L2_NORM_EPS = tl.constexpr(gated_delta.L2_NORM_EPS)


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


@dataclass(frozen=True, slots=True)
class LayerTensors:
    pool: Tensor  # FP32 [block, shard, row, dim]
    first_state_row: int  # Where the layer's rows begin in each shard's part of a state.
    conv: Tensor  # [tap, channel]
    a_log: Tensor
    dt_bias: Tensor
    output_norm: Tensor


@triton.jit
def state_pointers(
    pool: tl.tensor,
    blocks: tl.tensor,
    first_state_row: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    SIZES: tl.constexpr,
) -> tl.tensor:
    """Returns where these rows of a value head's state begin. `blocks` points to the list of the state's blocks."""
    heads_per_shard: tl.constexpr = SIZES.value_heads // SIZES.num_shards
    head_start = first_state_row + head % heads_per_shard * SIZES.state_rows
    # A head spans only a few blocks. Choosing among those takes far fewer registers than a lookup for each row.
    MAX_BLOCKS: tl.constexpr = (SIZES.state_rows - 2) // SIZES.rows_per_block + 2
    shifts = tl.zeros_like(rows)
    for step in tl.static_range(MAX_BLOCKS):
        index = tl.minimum(head_start // SIZES.rows_per_block + step, SIZES.state_blocks - 1)
        first_row = index * SIZES.rows_per_block - head_start
        first_pool_row = (tl.load(blocks + index) * SIZES.num_shards + head // heads_per_shard) * SIZES.rows_per_block
        shifts = tl.where((rows >= first_row) | (step == 0), first_pool_row - first_row, shifts)
    return pool + (rows + shifts).to(tl.uint32).to(tl.int64) * SIZES.dim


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
    return x * tl.sigmoid(x)
