"""Linear layers. A 16-bit layer is a tuple of its weight and bias; a quantized one is an object with its own kernels.

With few tokens, a layer's time is that of reading its weights. Our own kernels run those cases: a GEMV for one token,
with the norm and the activation fused in, and a skinny GEMM with the activation. `gated_gemm` and cuBLAS run the rest.

In all GEMM and GEMV kernels, M counts tokens, N outputs and K inputs. A *gated* layer has 2 * N rows of weights, the
gate's and then the up projection's, and its activation combines the two.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda import gated_gemm, kernels
from pdserve.engine.backends.cuda.activation import activate_interleaved, apply_activation
from pdserve.engine.backends.cuda.overlap import await_inputs, overlaps
from pdserve.engine.backends.cuda.pipelining import launch_pipelined
from pdserve.engine.layers.activation import SILU, Activation
from pdserve.engine.layers.ops import Linear, Tensor

_MAX_SKINNY_TOKENS = 64
# With fewer rows of weights the skinny GEMM leaves SMs idle, whereas cuBLAS uses split-K. That matters less for short
# rows, where starting early makes up for it.
_MIN_SKINNY_ROWS = 4096
_MIN_SHORT_SKINNY_ROWS = 2816
_MAX_SHORT_ROW_LENGTH = 4096
_H100_SMS = 132
# For fewer tokens, cuBLAS may choose a slower kernel when it has to add to its output.
_MIN_ADDMM_TOKENS = 1024


@dataclass(frozen=True, slots=True)
class FusedNorm:
    """Makes a kernel use the RMSNorm of x + `residual` as its input, and write that sum to `new_residual`."""

    residual: Tensor | None
    weight: Tensor
    eps: float
    new_residual: Tensor


@dataclass(frozen=True, slots=True)
class PendingGate:
    """A gated layer's output before its activation, which the next layer may apply as it reads its input."""

    gate_up: Tensor
    activation: Activation = SILU


def apply_pending_gate(x: Tensor | PendingGate) -> Tensor:
    return apply_activation(x.gate_up, x.activation) if isinstance(x, PendingGate) else x


def num_outputs(weight_rows: int, *, gated: bool) -> int:
    return weight_rows // 2 if gated else weight_rows


def make_linear(weights: list[Tensor], biases: list[Tensor]) -> Linear:
    """Merges layers that read the same input into one."""
    weight = weights[0] if len(weights) == 1 else torch.cat(weights)
    bias = torch.cat(biases) if biases else None
    return weight, bias


def apply_linear(x: Tensor, linear: Linear, *, gated: bool = False, activation: Activation = SILU) -> Tensor:
    if not isinstance(linear, tuple):
        return linear.apply(x, gated=gated, activation=activation)
    weight, bias = linear
    x = apply_pending_gate(x)
    if len(x) == 1:
        return gemv(x, weight, bias, gated=gated, activation=activation)
    min_skinny_rows = _MIN_SHORT_SKINNY_ROWS if weight.shape[1] <= _MAX_SHORT_ROW_LENGTH else _MIN_SKINNY_ROWS
    if len(x) <= _MAX_SKINNY_TOKENS and len(weight) >= min_skinny_rows:
        return _skinny_gemm(x, weight, bias, gated=gated, activation=activation)
    if gated and bias is None and gated_gemm.is_suitable(x, weight):
        return gated_gemm.multiply(x, weight, activation)
    out = torch.nn.functional.linear(x, weight, bias)
    return apply_activation(out, activation) if gated else out


def linear_onto(x: Tensor, linear: Linear, residual: Tensor) -> tuple[Tensor, Tensor | None]:
    """Returns the layer's output and the residual, or else their sum and None.

    For many tokens cuBLAS adds to the residual as it stores, which halves what the next norm reads and writes.
    """
    if isinstance(linear, tuple):
        weight, bias = linear
        if bias is None and len(residual) >= _MIN_ADDMM_TOKENS:
            return residual.addmm_(apply_pending_gate(x), weight.T), None
    return apply_linear(x, linear), residual


