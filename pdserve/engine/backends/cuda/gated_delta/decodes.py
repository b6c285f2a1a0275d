"""One fused kernel for short sequences: decodes, drafts and brief chunks. It reads each state only once."""

import triton
import triton.language as tl

from pdserve.engine.backends.cuda.gated_delta.heads import (
    L2_NORM_EPS,
    MAX_PENDING,
    LayerTensors,
    Sizes,
    first_column,
    history_row,
    locate_state,
    log_decay,
    row_pointers,
    silu,
)
from pdserve.engine.backends.cuda.gated_delta.table import load_counts, load_record
from pdserve.engine.backends.cuda.overlap import await_inputs, overlaps
from pdserve.engine.layers.gated_delta import Projections
from pdserve.engine.layers.ops import Tensor


def run_short_sequences(
    projected: Projections, layer: LayerTensors, sizes: Sizes, *, table: Tensor, out: Tensor, max_sequences: int
) -> None:
    _run_short_sequences[(sizes.value_heads, max_sequences)](
        projected.qkvz,
        projected.gates,
        table,
        layer.pool,
        layer.first_state_row,
        layer.conv,
        layer.a_log,
        layer.dt_bias,
        layer.output_norm,
        out,
        QKVZ_STRIDE=projected.qkvz.stride(0),
        GATES_STRIDE=projected.gates.stride(0),
        SIZES=sizes,
        num_warps=MAX_PENDING.value + 1,  # Each warp holds one row of the pending tokens.
        launch_pdl=overlaps(),
    )


