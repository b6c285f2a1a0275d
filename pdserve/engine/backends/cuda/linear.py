"""Linear layers in 16 bits, which are a weight and a bias. Quantized ones bring their own products.

With few tokens a product is bound by the reading of the weights. Our own kernels take those, with the gate and,
for a single token, the norm in the same launch. `gated_product` and cuBLAS take the rest.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda import gated_product, kernels
from pdserve.engine.backends.cuda.overlap import await_inputs, overlaps
from pdserve.engine.backends.cuda.pipelining import launch_pipelined
from pdserve.engine.models.decoder import Linear, Tensor

_FEW_TOKENS = 64
_LEAST_ADDED_TOKENS = 1024  # For fewer, cuBLAS may take a slower kernel when it has to add.
_LEAST_OUTPUTS = 4096  # Fewer leave processors idle, where cuBLAS would cut the inputs too.
# Measured on an H100 with the Qwen3-8B and 0.6B shapes, as are those of `_vector_tiling`. By the most tokens and
# whether the layer is wide: a program's rows of the weights, the inputs of a pass, and the stages.
_TILINGS = {(16, False): (32, 256, 6), (16, True): (64, 256, 3), (64, False): (32, 256, 4), (64, True): (64, 128, 6)}


@dataclass(frozen=True, slots=True)
class Norm:
    """Has a product take the RMS norm of its input plus `residual`, and write that sum to `total`."""

    residual: Tensor | None
    weight: Tensor
    eps: float
    total: Tensor


@dataclass(frozen=True, slots=True)
class Ungated:
    """A gated layer's result before its gate, which the next layer may apply as it reads it."""

    halves: Tensor

    @staticmethod
    def settle(x: "Tensor | Ungated") -> Tensor:
        return kernels.silu_mul(x.halves) if isinstance(x, Ungated) else x


def make_linear(weights: list[Tensor], biases: list[Tensor]) -> Linear:
    return weights[0] if len(weights) == 1 else torch.cat(weights), torch.cat(biases) if biases else None


def apply_linear(x: Tensor, linear: Linear, *, gated: bool = False) -> Tensor:
    if not isinstance(linear, tuple):
        return linear.apply(x, gated=gated)
    x = Ungated.settle(x)
    if len(x) == 1:
        return matrix_vector(x, *linear, gated=gated)
    if len(x) <= _FEW_TOKENS and len(linear[0]) >= _LEAST_OUTPUTS:
        return _matrix_few(x, *linear, gated=gated)
    if gated and linear[1] is None and gated_product.suits(x, linear[0]):
        return gated_product.multiply(x, linear[0])
    out = torch.nn.functional.linear(x, *linear)
    return kernels.silu_mul(out) if gated else out


def linear_onto(x: Tensor, linear: Linear, residual: Tensor) -> tuple[Tensor, Tensor | None]:
    """cuBLAS adds to the residual as it stores, which halves what the next norm reads and writes."""
    if isinstance(linear, tuple) and linear[1] is None and len(residual) >= _LEAST_ADDED_TOKENS:
        return residual.addmm_(Ungated.settle(x), linear[0].T), None
    return apply_linear(x, linear), residual


def norm_linear(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, linear: Linear, *, gated: bool = False
) -> tuple[Tensor, Tensor]:
    if not isinstance(linear, tuple):
        out, total = linear.apply_to_norm(x, residual, weight, eps, gated=gated)
        return out, total
    if len(x) == 1:
        norm = Norm(residual, weight, eps, torch.empty_like(x))
        return matrix_vector(x, *linear, gated=gated, norm=norm), norm.total
    x, total = kernels.add_norm(x, residual, weight, eps)
    return apply_linear(x, linear, gated=gated), total