def norm_linear(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    linear: Linear,
    *,
    gated: bool = False,
    activation: Activation = SILU,
) -> tuple[Tensor, Tensor]:
    """Applies the layer to the RMSNorm, with `weight`, of x + residual. Returns its output and the new residual."""
    if not isinstance(linear, tuple):
        out, new_residual = linear.apply_to_norm(x, residual, weight, eps, gated=gated, activation=activation)
        return out, new_residual
    if len(x) == 1:
        linear_weight, bias = linear
        norm = FusedNorm(residual=residual, weight=weight, eps=eps, new_residual=torch.empty_like(x))
        return gemv(x, linear_weight, bias, gated=gated, activation=activation, norm=norm), norm.new_residual
    normed, new_residual = kernels.add_norm(x, residual, weight, eps)
    return apply_linear(normed, linear, gated=gated, activation=activation), new_residual


@dataclass(frozen=True, slots=True)
class _GemvTiling:
    rows: int
    warps: int


@dataclass(frozen=True, slots=True)
class _SkinnyTiling:
    tokens: int
    rows: int
    columns: int
    stages: int


# The tilings were measured on an H100, with the shapes of Qwen3-8B and 0.6B, Qwen3.5-9B and gpt-oss-20b.
def _gemv_tiling(in_features: int) -> _GemvTiling:
    if in_features <= 1024:
        return _GemvTiling(rows=4, warps=1)
    if in_features <= 3072:
        return _GemvTiling(rows=2, warps=4)
    if in_features <= 8192:
        return _GemvTiling(rows=2, warps=8)
    return _GemvTiling(rows=2, warps=16)


def _skinny_tiling(num_tokens: int, weight_rows: int) -> _SkinnyTiling:
    # An SM has room for one program, and a second wave of only a few programs cannot use the memory's bandwidth.
    is_wide = weight_rows > 32 * _H100_SMS
    if num_tokens <= 16:
        if is_wide:
            return _SkinnyTiling(tokens=16, rows=64, columns=256, stages=3)
        return _SkinnyTiling(tokens=16, rows=32, columns=256, stages=6)
    if _H100_SMS < ceil_div(weight_rows, 64) <= 2 * _H100_SMS:
        # With half the stages, an SM has room for two programs, and they all run in one wave.
        return _SkinnyTiling(tokens=_MAX_SKINNY_TOKENS, rows=64, columns=128, stages=3)
    if is_wide:
        return _SkinnyTiling(tokens=_MAX_SKINNY_TOKENS, rows=64, columns=128, stages=6)
    return _SkinnyTiling(tokens=_MAX_SKINNY_TOKENS, rows=32, columns=256, stages=4)


