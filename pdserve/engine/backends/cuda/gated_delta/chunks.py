"""The chunked form of the gated delta rule, which takes long sequences through the tensor cores a tile at a time.

Each token adds outer(key, update) to the state. With S as the state before a tile, and `kept` as how much of it is left
at each token, the tile's tokens do this at once:

    updates = solver @ (values - kept * (keys @ S))
    outputs = kept * (queries @ S) + scores @ updates
    S = kept[-1] * S + keys.T @ (remaining * updates)

`solver` and `scores` are lower triangular, and `remaining` is how much of each update is left after the tile. None of
them depends on S, so they are made for all tiles in parallel, and only the three lines above run in order.
"""

import torch
import triton
import triton.language as tl

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda.gated_delta.heads import (
    L2_NORM_EPS,
    MAX_PENDING,
    LayerTensors,
    Place,
    Sizes,
    first_column,
    history_row,
    locate_state,
    log_decay,
    row_pointers,
    silu,
)
from pdserve.engine.backends.cuda.gated_delta.table import (
    MAX_SHORT_TOKENS,
    TILE_TOKENS,
    load_counts,
    load_record,
    load_tile,
)
from pdserve.engine.backends.cuda.kernels import shared_memory_bytes
from pdserve.engine.backends.cuda.overlap import await_inputs, overlaps
from pdserve.engine.backends.cuda.pipelining import launch_pipelined
from pdserve.engine.layers.gated_delta import Projections
from pdserve.engine.layers.ops import Tensor

# These were measured on an H100, with the sizes of Qwen3.5-9B.
_CONVOLVE_WARPS = 8
_SOLVE_WARPS = 4
_SOLVE_REGISTERS = 168
_NORM_WARPS = 8
_SCAN_COLUMNS = 64
_SCAN_WARPS = 4
_SCAN_STAGES = 3
# Programs are launched for this many sequences, and for this many partial tiles. Further ones are taken in turn.
_SEQUENCES_AT_ONCE = 8
_LOG2_TILE_TOKENS = tl.constexpr(TILE_TOKENS.value.bit_length() - 1)


