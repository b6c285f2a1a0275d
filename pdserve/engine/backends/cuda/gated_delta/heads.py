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


@dataclass(frozen=True, slots=True)
class LayerTensors:
    pool: Tensor  # FP32 [block, shard, row, dim]
    first_state_row: int  # Where the layer's rows begin in each shard's part of a state.
    conv: Tensor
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
    shard_rows = first_state_row + head % heads_per_shard * SIZES.state_rows + rows
    block = tl.load(blocks + shard_rows // SIZES.rows_per_block).to(tl.int64)
    part = block * SIZES.num_shards + head // heads_per_shard
    return pool + (part * SIZES.rows_per_block + shard_rows % SIZES.rows_per_block) * SIZES.dim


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
