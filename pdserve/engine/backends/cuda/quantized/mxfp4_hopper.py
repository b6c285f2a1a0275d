"""The grouped GEMM of MXFP4 experts for many tokens on Hopper: persistent, warp-specialized, and written in Gluon.

With tiles of 128 rows, the GEMM is limited by reading its inputs from the L2 cache. With 256 rows, Triton's warps all
decode at the same time, and the tensor cores stand idle meanwhile. So here one warpgroup copies tiles into a ring of
buffers, and two others take 128 rows each at their own pace: one decodes while the other multiplies.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda.kernels import num_sms
from pdserve.engine.backends.cuda.quantized.mxfp4_layout import (
    StackedMxfp4,
    activate_bands,
    decode_words,
    in_matrix_order,
    multiply_bf16,
)
from pdserve.engine.backends.cuda.routing import Routes
from pdserve.engine.layers.activation import Activation
from pdserve.engine.layers.ops import Tensor

_STAGES = 6
_BLOCK_M = gl.constexpr(128)
_BLOCK_K = gl.constexpr(64)
# A program's bands of 16 rows, and those of each of its two multiplying warpgroups.
_BANDS = gl.constexpr(16)
_OWN_BANDS = gl.constexpr(8)

_MMA = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 128, 16]))
# [pair, column], with 16 bytes for each thread.
_ACTIVATIONS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
# [band, word], with a band for each warp.
_WORDS = gl.constexpr(gl.BlockedLayout([1, 4], [1, 32], [4, 1], [1, 0]))


@dataclass(frozen=True, slots=True)
class _Shape:
    """What the kernel knows at compile time."""

    experts: int
    block_experts: int
    rows: int
    columns: int
    tiles_n: int
    has_bias: bool
    activation: Activation | None


def grouped_gemm(x: Tensor, matrices: StackedMxfp4, routes: Routes) -> Tensor:
    """Returns [pair, out], in BF16. The row of a pair that has no expert is not written."""
    num_tokens, top_k = routes.experts.shape
    num_experts, weight_rows = matrices.factors.shape
    shape = _Shape(
        experts=num_experts,
        block_experts=triton.next_power_of_2(num_experts),
        rows=weight_rows,
        columns=x.shape[1],
        tiles_n=ceil_div(weight_rows, 16 * _BANDS.value),
        has_bias=matrices.bias is not None,
        activation=matrices.activation,
    )
    out = x.new_empty(num_tokens * top_k, matrices.num_outputs)
    _specialized_experts[(num_sms(x.device),)](
        words=matrices.words,
        exponents=matrices.exponents,
        factors=matrices.factors,
        bias=matrices.bias,
        x=x,
        out=out,
        counts=routes.counts,
        pairs=routes.pairs,
        routing_weights=routes.weights,
        num_tokens=num_tokens,
        pairs_per_x_row=top_k if matrices.activation else 1,
        SHAPE=shape,
        STAGES=_STAGES,
        num_warps=4,
        maxnreg=168,  # This is the mean of the three warpgroups' registers.
    )
    return out


@gluon.jit
def _read_counts(
    counts: gl.tensor, EXPERTS: gl.constexpr, BLOCK_EXPERTS: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Returns each expert's number of pairs, its number of tiles, and where its tiles end. Every warp has them all."""
    expert_ids = gl.arange(0, BLOCK_EXPERTS, gl.BlockedLayout([1], [32], [4], [0]))
    num_pairs = gl.load(counts + expert_ids, expert_ids < EXPERTS, other=0)
    ends = tl.cumsum(gl.cdiv(num_pairs, _BLOCK_M), 0)
    IN_EACH_WARP: gl.constexpr = gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0]))
    num_pairs = gl.convert_layout(num_pairs, IN_EACH_WARP)
    return num_pairs, gl.cdiv(num_pairs, _BLOCK_M), gl.convert_layout(ends, IN_EACH_WARP)


