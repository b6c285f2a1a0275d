"""Attention for chunks of windowed layers, straight from the pool. It reads no key that lies behind a window.

A chunk is cut into tiles of a few tokens. A program takes one tile, with all the query heads that share a KV head, so
that it loads each key once for all of them.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from pdserve.engine.backends.cuda.attention_layer import AttentionBuffers, AttentionLayer, ChunkRunner
from pdserve.engine.backends.cuda.gathering import load_rows
from pdserve.engine.backends.cuda.inputs import Batch
from pdserve.engine.backends.cuda.kernels import shared_memory_bytes
from pdserve.engine.backends.cuda.mixer_kernel import CudaKernelContext
from pdserve.engine.backends.cuda.overlap import await_inputs, overlaps
from pdserve.engine.backends.cuda.staging import Integers
from pdserve.engine.layers.grouped_attention import GroupedAttention
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.step import Step

# A tile is described by four 32-bit words: its first row among the step's tokens, that token's position, its number of
# tokens, and where its sequence's block table begins.
TILE_WORDS = 4
_LOG2_E = tl.constexpr(math.log2(math.e))


@dataclass(frozen=True, slots=True)
class Tiling:
    rows: int  # A row is one query head of one token.
    keys: int
    num_warps: int
    num_stages: int


# These are by the size of a head. The first were measured on an H100, and the others fit cards with less memory.
_LARGE_TILINGS = {64: Tiling(64, 32, 4, 3), 128: Tiling(128, 64, 8, 3), 256: Tiling(128, 64, 8, 2)}
_SMALL_TILINGS = {64: Tiling(64, 32, 4, 3), 128: Tiling(64, 64, 4, 2), 256: Tiling(64, 32, 4, 2)}
_LARGE_SHARED_BYTES = 200 << 10


class WindowedChunks:
    def __init__(self, mixer: GroupedAttention, context: CudaKernelContext, buffers: AttentionBuffers) -> None:
        assert mixer.window
        self._window = mixer.window
        self._softmax_scale = mixer.scale
        self._buffers = buffers
        group_size = mixer.num_heads(context.shard) // mixer.num_kv_heads(context.shard)
        self._tiling = choose_tiling(head_dim=mixer.head_dim, group_size=group_size, device=buffers.queries.device)
        self._tile_tokens = self._tiling.rows // group_size
        inputs = context.inputs
        # Each sequence may end with a partial tile.
        max_tiles = inputs.max_rows // self._tile_tokens + inputs.max_samples
        self._tiles = inputs.buffer.add(max_tiles * TILE_WORDS)

    def plan(self, batch: Batch) -> ChunkRunner:
        first = batch.first_chunk
        tiles = plan_tiles(
            batch.step[first:], batch.table_offsets[first:], first_row=first, tile_tokens=self._tile_tokens
        )
        self._tiles.put(tiles.ravel())

        def run(layer: AttentionLayer) -> None:
            attend(
                self._buffers.queries,
                keys=layer.keys,
                block_tables=layer.block_tables,
                tiles=self._tiles.device,
                num_tiles=len(tiles),
                tiling=self._tiling,
                window=self._window,
                softmax_scale=self._softmax_scale,
                out=self._buffers.outputs,
                scales=layer.scales,
                sinks=layer.sinks,
                gates=self._buffers.gates,
            )

        return run

    def warm_up(self, batch: Batch, layer: AttentionLayer) -> None:
        self.plan(batch)(layer)


def choose_tiling(*, head_dim: int, group_size: int, device: torch.device) -> Tiling:
    is_large = (shared_memory_bytes(device) or 0) >= _LARGE_SHARED_BYTES
    tiling = (_LARGE_TILINGS if is_large else _SMALL_TILINGS)[head_dim]
    return replace(tiling, rows=max(tiling.rows, triton.next_power_of_2(group_size)))


def plan_tiles(chunks: Step, table_offsets: Integers, *, first_row: int, tile_tokens: int) -> NDArray[np.int64]:
    """Returns [tile, word] for chunks whose tokens lie end to end, from the step's row `first_row` on."""
    starts = np.array([item.start for item in chunks])
    lengths = np.array([len(item.tokens) for item in chunks])
    first_rows = first_row + lengths.cumsum() - lengths
    tiles_per_chunk = (lengths + tile_tokens - 1) // tile_tokens

    # From here on, each array has an element for each tile.
    owners = np.repeat(np.arange(len(chunks)), tiles_per_chunk)
    first_tiles = (tiles_per_chunk.cumsum() - tiles_per_chunk)[owners]
    skipped = (np.arange(len(owners)) - first_tiles) * tile_tokens
    num_tokens = np.minimum(lengths[owners] - skipped, tile_tokens)
    words = [first_rows[owners] + skipped, starts[owners] + skipped, num_tokens, np.asarray(table_offsets)[owners]]
    # A prompt's first tiles have the fewest keys. They run last, where they fill the gaps that the others leave.
    return np.array(words).T[::-1]