@triton.jit
def _unstack(tile: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns the four columns of a tile."""
    even, odd = tl.split(tl.reshape(tile, [tile.shape[0], 2, 2]))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _times_state(
    vector: tl.tensor, matrix: tl.tensor, log_kept: tl.tensor, keys: tl.tensor, updates: tl.tensor
) -> tl.tensor:
    """Returns vector @ S. Both of its terms are summed to one row for each warp first, so the warps meet only once."""
    products = tl.reshape(vector[:, None] * matrix, [matrix.shape[0] // keys.shape[0], keys.shape[0], matrix.shape[1]])
    overlaps = tl.sum(keys * vector[None, :], axis=1, keep_dims=True)
    return tl.sum(tl.exp(log_kept) * tl.sum(products, axis=0) + overlaps * updates, axis=0)


@triton.jit(do_not_specialize=["first_state_row"])
def _run_short_sequences(
    qkvz: tl.tensor,
    gates: tl.tensor,
    table: tl.tensor,
    pool: tl.tensor,
    first_state_row: int,
    conv: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    output_norm: tl.tensor,
    out: tl.tensor,
    QKVZ_STRIDE: tl.constexpr,
    GATES_STRIDE: tl.constexpr,
    SIZES: tl.constexpr,
) -> None:
    """A program keeps one value head's state in its registers. A token's inputs are one tile, [dim, q|k|v|z].

    Each token joins the pending ones. If that makes them too many to store, they are all merged into the matrix.
    """
    HISTORY: tl.constexpr = SIZES.conv_width - 1
    head = tl.program_id(0)
    dims = tl.arange(0, SIZES.dim)
    parts = tl.arange(0, 4)[None, :]
    is_convolved = parts < 3
    convolved_parts = tl.minimum(parts, 2)
    columns = first_column(head, parts, SIZES) + dims[:, None]
    pending = tl.arange(0, MAX_PENDING + 1)[:, None]
    is_stored = pending < MAX_PENDING

    num_short, _, _ = load_counts(table)
    sequence = tl.program_id(1)
    if sequence >= num_short:
        await_inputs()
        return

    # The state is loaded while the projections are still being computed. No other kernel of this step writes it,
    # and every step begins with the embedding kernel, which waits for the step before.
    first_row, num_tokens, num_drafts, state_in, states_out = load_record(table, sequence)
    has_state = state_in > 0
    old = locate_state(pool, table + state_in, first_state_row, head, SIZES)
    history = ()
    for slot in tl.static_range(HISTORY):
        slot_ptrs = row_pointers(old, history_row(slot, convolved_parts, SIZES), SIZES) + dims[:, None]
        history += (tl.load(slot_ptrs, has_state & is_convolved, other=0.0),)  # type: ignore[assignment]
    key_ptrs = row_pointers(old, SIZES.pending_keys_row + pending, SIZES) + dims[None, :]
    keys = tl.load(key_ptrs, has_state & is_stored, other=0.0)
    update_ptrs = row_pointers(old, SIZES.pending_updates_row + pending, SIZES) + dims[None, :]
    updates = tl.load(update_ptrs, has_state & is_stored, other=0.0)
    scalars = row_pointers(old, SIZES.scalars_row, SIZES)
    log_kept = tl.load(scalars, has_state, other=0.0)
    num_pending = tl.load(scalars + 1, has_state, other=0.0)
    matrix_ptrs = row_pointers(old, dims[:, None], SIZES) + dims[None, :]
    matrix = tl.load(matrix_ptrs, has_state, other=0.0, eviction_policy="evict_first")
    taps = ()
    for tap in tl.static_range(HISTORY + 1):
        tap_weights = tl.load(conv + tap * SIZES.channels + columns, is_convolved, other=0.0)
        taps += (tap_weights,)  # type: ignore[assignment]
    head_a_log = tl.load(a_log + head)
    head_dt_bias = tl.load(dt_bias + head)
    norm_weight = tl.load(output_norm + dims)
    await_inputs()

    for token in tl.range(num_tokens, disable_licm=True):
        row = (first_row + token).to(tl.int64)
        inputs = tl.load(qkvz + row * QKVZ_STRIDE + columns).to(tl.float32)
        b = tl.load(gates + row * GATES_STRIDE + head).to(tl.float32)
        a = tl.load(gates + row * GATES_STRIDE + SIZES.value_heads + head)

        window = history + (inputs,)  # noqa: RUF005  # Triton cannot unpack a tuple into another.
        convolved = tl.zeros_like(inputs)
        for tap in tl.static_range(HISTORY + 1):
            convolved += window[tap] * taps[tap]
        history = window[1:]
        activated = silu(tl.where(is_convolved, convolved, inputs))
        inverse_lengths = tl.rsqrt(tl.sum(activated * activated, axis=0, keep_dims=True) + L2_NORM_EPS)
        query, key, value, gate = _unstack(activated * tl.where(parts < 2, inverse_lengths, 1.0))

        token_log_decay = log_decay(a, head_a_log, head_dt_bias)
        log_kept += token_log_decay
        updates *= tl.exp(token_log_decay)
        update = tl.sigmoid(b) * (value - _times_state(key, matrix, log_kept, keys, updates))
        keys = tl.where(pending == num_pending, key[None, :], keys)
        updates = tl.where(pending == num_pending, update[None, :], updates)
        num_pending += 1

        output = _times_state(query, matrix, log_kept, keys, updates) * SIZES.dim**-0.5
        output *= tl.rsqrt(tl.sum(output * output) / SIZES.dim + SIZES.norm_eps)
        tl.store(out + (row * SIZES.value_heads + head) * SIZES.dim + dims, output * norm_weight * gate)

        must_merge = num_pending > MAX_PENDING
        if must_merge:
            matrix *= tl.exp(log_kept)
            for index in range(MAX_PENDING + 1):
                pending_key = tl.sum(tl.where(pending == index, keys, 0.0), axis=0)
                pending_update = tl.sum(tl.where(pending == index, updates, 0.0), axis=0)
                matrix += pending_key[:, None] * pending_update[None, :]
            keys = tl.zeros_like(keys)
            updates = tl.zeros_like(updates)
            log_kept = 0.0
            num_pending = 0.0

        state_number = token - (num_tokens - 1 - num_drafts)
        if state_number >= 0:
            state_out = states_out + state_number * SIZES.state_blocks
            new = locate_state(pool, table + state_out, first_state_row, head, SIZES)
            # The blocks have the matrix already if they are those of `state_in`, and no token has changed it.
            if must_merge | (state_out != state_in) | (token > 0):
                tl.store(row_pointers(new, dims[:, None], SIZES) + dims[None, :], matrix)
            for slot in tl.static_range(HISTORY):
                new_rows = history_row(slot, convolved_parts, SIZES)
                tl.store(row_pointers(new, new_rows, SIZES) + dims[:, None], history[slot], is_convolved)
            tl.store(row_pointers(new, SIZES.pending_keys_row + pending, SIZES) + dims[None, :], keys, is_stored)
            # The row of scalars follows those of the updates.
            new_scalars = tl.where(dims == 0, log_kept, tl.where(dims == 1, num_pending, 0.0))
            last_rows = tl.where(is_stored, updates, new_scalars[None, :])
            tl.store(row_pointers(new, SIZES.pending_updates_row + pending, SIZES) + dims[None, :], last_rows)