def gemv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    gated: bool = False,
    activation: Activation = SILU,
    norm: FusedNorm | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Multiplies one token, [1, in], by `weight`, [out, in]."""
    weight_rows, in_features = weight.shape
    out_features = num_outputs(weight_rows, gated=gated)
    out = x.new_empty(1, out_features, dtype=dtype)
    tiling = _gemv_tiling(in_features)
    _gemv_kernel[(ceil_div(weight_rows, tiling.rows),)](
        x,
        weight,
        bias,
        out,
        residual=norm.residual if norm else None,
        norm_weight=norm.weight if norm else None,
        eps=norm.eps if norm else 0.0,
        new_residual=norm.new_residual if norm else None,
        N=out_features,
        K=in_features,
        GATED=gated,
        ACTIVATION=activation,
        BLOCK_N=tiling.rows,
        BLOCK_K=256 * tiling.warps,
        num_warps=tiling.warps,
        launch_pdl=overlaps(),
    )
    return out


def _skinny_gemm(x: Tensor, weight: Tensor, bias: Tensor | None, *, gated: bool, activation: Activation) -> Tensor:
    weight_rows, in_features = weight.shape
    out_features = num_outputs(weight_rows, gated=gated)
    out = x.new_empty(len(x), out_features)
    tiling = _skinny_tiling(len(x), weight_rows)
    launch_pipelined(
        _skinny_gemm_kernel,
        grid=(ceil_div(weight_rows, tiling.rows),),
        stages=tiling.stages,
        limit_bytes=kernels.shared_memory_bytes(x.device),
        x=x,
        weight=weight,
        bias=bias,
        out=out,
        num_tokens=len(x),
        N=out_features,
        K=in_features,
        GATED=gated,
        ACTIVATION=activation,
        BLOCK_M=tiling.tokens,
        BLOCK_N=tiling.rows,
        BLOCK_K=tiling.columns,
        launch_pdl=overlaps(),
    )
    return out


@triton.jit
def program_rows(N: tl.constexpr, BLOCK_N: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """Returns the rows of the weights that this program multiplies. Rows past the end wrap around.

    Gate and up rows are interleaved, so that one program has both rows of an output.
    """
    indices = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = (indices // 2) % N + (indices % 2) * N if GATED else indices % N
    return rows.to(tl.int64)


@triton.jit
def epilogue(
    results: tl.tensor,
    bias: tl.tensor | None,
    rows: tl.tensor,
    out: tl.tensor,
    token_mask: tl.tensor,
    N: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """Adds the bias to `results`, [token, weight row], applies the activation, and stores them."""
    if bias is not None:
        results += tl.load(bias + rows)[None, :]
    if GATED:
        results = activate_interleaved(results, ACTIVATION)
    outputs = tl.program_id(0) * results.shape[1] + tl.arange(0, results.shape[1])[None, :]
    tokens = tl.arange(0, results.shape[0])[:, None]
    tl.store(out + tokens * N + outputs, results, token_mask & (outputs < N))


@triton.jit
def load_with_residual(x: tl.tensor, residual: tl.tensor | None, columns: tl.tensor, K: tl.constexpr) -> tl.tensor:
    values = tl.load(x + columns, columns < K, other=0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + columns, columns < K, other=0.0).to(tl.float32)
    return values


@triton.jit
def _gemv_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    residual: tl.tensor | None,
    norm_weight: tl.tensor | None,
    eps: float,
    new_residual: tl.tensor | None,
    N: tl.constexpr,
    K: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Each program starts loading its rows of the weights into registers before its input has been computed."""
    rows = program_rows(N, BLOCK_N, GATED)
    offsets_k = tl.arange(0, BLOCK_K)[None, :]
    weight_tiles = ()
    for start in tl.static_range(0, K, BLOCK_K):
        weight_ptrs = weight + rows[:, None] * K + start + offsets_k
        weight_tile = tl.load(weight_ptrs, start + offsets_k < K, other=0.0, eviction_policy="evict_first")
        weight_tiles += (weight_tile,)  # type: ignore[assignment]
    await_inputs()

    if new_residual is not None and tl.program_id(0) == 0:
        for start in tl.static_range(0, K, BLOCK_K):
            residual_ptrs = new_residual + start + offsets_k
            summed = load_with_residual(x, residual, start + offsets_k, K)
            tl.store(residual_ptrs, summed, start + offsets_k < K)

    accumulator = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
    squares = tl.zeros([1, BLOCK_K], tl.float32)
    for tile in tl.static_range(len(weight_tiles)):
        columns = tile * BLOCK_K + offsets_k
        x_tile = load_with_residual(x, residual, columns, K)
        if norm_weight is not None:
            squares += x_tile * x_tile
            x_tile *= tl.load(norm_weight + columns, columns < K, other=0.0).to(tl.float32)
        accumulator += weight_tiles[tile].to(tl.float32) * x_tile
    results = tl.sum(accumulator, axis=1)
    if norm_weight is not None:
        results *= tl.rsqrt(tl.sum(squares) / K + eps)
    epilogue(results[None, :], bias, rows, out, token_mask=True, N=N, GATED=GATED, ACTIVATION=ACTIVATION)


@triton.jit(do_not_specialize=["num_tokens"])
def _skinny_gemm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    num_tokens: int,
    N: tl.constexpr,
    K: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Each program multiplies all the tokens by BLOCK_N rows of the weights."""
    rows = program_rows(N, BLOCK_N, GATED)
    offsets_k = tl.arange(0, BLOCK_K)
    tokens = tl.arange(0, BLOCK_M)[:, None]
    x_ptrs = x + tokens * K + offsets_k[None, :]
    weight_ptrs = weight + rows[None, :] * K + offsets_k[:, None]
    await_inputs()
    accumulator = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        # If BLOCK_K divides K, the mask is constant and the compiler removes it.
        mask_k = offsets_k < (K - start if K % BLOCK_K else BLOCK_K)
        x_tile = tl.load(x_ptrs + start, (tokens < num_tokens) & mask_k[None, :], other=0.0)
        weight_tile = tl.load(weight_ptrs + start, mask_k[:, None], other=0.0, eviction_policy="evict_first")
        accumulator = tl.dot(x_tile, weight_tile, accumulator)
    epilogue(accumulator, bias, rows, out, token_mask=tokens < num_tokens, N=N, GATED=GATED, ACTIVATION=ACTIVATION)