def attend(
    queries: Tensor,
    *,
    keys: Tensor,
    block_tables: Tensor,
    tiles: Tensor,
    num_tiles: int,
    tiling: Tiling,
    window: int,
    softmax_scale: float,
    out: Tensor,
    scales: tuple[float, float] | None = None,
    sinks: Tensor | None = None,
    gates: Tensor | None = None,
) -> None:
    """The tensors are as in `decode_attention.attend`, with a row for each of the step's tokens."""
    _, num_kv_heads, block_size, head_dim = keys.shape
    key_scale, value_scale = scales or (None, None)
    _attend_chunks[(num_tiles * num_kv_heads,)](
        queries,
        keys,
        block_tables,
        tiles,
        out,
        key_scale,
        value_scale,
        sinks,
        gates,
        KV_HEADS=num_kv_heads,
        GROUP=queries.shape[1] // num_kv_heads,
        DIM=head_dim,
        SCALE=softmax_scale / math.log(2),
        WINDOW=window,
        BLOCK_SIZE=block_size,
        HEAD_STRIDE=keys.stride(1),
        ROWS=tiling.rows,
        KEYS=tiling.keys,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
        launch_pdl=overlaps(),
    )


@triton.jit
def _attend_chunks(
    queries: tl.tensor,
    keys: tl.tensor,
    block_tables: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    key_scale: tl.tensor | None,
    value_scale: tl.tensor | None,
    sinks: tl.tensor | None,
    gates: tl.tensor | None,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0) % KV_HEADS
    words = tiles + tl.program_id(0) // KV_HEADS * 4
    first_row = tl.load(words)
    first_position = tl.load(words + 1)
    num_tokens = tl.load(words + 2)
    table = block_tables + tl.load(words + 3)
    start = tl.maximum(first_position - WINDOW + 1, 0)
    end = first_position + num_tokens
    offsets = tl.arange(0, KEYS)
    # The blocks are read one iteration early, so that the loads of their keys need not wait for them.
    next_blocks = tl.load(table + (start + offsets) // BLOCK_SIZE, start + offsets < end, 0)

    tokens = tl.arange(0, ROWS) // GROUP
    heads = kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    is_row = (tokens < num_tokens)[:, None]
    query_rows = (first_row + tokens).to(tl.int64) * (KV_HEADS * GROUP) + heads
    query_offsets = query_rows[:, None] * DIM + tl.arange(0, DIM)[None, :]
    if sinks is not None:
        max_score = tl.load(sinks + heads).to(tl.float32) * _LOG2_E
        weight_sum = tl.full([ROWS], 1.0, tl.float32)
    else:
        # This is finite, because the window may hide all of the first keys from a tile's later tokens.
        max_score = tl.full([ROWS], -1e30, tl.float32)
        weight_sum = tl.zeros([ROWS], tl.float32)
    scale = SCALE
    if key_scale is not None:
        scale *= key_scale
    await_inputs()

    query = tl.load(queries + query_offsets, is_row, 0.0)
    total = tl.zeros([ROWS, DIM], tl.float32)
    for first_key in range(start, end, KEYS):
        positions = first_key + offsets
        is_key = (positions < end)[:, None]
        blocks = next_blocks.to(tl.int64)
        next_blocks = tl.load(table + (positions + KEYS) // BLOCK_SIZE, positions + KEYS < end, 0)
        key_rows = ((blocks * KV_HEADS + kv_head) * (HEAD_STRIDE // DIM) + positions % BLOCK_SIZE)[:, None]
        key = load_rows(keys, key_rows, is_key, DIM).to(query.dtype)
        value = load_rows(keys, key_rows + BLOCK_SIZE, is_key, DIM).to(query.dtype)
        dots = tl.dot(query, tl.trans(key))
        # Only the keys at either end of the window are hidden from some of the tile's tokens.
        if (first_key < end - WINDOW) | (first_key + KEYS - 1 > first_position):
            distances = (first_position - first_key + tokens)[:, None] - offsets[None, :]
            dots = tl.where((distances >= 0) & (distances < WINDOW), dots, float("-inf"))
        new_max = tl.maximum(max_score, tl.max(dots, 1) * scale)
        weights = tl.exp2(dots * scale - new_max[:, None])
        rescale = tl.exp2(max_score - new_max)
        weight_sum = weight_sum * rescale + tl.sum(weights, 1)
        total = tl.dot(weights.to(value.dtype), value, total * rescale[:, None])
        max_score = new_max

    factors = 1 / weight_sum
    if value_scale is not None:
        factors *= value_scale
    total *= factors[:, None]
    if gates is not None:
        total *= tl.sigmoid(tl.load(gates + query_offsets, is_row, 0.0).to(tl.float32))
    tl.store(out + query_offsets, total, is_row)
