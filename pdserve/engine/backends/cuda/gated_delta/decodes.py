"""One fused kernel for short sequences: decodes, drafts and brief chunks. It reads and writes each state only once."""

import triton
import triton.language as tl

from pdserve.engine.backends.cuda.gated_delta.heads import (
    L2_NORM_EPS,
    LayerTensors,
    Sizes,
    first_column,
    history_row,
    log_decay,
    silu,
    state_pointers,
)
from pdserve.engine.backends.cuda.gated_delta.table import load_counts, load_record
from pdserve.engine.backends.cuda.overlap import await_inputs, overlaps
from pdserve.engine.layers.gated_delta import Projections
from pdserve.engine.layers.ops import Tensor

_WARPS = 8
_REGISTERS = 128


def run_short_sequences(
    projected: Projections, layer: LayerTensors, sizes: Sizes, *, table: Tensor, out: Tensor, at_once: int
) -> None:
    """Launches programs for `at_once` sequences. If there are more, each program takes several in turn."""
    _run_short_sequences[(sizes.value_heads, at_once)](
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
        num_warps=_WARPS,
        maxnreg=_REGISTERS,
        launch_pdl=overlaps(),
    )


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
    """A program keeps one value head's state in its registers. A token's inputs are one tile, [dim, q|k|v|z]."""
    HISTORY: tl.constexpr = SIZES.conv_width - 1
    head = tl.program_id(0)
    dims = tl.arange(0, SIZES.dim)
    parts = tl.arange(0, 4)[None, :]
    is_convolved = parts < 3
    convolved_parts = tl.minimum(parts, 2)
    columns = first_column(head, parts, SIZES) + dims[:, None]

    num_short, _, _ = load_counts(table)
    for sequence in tl.range(tl.program_id(1), num_short, tl.num_programs(1), disable_licm=True):
        # The state is loaded while the projections are still being computed. No other kernel of this step writes it,
        # and every step begins with the embedding kernel, which waits for the step before.
        first_row, num_tokens, num_drafts, state_in, states_out = load_record(table, sequence)
        has_state = state_in > 0
        rows_in = state_pointers(pool, table + state_in, first_state_row, head, dims[:, None], SIZES)
        state = tl.load(rows_in + dims[None, :], has_state, other=0.0, eviction_policy="evict_first")
        history = ()
        for slot in tl.static_range(HISTORY):
            slot_rows = history_row(slot, convolved_parts, SIZES)
            slot_in = state_pointers(pool, table + state_in, first_state_row, head, slot_rows, SIZES)
            earlier = tl.load(slot_in + dims[:, None], has_state & is_convolved, other=0.0)
            history += (earlier,)  # type: ignore[assignment]
        taps = ()
        for tap in tl.static_range(HISTORY + 1):
            tap_weights = tl.load(conv + tap * SIZES.channels + columns, is_convolved, other=0.0)
            taps += (tap_weights,)  # type: ignore[assignment]
        head_a_log = tl.load(a_log + head)
        head_dt_bias = tl.load(dt_bias + head)
        norm_weight = tl.load(output_norm + dims)
        await_inputs()

        row = first_row.to(tl.int64)
        next_inputs = tl.load(qkvz + row * QKVZ_STRIDE + columns)
        next_b = tl.load(gates + row * GATES_STRIDE + head)
        next_a = tl.load(gates + row * GATES_STRIDE + SIZES.value_heads + head)
        for token in tl.range(num_tokens, disable_licm=True):
            inputs = next_inputs.to(tl.float32)
            beta = tl.sigmoid(next_b.to(tl.float32))
            decay = tl.exp(log_decay(next_a, head_a_log, head_dt_bias))
            has_next = token + 1 < num_tokens
            next_inputs = tl.load(qkvz + (row + 1) * QKVZ_STRIDE + columns, has_next)
            next_b = tl.load(gates + (row + 1) * GATES_STRIDE + head, has_next)
            next_a = tl.load(gates + (row + 1) * GATES_STRIDE + SIZES.value_heads + head, has_next)

            window = history + (inputs,)  # noqa: RUF005  # Triton cannot unpack a tuple into another.
            convolved = tl.zeros_like(inputs)
            for tap in tl.static_range(HISTORY + 1):
                convolved += window[tap] * taps[tap]
            history = window[1:]
            activated = silu(tl.where(is_convolved, convolved, inputs))
            inverse_lengths = tl.rsqrt(tl.sum(activated * activated, axis=0, keep_dims=True) + L2_NORM_EPS)
            activated *= tl.where(parts < 2, inverse_lengths, 1.0)
            query_and_value, key_and_gate = tl.split(tl.reshape(activated, [SIZES.dim, 2, 2]))
            query, value = tl.split(query_and_value)
            key, gate = tl.split(key_and_gate)

            update = beta * (value - decay * tl.sum(state * key[:, None], axis=0))
            state = decay * state + key[:, None] * update[None, :]

            state_number = token - (num_tokens - 1 - num_drafts)
            if state_number >= 0:
                blocks = table + states_out + state_number * SIZES.state_blocks
                rows_out = state_pointers(pool, blocks, first_state_row, head, dims[:, None], SIZES)
                tl.store(rows_out + dims[None, :], state)
                for slot in tl.static_range(HISTORY):
                    new_rows = history_row(slot, convolved_parts, SIZES)
                    slot_out = state_pointers(pool, blocks, first_state_row, head, new_rows, SIZES)
                    tl.store(slot_out + dims[:, None], history[slot], is_convolved)

            output = tl.sum(state * query[:, None], axis=0) * SIZES.dim**-0.5
            output *= tl.rsqrt(tl.sum(output * output) / SIZES.dim + SIZES.norm_eps)
            tl.store(out + (row * SIZES.value_heads + head) * SIZES.dim + dims, output * norm_weight * gate)
            row += 1
    await_inputs()
