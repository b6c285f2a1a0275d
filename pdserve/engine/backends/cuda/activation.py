"""The activations of gated layers: a Triton function for the GEMMs' epilogues, and kernels of their own."""

import triton
import triton.language as tl

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda.overlap import await_inputs, overlaps
from pdserve.engine.layers.activation import Activation
from pdserve.engine.layers.ops import Tensor

_BLOCK = 1024


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Computes in FP32 what `Activation` defines."""
    if ACTIVATION.kind == "silu":
        results = gate * tl.sigmoid(gate) * up
    elif ACTIVATION.kind == "gelu_tanh":
        # The GELU's (1 + tanh(y)) / 2 is sigmoid(2 * y), and the constant is 2 * sqrt(2 / pi).
        results = gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)) * up
    else:
        # A NaN must reach the logits, where the engine looks for it.
        gate = tl.minimum(gate, ACTIVATION.limit, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up, -ACTIVATION.limit, ACTIVATION.limit, propagate_nan=tl.PropagateNan.ALL)
        results = gate * tl.sigmoid(ACTIVATION.alpha * gate) * (up + 1)
    return results


@triton.jit
def activate_interleaved(gate_up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Turns [token, 2 * output], in which gate and up alternate, into [token, output]."""
    gate, up = tl.split(tl.reshape(gate_up, [gate_up.shape[0], gate_up.shape[1] // 2, 2]))
    return activate(gate, up, ACTIVATION)


def apply_activation(gate_up: Tensor, activation: Activation) -> Tensor:
    """Each row of `gate_up` holds its gate and then its up."""
    num_tokens = gate_up.shape[0]
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(num_tokens, width)
    grid = (num_tokens * ceil_div(width, _BLOCK),)
    _apply_activation[grid](gate_up, out, ACTIVATION=activation, WIDTH=width, BLOCK=_BLOCK, launch_pdl=overlaps())
    return out


@triton.jit
def _apply_activation(
    gate_up: tl.tensor, out: tl.tensor, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) // tl.cdiv(WIDTH, BLOCK)
    column_block = tl.program_id(0) % tl.cdiv(WIDTH, BLOCK)
    columns = column_block * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    await_inputs()
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, mask=mask).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + columns, mask=mask).to(tl.float32)
    tl.store(out + row * WIDTH + columns, activate(gate, up, ACTIVATION), mask=mask)


def scale_by_gate(values: Tensor, x: Tensor, gate: Tensor) -> Tensor:
    """Does what `Ops.scale_by_gate` defines. `values` and `x` have the same shape."""
    num_tokens, hidden = x.shape
    block = triton.next_power_of_2(hidden)
    _scale_by_gate[(num_tokens,)](values, x, gate, HIDDEN=hidden, BLOCK=block, launch_pdl=overlaps())
    return values


@triton.jit
def _scale_by_gate(values: tl.tensor, x: tl.tensor, gate: tl.tensor, HIDDEN: tl.constexpr, BLOCK: tl.constexpr) -> None:
    columns = tl.arange(0, BLOCK)
    mask = columns < HIDDEN
    offsets = tl.program_id(0).to(tl.int64) * HIDDEN + columns
    gate_weight = tl.load(gate + columns, mask=mask, other=0.0).to(tl.float32)
    await_inputs()
    logit = tl.sum(tl.load(x + offsets, mask=mask, other=0.0).to(tl.float32) * gate_weight)
    scaled = tl.load(values + offsets, mask=mask).to(tl.float32) / (1 + tl.exp(-logit))
    tl.store(values + offsets, scaled, mask=mask)