@gluon.jit
def _locate_tile(
    tile: int, schedule: gl.tuple, pairs: gl.tensor, num_tokens: int, TILES_N: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """Returns a tile's expert, its first band, its pairs, and which of those exist."""
    num_pairs, num_tiles, ends = schedule
    tile_m = tile // TILES_N
    # The last tile of rows may be short. The rotation keeps it from falling to the same programs in every round.
    tile_n = (tile + tile_m) % TILES_N
    is_earlier = ends <= tile_m
    expert = gl.sum(is_earlier.to(gl.int32), 0)
    count = gl.sum(gl.where(~is_earlier & (ends - num_tiles <= tile_m), num_pairs, 0), 0)
    tile_in_expert = tile_m - gl.sum(gl.where(is_earlier, num_tiles, 0), 0)
    list_indices = tile_in_expert * _BLOCK_M + gl.arange(0, _BLOCK_M, gl.SliceLayout(1, _ACTIVATIONS))
    pair_mask = list_indices < count
    pair_ids = gl.load(pairs + expert * num_tokens + list_indices, pair_mask, other=0)
    return expert, tile_n * _BANDS, pair_ids, pair_mask


@gluon.jit
def _band_pointers(
    stored: gl.tensor,
    expert: gl.tensor,
    first_band: gl.tensor,
    SIZE: gl.constexpr,
    ROWS: gl.constexpr,
    K: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> gl.tensor:
    """Points to the SIZE words of the first fragment of a tile's bands. Bands past the end wrap around."""
    bands = (first_band + gl.arange(0, _BANDS, gl.SliceLayout(1, LAYOUT))) % (ROWS // 16)
    bands = (expert * (ROWS // 16) + bands).to(gl.int64)
    offsets = gl.arange(0, SIZE, gl.SliceLayout(0, LAYOUT))
    return stored + bands[:, None] * (gl.cdiv(K, _BLOCK_K) * SIZE) + offsets[None, :]


@gluon.jit
def _copy_tiles(
    ring: gl.tuple,
    lists: gl.tuple,
    words: gl.tensor,
    exponents: gl.tensor,
    x: gl.tensor,
    pairs_per_x_row: int,
    SHAPE: gl.constexpr,
) -> None:
    x_buffers, word_buffers, exponent_buffers, filled, emptied = ring
    counts, pairs, num_tokens = lists
    STAGES: gl.constexpr = x_buffers.shape[0]
    EXPONENTS: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])
    schedule = _read_counts(counts, SHAPE.experts, SHAPE.block_experts)
    columns = gl.arange(0, _BLOCK_K, gl.SliceLayout(0, _ACTIVATIONS))[None, :]
    step = 0
    for tile in range(gl.program_id(0), gl.max(schedule[2], 0) * SHAPE.tiles_n, gl.num_programs(0)):
        expert, first_band, pair_ids, pair_mask = _locate_tile(tile, schedule, pairs, num_tokens, SHAPE.tiles_n)
        x_ptrs = x + (pair_ids // pairs_per_x_row).to(gl.int64)[:, None] * SHAPE.columns + columns
        word_ptrs = _band_pointers(words, expert, first_band, 128, SHAPE.rows, SHAPE.columns, _WORDS)
        exponent_ptrs = _band_pointers(exponents, expert, first_band, 8, SHAPE.rows, SHAPE.columns, EXPONENTS)
        for fragment in range(gl.cdiv(SHAPE.columns, _BLOCK_K)):
            stage = step % STAGES
            # A new barrier counts as having just finished phase 1, so the first round does not wait.
            mbarrier.wait(emptied.index(stage), (step // STAGES + 1) & 1)
            start = fragment * _BLOCK_K
            mask = pair_mask[:, None] & (columns < (SHAPE.columns - start if SHAPE.columns % _BLOCK_K else _BLOCK_K))
            async_copy.async_copy_global_to_shared(x_buffers.index(stage), x_ptrs + start, mask)
            async_copy.async_copy_global_to_shared(word_buffers.index(stage), word_ptrs + fragment * 128)
            async_copy.async_copy_global_to_shared(exponent_buffers.index(stage), exponent_ptrs + fragment * 8)
            async_copy.mbarrier_arrive(filled.index(stage), increment_count=False)
            step += 1
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _load_weights(word_buffer: gl.shared_memory_descriptor, exponent_buffer: gl.shared_memory_descriptor) -> gl.tensor:
    """Returns BF16 [row, column] as the tensor cores take it. No value moves between threads."""
    BY_THREAD: gl.constexpr = gl.BlockedLayout([1, 1, 1, 4], [1, 8, 4, 1], [4, 1, 1, 1], [3, 2, 1, 0])
    BY_ROW: gl.constexpr = gl.SliceLayout(2, gl.SliceLayout(3, BY_THREAD))
    BY_WORD: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(1, gl.SliceLayout(2, BY_THREAD)))
    exponents = exponent_buffer.load(BY_ROW)[:, :, None][:, :, :, None]
    shifts = (8 * gl.arange(0, 4, BY_WORD)).to(gl.uint32)[None, :][:, None, :][:, :, None, :]
    scales = (((exponents >> shifts) & 255) << 7).to(gl.uint16)
    scales, _ = gl.broadcast(scales, gl.zeros([_OWN_BANDS, 8, 4, 4], gl.uint16, BY_THREAD))
    # A word's eight codes all have its scale.
    for _ in gl.static_range(3):
        scales = gl.join(scales, scales)
    OPERAND: gl.constexpr = gl.DotOperandLayout(operand_index=0, parent=_MMA, k_width=2)
    scales = gl.convert_layout(in_matrix_order(scales, _OWN_BANDS, 1), OPERAND, assert_trivial=True)
    codes = gl.convert_layout(decode_words(word_buffer.load(_WORDS)), OPERAND, assert_trivial=True)
    return multiply_bf16(codes, scales)


@gluon.jit
def _multiply_tiles(
    ring: gl.tuple,
    lists: gl.tuple,
    factors: gl.tensor,
    bias: gl.tensor,
    routing_weights: gl.tensor,
    out: gl.tensor,
    SHAPE: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    """Computes the first or the second HALF of each tile's rows."""
    x_buffers, word_buffers, exponent_buffers, filled, emptied = ring
    counts, pairs, num_tokens = lists
    STAGES: gl.constexpr = x_buffers.shape[0]
    OWN_ROWS: gl.constexpr = 16 * _OWN_BANDS
    schedule = _read_counts(counts, SHAPE.experts, SHAPE.block_experts)
    step = 0
    for tile in range(gl.program_id(0), gl.max(schedule[2], 0) * SHAPE.tiles_n, gl.num_programs(0)):
        expert, first_band, pair_ids, pair_mask = _locate_tile(tile, schedule, pairs, num_tokens, SHAPE.tiles_n)
        first_row = 16 * first_band + HALF * OWN_ROWS
        rows = expert * SHAPE.rows + (first_row + gl.arange(0, OWN_ROWS, gl.SliceLayout(1, _MMA))) % SHAPE.rows
        row_factors = gl.load(factors + rows)
        if SHAPE.has_bias:
            row_biases = gl.load(bias + rows)

        accumulator = gl.zeros([OWN_ROWS, _BLOCK_M], gl.float32, _MMA)
        for _ in range(gl.cdiv(SHAPE.columns, _BLOCK_K)):
            stage = step % STAGES
            mbarrier.wait(filled.index(stage), (step // STAGES) & 1)
            if first_row < SHAPE.rows:
                weights = _load_weights(
                    word_buffers.index(stage).slice(HALF * _OWN_BANDS, _OWN_BANDS),
                    exponent_buffers.index(stage).slice(HALF * _OWN_BANDS, _OWN_BANDS),
                )
                hopper.fence_async_shared()
                running = hopper.warpgroup_mma(
                    weights, x_buffers.index(stage).permute((1, 0)), accumulator, is_async=True
                )
                accumulator, weights = hopper.warpgroup_mma_wait(0, deps=[running, weights])
            gl.thread_barrier()
            mbarrier.arrive(emptied.index(stage))
            step += 1

        results = accumulator * row_factors[:, None]
        if SHAPE.has_bias:
            results += row_biases[:, None].to(gl.float32)
        _store_tile(results, first_row, pair_ids, pair_mask, routing_weights, out, SHAPE)


@gluon.jit
def _store_tile(
    results: gl.tensor,
    first_row: gl.tensor,
    pair_ids: gl.tensor,
    pair_mask: gl.tensor,
    routing_weights: gl.tensor,
    out: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:
    """Stores `results`, [row, pair], after the activation, or else multiplied by the pairs' routing weights."""
    ACTIVATION: gl.constexpr = SHAPE.activation
    GATED: gl.constexpr = ACTIVATION is not None
    if GATED:
        results = activate_bands(results, ACTIVATION)
    else:
        pair_weights = gl.load(routing_weights + pair_ids)
    values = gl.convert_layout(gl.permute(results.to(gl.bfloat16), (1, 0)), _ACTIVATIONS)
    if not GATED:
        values = (values.to(gl.float32) * pair_weights[:, None]).to(gl.bfloat16)
    N: gl.constexpr = SHAPE.rows // (1 + GATED)
    outputs = first_row // (1 + GATED) + gl.arange(0, values.shape[1], gl.SliceLayout(0, _ACTIVATIONS))[None, :]
    gl.store(out + pair_ids.to(gl.int64)[:, None] * N + outputs, values, pair_mask[:, None] & (outputs < N))


@gluon.jit(do_not_specialize=["num_tokens", "pairs_per_x_row"])
def _specialized_experts(
    words: gl.tensor,
    exponents: gl.tensor,
    factors: gl.tensor,
    bias: gl.tensor | None,
    x: gl.tensor,
    out: gl.tensor,
    counts: gl.tensor,
    pairs: gl.tensor,
    routing_weights: gl.tensor,
    num_tokens: int,
    pairs_per_x_row: int,
    SHAPE: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """All three warpgroups walk through the same tiles. A stage of the ring has one fragment of each band."""
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(vec=1, per_phase=1, max_phase=1, order=[1, 0])
    FOR_MMA: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)
    x_buffers = gl.allocate_shared_memory(gl.bfloat16, [STAGES, _BLOCK_M, _BLOCK_K], FOR_MMA)
    word_buffers = gl.allocate_shared_memory(gl.uint32, [STAGES, _BANDS, 128], PLAIN)
    exponent_buffers = gl.allocate_shared_memory(gl.uint32, [STAGES, _BANDS, 8], PLAIN)
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=128)  # Each copying thread arrives.
        mbarrier.init(emptied.index(stage), count=2)  # Each multiplying warpgroup arrives.

    ring = (x_buffers, word_buffers, exponent_buffers, filled, emptied)
    lists = (counts, pairs, num_tokens)
    gl.warp_specialize(
        [
            (_multiply_tiles, (ring, lists, factors, bias, routing_weights, out, SHAPE, 0)),
            (_multiply_tiles, (ring, lists, factors, bias, routing_weights, out, SHAPE, 1)),
            (_copy_tiles, (ring, lists, words, exponents, x, pairs_per_x_row, SHAPE)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[216, 72],
    )