def run_long_sequences(
    projected: Projections, layer: LayerTensors, sizes: Sizes, *, table: Tensor, out: Tensor
) -> None:
    qkvz, gates = projected
    num_rows = len(qkvz)
    sequences_at_once = min(_SEQUENCES_AT_ONCE, ceil_div(num_rows, MAX_SHORT_TOKENS))
    tiles_at_once = num_rows // TILE_TOKENS.value + sequences_at_once
    qkv = qkvz.new_empty(num_rows, sizes.channels)
    triangles = qkvz.new_empty(num_rows, sizes.value_heads, 2, TILE_TOKENS.value)  # The solver, and the scores.
    decays = qkvz.new_empty(sizes.value_heads, 2, num_rows, dtype=torch.float32)  # `kept`, and `remaining`.

    _convolve[(sizes.channels // sizes.dim, tiles_at_once)](
        qkvz,
        table,
        layer.pool,
        layer.first_state_row,
        layer.conv,
        qkv,
        QKVZ_STRIDE=qkvz.stride(0),
        SIZES=sizes,
        num_warps=_CONVOLVE_WARPS,
        launch_pdl=overlaps(),
    )
    _solve[(sizes.value_heads, tiles_at_once)](
        qkv,
        gates,
        table,
        layer.a_log,
        layer.dt_bias,
        triangles,
        decays,
        num_rows,
        GATES_STRIDE=gates.stride(0),
        SIZES=sizes,
        num_warps=_SOLVE_WARPS,
        maxnreg=_SOLVE_REGISTERS,
        num_stages=1,
        launch_pdl=overlaps(),
    )
    block_columns = min(_SCAN_COLUMNS, sizes.dim)
    triton.set_allocator(_allocate_descriptors)  # This holds only for the calling thread.
    launch_pipelined(
        _scan,
        grid=(sizes.dim // block_columns, sizes.value_heads, sequences_at_once),
        stages=_SCAN_STAGES,
        limit_bytes=shared_memory_bytes(qkvz.device),
        stages_keyword="STAGES",
        qkv=qkv,
        triangles=triangles,
        decays=decays,
        table=table,
        pool=layer.pool,
        first_state_row=layer.first_state_row,
        out=out,
        num_rows=num_rows,
        SIZES=sizes,
        BLOCK_V=block_columns,
        num_warps=_SCAN_WARPS,
        launch_pdl=overlaps(),
    )
    _finish_states[(sizes.value_heads, sequences_at_once)](
        qkvz, table, layer.pool, layer.first_state_row, QKVZ_STRIDE=qkvz.stride(0), SIZES=sizes, launch_pdl=overlaps()
    )
    _gated_norm[(sizes.value_heads, tiles_at_once)](
        qkvz,
        table,
        layer.output_norm,
        out,
        QKVZ_STRIDE=qkvz.stride(0),
        SIZES=sizes,
        num_warps=_NORM_WARPS,
        launch_pdl=overlaps(),
    )


def _allocate_descriptors(size: int, alignment: int, stream: int | None) -> Tensor:
    """`_scan` makes its own descriptors, in memory that Triton asks for at each launch."""
    return torch.empty(size, dtype=torch.uint8, device="cuda")


@triton.jit(do_not_specialize=["first_state_row"])
def _convolve(
    qkvz: tl.tensor,
    table: tl.tensor,
    pool: tl.tensor,
    first_state_row: int,
    conv: tl.tensor,
    qkv: tl.tensor,
    QKVZ_STRIDE: tl.constexpr,
    SIZES: tl.constexpr,
) -> None:
    """A program computes one head of q, k or v for a tile. Queries and keys get unit length."""
    HISTORY: tl.constexpr = SIZES.conv_width - 1
    qkv_head = tl.program_id(0)
    part = tl.minimum(qkv_head // SIZES.key_heads, 2)
    head_in_part = qkv_head - part * SIZES.key_heads
    value_head = tl.where(part < 2, head_in_part * (SIZES.value_heads // SIZES.key_heads), head_in_part)
    dims = tl.arange(0, SIZES.dim)[None, :]
    columns = qkv_head * SIZES.dim + dims

    _, _, num_tiles = load_counts(table)
    await_inputs()
    for tile in tl.range(tl.program_id(1), num_tiles, tl.num_programs(1), disable_licm=True):
        rows, tokens, exists, state_in = load_tile(table, tile)
        convolved = tl.full([TILE_TOKENS, SIZES.dim], 0.0, tl.float32)
        for tap in tl.static_range(HISTORY + 1):
            is_in_step = exists & (tokens + tap >= HISTORY)
            input_ptrs = qkvz + (rows[:, None] + tap - HISTORY) * QKVZ_STRIDE + columns
            inputs = tl.load(input_ptrs, is_in_step[:, None], other=0.0)
            convolved += inputs.to(tl.float32) * tl.load(conv + tap * SIZES.channels + columns)
        if (state_in > 0) & (tl.min(tokens) == 0):
            old = locate_state(pool, table + state_in, first_state_row, value_head, SIZES)
            # The first tokens reach back into the history. Token t reads its slot s through the tap s - t.
            for slot in range(HISTORY):
                earlier = tl.load(row_pointers(old, history_row(slot, part, SIZES), SIZES) + dims)
                for token in range(slot + 1):
                    term = earlier * tl.load(conv + (slot - token) * SIZES.channels + columns)
                    convolved += tl.where(tokens[:, None] == token, term, 0.0)
        activated = silu(convolved)
        if part < 2:
            activated *= tl.rsqrt(tl.sum(activated * activated, axis=1, keep_dims=True) + L2_NORM_EPS)
        tl.store(qkv + rows[:, None] * SIZES.channels + columns, activated, exists[:, None])


@triton.jit
def _invert(lower: tl.tensor) -> tl.tensor:
    """Returns the inverse of the identity plus `lower`, which is strictly lower triangular.

    It inverts blocks along the diagonal, and doubles their size in each round. Every entry then stays within about
    [-1, 1], so FP16 is precise enough. The powers of `lower`, in contrast, are huge if the keys are alike.
    """
    rows = tl.arange(0, TILE_TOKENS)[:, None]
    columns = tl.arange(0, TILE_TOKENS)[None, :]
    lower = lower.to(tl.float16)
    inverse = tl.where(rows == columns, 1.0, tl.where((rows ^ columns) == 1, -lower, 0.0)).to(tl.float16)
    for level in tl.static_range(1, _LOG2_TILE_TOKENS):
        between_blocks = tl.where((rows ^ columns) >> level == 1, lower, 0.0).to(tl.float16)
        half_product = tl.dot(inverse, between_blocks).to(tl.float16)
        inverse -= tl.dot(half_product, inverse).to(tl.float16)
    return inverse.to(tl.float32)


@triton.jit(do_not_specialize=["num_rows"])
def _solve(
    qkv: tl.tensor,
    gates: tl.tensor,
    table: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    triangles: tl.tensor,
    decays: tl.tensor,
    num_rows: int,
    GATES_STRIDE: tl.constexpr,
    SIZES: tl.constexpr,
) -> None:
    """A program makes one value head's triangles and decays for a tile."""
    head = tl.program_id(0)
    dims = tl.arange(0, SIZES.dim)[None, :]
    indices = tl.arange(0, TILE_TOKENS)
    distances = indices[:, None] - indices[None, :]

    _, _, num_tiles = load_counts(table)
    await_inputs()
    for tile in tl.range(tl.program_id(1), num_tiles, tl.num_programs(1), disable_licm=True):
        rows, _tokens, exists, _state_in = load_tile(table, tile)
        qkv_ptrs = qkv + rows[:, None] * SIZES.channels + dims
        queries = tl.load(qkv_ptrs + first_column(head, 0, SIZES), exists[:, None], other=0.0)
        keys = tl.load(qkv_ptrs + first_column(head, 1, SIZES), exists[:, None], other=0.0)
        gate_ptrs = gates + rows * GATES_STRIDE + head
        betas = tl.sigmoid(tl.load(gate_ptrs, exists, other=0.0).to(tl.float32))
        a = tl.load(gate_ptrs + SIZES.value_heads, exists, other=0.0)
        log_decays = tl.where(exists, log_decay(a, tl.load(a_log + head), tl.load(dt_bias + head)), 0.0)
        log_kept = tl.cumsum(log_decays, axis=0)
        kept_ptrs = decays + 2 * head * num_rows + rows
        tl.store(kept_ptrs, tl.exp(log_kept), exists)
        tl.store(kept_ptrs + num_rows, tl.exp(tl.min(log_kept) - log_kept), exists)

        # This is how much of each token's update is left at each later token.
        pair_decays = tl.exp(tl.where(distances >= 0, log_kept[:, None] - log_kept[None, :], -float("inf")))
        scores = tl.dot(queries, keys.T) * pair_decays
        lower = tl.where(distances > 0, betas[:, None] * tl.dot(keys, keys.T) * pair_decays, 0.0)
        solver_ptrs = triangles + (rows[:, None] * SIZES.value_heads + head) * 2 * TILE_TOKENS + indices[None, :]
        tl.store(solver_ptrs + TILE_TOKENS, scores, exists[:, None])
        tl.store(solver_ptrs, _invert(lower) * betas[None, :], exists[:, None])


@triton.jit
def _tiles_of(
    matrix: tl.tensor, num_rows: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor_descriptor:
    return tl.make_tensor_descriptor(matrix, [num_rows, WIDTH], strides=[WIDTH, 1], block_shape=[TILE_TOKENS, COLUMNS])


@triton.jit
def _load_matrix(place: Place, exists: tl.tensor, value_dims: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Returns these columns of S, with the pending tokens merged into it."""
    key_dims = tl.arange(0, SIZES.dim)[:, None]
    matrix = tl.load(row_pointers(place, key_dims, SIZES) + value_dims[None, :], exists, other=0.0)
    matrix *= tl.exp(tl.load(row_pointers(place, SIZES.scalars_row, SIZES), exists, other=0.0))
    for index in tl.static_range(MAX_PENDING):
        key_ptrs = row_pointers(place, SIZES.pending_keys_row + index, SIZES) + key_dims
        update_ptrs = row_pointers(place, SIZES.pending_updates_row + index, SIZES) + value_dims[None, :]
        matrix += tl.load(key_ptrs, exists, other=0.0) * tl.load(update_ptrs, exists, other=0.0)
    return matrix


@triton.jit(do_not_specialize=["first_state_row", "num_rows"])
def _scan(
    qkv: tl.tensor,
    triangles: tl.tensor,
    decays: tl.tensor,
    table: tl.tensor,
    pool: tl.tensor,
    first_state_row: int,
    out: tl.tensor,
    num_rows: int,
    SIZES: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program takes some columns of one head's state through a sequence's tiles.

    Everything is transposed, because only the left operand of a product can stay in registers. So the state is
    [value dim, key dim], and updates and outputs are [value dim, token].
    """
    dtype: tl.constexpr = qkv.dtype.element_ty
    head = tl.program_id(1)
    first_value_dim = tl.program_id(0) * BLOCK_V
    value_dims = first_value_dim + tl.arange(0, BLOCK_V)
    indices = tl.arange(0, TILE_TOKENS)
    head_decays = decays + 2 * head * num_rows

    num_short, num_sequences, _ = load_counts(table)
    await_inputs()
    for sequence in tl.range(num_short + tl.program_id(2), num_sequences, tl.num_programs(2), disable_licm=True):
        first_row, num_tokens, _num_drafts, state_in, state_out = load_record(table, sequence)
        end_row = first_row + num_tokens
        old = locate_state(pool, table + state_in, first_state_row, head, SIZES)
        state = _load_matrix(old, state_in > 0, value_dims, SIZES).T

        # These end with the sequence. They read zeros beyond its last row, and write nothing there.
        key_tiles = _tiles_of(qkv, end_row, SIZES.channels, SIZES.dim)
        value_tiles = _tiles_of(qkv, end_row, SIZES.channels, BLOCK_V)
        triangle_tiles = _tiles_of(triangles, end_row, SIZES.value_heads * 2 * TILE_TOKENS, TILE_TOKENS)
        out_tiles = _tiles_of(out, end_row, SIZES.value_heads * SIZES.dim, BLOCK_V)
        for start in tl.range(first_row, end_row, TILE_TOKENS, num_stages=STAGES):
            queries = key_tiles.load([start, first_column(head, 0, SIZES)])
            keys = key_tiles.load([start, first_column(head, 1, SIZES)])
            values = value_tiles.load([start, first_column(head, 2, SIZES) + first_value_dim])
            solver = triangle_tiles.load([start, 2 * head * TILE_TOKENS])
            scores = triangle_tiles.load([start, (2 * head + 1) * TILE_TOKENS])
            exists = start + indices < end_row
            kept = tl.load(head_decays + start + indices, exists, other=0.0)[None, :]
            remaining = tl.load(head_decays + num_rows + start + indices, exists, other=0.0)[None, :]
            kept_at_end = tl.load(head_decays + tl.minimum(start + TILE_TOKENS, end_row) - 1)

            rounded_state = state.to(dtype)
            errors = values.T.to(tl.float32) - kept * tl.dot(rounded_state, keys.T)
            outputs = kept * tl.dot(rounded_state, queries.T)
            updates = tl.dot(errors.to(dtype), solver.T)
            outputs = tl.dot(updates.to(dtype), scores.T, outputs)
            state = tl.dot((updates * remaining).to(dtype), keys, state * kept_at_end)
            out_tiles.store([start, head * SIZES.dim + first_value_dim], outputs.to(dtype).T)

        new = locate_state(pool, table + state_out, first_state_row, head, SIZES)
        tl.store(row_pointers(new, tl.arange(0, SIZES.dim)[:, None], SIZES) + value_dims[None, :], state.T)


@triton.jit(do_not_specialize=["first_state_row"])
def _finish_states(
    qkvz: tl.tensor,
    table: tl.tensor,
    pool: tl.tensor,
    first_state_row: int,
    QKVZ_STRIDE: tl.constexpr,
    SIZES: tl.constexpr,
) -> None:
    """Writes the rest of a head's new state. Several programs of each earlier kernel had to read the old rows."""
    HISTORY: tl.constexpr = SIZES.conv_width - 1
    head = tl.program_id(0)
    dims = tl.arange(0, SIZES.dim)
    num_short, num_sequences, _ = load_counts(table)
    await_inputs()
    for sequence in range(num_short + tl.program_id(1), num_sequences, tl.num_programs(1)):
        first_row, num_tokens, _num_drafts, _state_in, state_out = load_record(table, sequence)
        new = locate_state(pool, table + state_out, first_state_row, head, SIZES)
        rows = SIZES.dim + tl.arange(0, triton.next_power_of_2(SIZES.state_rows - SIZES.dim))[:, None]
        slots = (rows - SIZES.dim) // 3
        parts = (rows - SIZES.dim) % 3
        input_rows = (first_row + num_tokens - HISTORY + slots).to(tl.int64)
        input_ptrs = qkvz + input_rows * QKVZ_STRIDE + first_column(head, parts, SIZES) + dims[None, :]
        # The rows after the history become zeros, as no token is pending.
        inputs = tl.load(input_ptrs, slots < HISTORY, other=0.0)
        tl.store(row_pointers(new, rows, SIZES) + dims[None, :], inputs, rows < SIZES.state_rows)


@triton.jit
def _gated_norm(
    qkvz: tl.tensor,
    table: tl.tensor,
    output_norm: tl.tensor,
    out: tl.tensor,
    QKVZ_STRIDE: tl.constexpr,
    SIZES: tl.constexpr,
) -> None:
    """A program finishes one head's outputs for a tile, in place. It also applies the queries' 1 / sqrt(dim)."""
    head = tl.program_id(0)
    dims = tl.arange(0, SIZES.dim)[None, :]
    _, _, num_tiles = load_counts(table)
    await_inputs()
    for tile in tl.range(tl.program_id(1), num_tiles, tl.num_programs(1), disable_licm=True):
        rows, _tokens, exists, _state_in = load_tile(table, tile)
        out_ptrs = out + (rows[:, None] * SIZES.value_heads + head) * SIZES.dim + dims
        z_ptrs = qkvz + rows[:, None] * QKVZ_STRIDE + first_column(head, 3, SIZES) + dims
        outputs = tl.load(out_ptrs, exists[:, None], other=0.0).to(tl.float32) * SIZES.dim**-0.5
        z = tl.load(z_ptrs, exists[:, None], other=0.0).to(tl.float32)
        outputs *= tl.rsqrt(tl.sum(outputs * outputs, axis=1, keep_dims=True) / SIZES.dim + SIZES.norm_eps)
        tl.store(out_ptrs, outputs * tl.load(output_norm + dims) * silu(z), exists[:, None])