@triton.jit
def weight_rows(OUT: tl.constexpr, ROWS: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """Rows of gate and up alternate, so that each meets its partner in one program. Those past the end wrap."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    return (rows // 2 % OUT + rows % 2 * OUT if GATED else rows % OUT).to(tl.int64)


@triton.jit
def finish(
    products: tl.tensor,
    bias: tl.tensor | None,
    rows: tl.tensor,
    out: tl.tensor,
    live: tl.tensor,
    OUT: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """Stores [token, weight row] `products`, for the tokens that are `live`."""
    if bias is not None:
        products += tl.load(bias + rows)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(products, [products.shape[0], products.shape[1] // 2, 2]))
        products = gate * tl.sigmoid(gate) * up
    columns = tl.program_id(0) * products.shape[1] + tl.arange(0, products.shape[1])[None, :]
    tl.store(out + tl.arange(0, products.shape[0])[:, None] * OUT + columns, products, live & (columns < OUT))


@triton.jit
def load_sum(x: tl.tensor, residual: tl.tensor | None, at: tl.tensor, IN: tl.constexpr) -> tl.tensor:
    vector = tl.load(x + at, at < IN, 0.0).to(tl.float32)
    if residual is not None:
        vector += tl.load(residual + at, at < IN, 0.0).to(tl.float32)
    return vector


@triton.jit
def _matrix_vector(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    residual: tl.tensor | None,
    gain: tl.tensor | None,
    eps: float,
    total: tl.tensor | None,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program has its ROWS of the weights on their way into registers before its input exists."""
    rows = weight_rows(OUT, ROWS, GATED)
    columns = tl.arange(0, BLOCK)[None, :]
    tiles = ()
    for start in tl.static_range(0, IN, BLOCK):
        at = weight + rows[:, None] * IN + start + columns
        tiles += (tl.load(at, start + columns < IN, 0.0, eviction_policy="evict_first"),)  # type: ignore[assignment]
    await_inputs()
    if total is not None and tl.program_id(0) == 0:
        for start in tl.static_range(0, IN, BLOCK):
            tl.store(total + start + columns, load_sum(x, residual, start + columns, IN), start + columns < IN)
    sums = tl.zeros([ROWS, BLOCK], tl.float32)
    squares = tl.zeros([1, BLOCK], tl.float32)
    for number in tl.static_range(len(tiles)):
        at = number * BLOCK + columns
        vector = load_sum(x, residual, at, IN)
        if gain is not None:
            squares += vector * vector
            vector *= tl.load(gain + at, at < IN, 0.0).to(tl.float32)
        sums += tiles[number].to(tl.float32) * vector
    products = tl.sum(sums, 1)
    if gain is not None:
        products *= tl.rsqrt(tl.sum(squares) / IN + eps)
    finish(products[None, :], bias, rows, out, True, OUT, GATED)


def _vector_tiling(inputs: int) -> tuple[int, int]:
    """The rows and the warps of a program."""
    return (4, 1) if inputs <= 1024 else (2, 4 if inputs <= 3072 else 8 if inputs <= 8192 else 16)


def matrix_vector(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    gated: bool = False,
    norm: Norm | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """[1, in] times [out, in]."""
    count, inputs = weight.shape
    out = x.new_empty(1, count // (1 + gated), dtype=dtype)
    (rows, warps) = _vector_tiling(inputs)
    _matrix_vector[(ceil_div(count, rows),)](
        x,
        weight,
        bias,
        out,
        *((norm.residual, norm.weight, norm.eps, norm.total) if norm else (None, None, 0.0, None)),
        out.shape[1],
        inputs,
        gated,
        rows,
        256 * warps,
        num_warps=warps,
        launch_pdl=overlaps(),
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _few_tokens(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    tokens: int,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    GATED: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    rows = weight_rows(OUT, ROWS, GATED)
    steps = tl.arange(0, STEP)
    token = tl.arange(0, TOKENS)[:, None]
    left = x + token * IN + steps[None, :]
    right = weight + rows[None, :] * IN + steps[:, None]
    await_inputs()
    products = tl.zeros([TOKENS, ROWS], tl.float32)
    for start in range(0, IN, STEP):
        inside = steps < (IN - start if IN % STEP else STEP)
        some = tl.load(left + start, (token < tokens) & inside[None, :], 0.0)
        products = tl.dot(some, tl.load(right + start, inside[:, None], 0.0, eviction_policy="evict_first"), products)
    finish(products, bias, rows, out, token < tokens, OUT, GATED)


def _matrix_few(x: Tensor, weight: Tensor, bias: Tensor | None, *, gated: bool) -> Tensor:
    (count, inputs) = weight.shape
    tokens = 16 if len(x) <= 16 else _FEW_TOKENS
    out = x.new_empty(len(x), count // (1 + gated))
    (rows, step, stages) = _TILINGS[tokens, count >= 6144]
    launch_pipelined(
        _few_tokens,
        (triton.cdiv(count, rows),),
        x,
        weight,
        bias,
        out,
        len(x),
        out.shape[1],
        inputs,
        gated,
        tokens,
        rows,
        step,
        stages=stages,
        limit_bytes=kernels.shared_memory_bytes(x.device),
        launch_pdl=overlaps(),
    )
    return out
