"""A quantized linear layer, which chooses its kernel by the number of tokens."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda import kernels
from pdserve.engine.backends.cuda.linear import FusedNorm, PendingGate, apply_linear, apply_pending_gate
from pdserve.engine.backends.cuda.quantized.activations import QuantizedInput, permute_columns, quantize_input
from pdserve.engine.backends.cuda.quantized.gemm import gemm
from pdserve.engine.backends.cuda.quantized.gemv import gemv
from pdserve.engine.backends.cuda.quantized.packed import PackedMatrix, load_weights, pack
from pdserve.engine.layers.activation import SILU, Activation
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.quantization.matrix import Quantized

# For more tokens, it is faster to dequantize the whole matrix to 16 bits and call cuBLAS.
_MAX_PACKED_GEMM_TOKENS = 256
# For more tokens, PyTorch's FP8 GEMM is used where it can run.
_MAX_OWN_FP8_TOKENS = 128
_DEQUANTIZE_BLOCK_N = 16
_DEQUANTIZE_BLOCK_K = 512


@dataclass(frozen=True, slots=True)
class QuantizedLinear:
    matrix: PackedMatrix
    bias: Tensor | None
    order: Tensor | None  # [1, column]
    # Holds the dequantized matrix. All layers and CUDA graphs share it, so capturing a graph takes no more memory.
    scratch: Tensor

    def apply(self, x: Tensor | PendingGate, *, gated: bool, activation: Activation = SILU) -> Tensor | PendingGate:
        num_tokens = len(x.gate_up if isinstance(x, PendingGate) else x)
        if self._quantizes_input(num_tokens):
            return self._apply_w8a8(quantize_input(x, self.matrix), gated=gated, activation=activation)
        x = apply_pending_gate(x)
        if self.order is not None:
            x = permute_columns(x, self.order)
        if num_tokens == 1:
            return gemv(x, self.matrix, self.bias, gated=gated, activation=activation)
        if num_tokens <= _MAX_PACKED_GEMM_TOKENS:
            return gemm(x, self.matrix, self.bias, gated=gated, activation=activation)
        weight = dequantize(self.matrix, self.scratch)
        return apply_linear(x, (weight, self.bias), gated=gated, activation=activation)

    def apply_to_norm(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        eps: float,
        *,
        gated: bool,
        activation: Activation = SILU,
    ) -> tuple[Tensor | PendingGate, Tensor]:
        """Applies the layer to the RMSNorm of x + residual. Returns its output and the new residual."""
        num_tokens = len(x)
        # Only the GEMV and the kernel that quantizes inputs can compute the norm, and neither can permute columns.
        can_fuse_norm = self.order is None and (num_tokens == 1 or self._quantizes_input(num_tokens))
        if not can_fuse_norm:
            normed, new_residual = kernels.add_norm(x, residual, weight, eps)
            return self.apply(normed, gated=gated, activation=activation), new_residual
        norm = FusedNorm(residual=residual, weight=weight, eps=eps, new_residual=torch.empty_like(x))
        if num_tokens == 1:
            return gemv(x, self.matrix, self.bias, gated=gated, activation=activation, norm=norm), norm.new_residual
        return self._apply_w8a8(
            quantize_input(x, self.matrix, norm), gated=gated, activation=activation
        ), norm.new_residual

    def _quantizes_input(self, num_tokens: int) -> bool:
        if not self.matrix.activations or num_tokens <= 1:
            return False
        # A scale for each group costs each sum another FMA, which for many tokens is slower than a 16-bit GEMM.
        return self.matrix.layout.num_groups == 1 or num_tokens <= _MAX_PACKED_GEMM_TOKENS

    def _apply_w8a8(self, x: QuantizedInput, *, gated: bool, activation: Activation) -> Tensor | PendingGate:
        if len(x.codes) <= _MAX_OWN_FP8_TOKENS or not _can_use_scaled_mm(self.matrix, x.dtype):
            return gemm(x, self.matrix, self.bias, gated=gated, activation=activation)
        weight_codes = self.matrix.words.view(x.codes.dtype).T
        weight_scales = self.matrix.scales.view(1, -1)
        out = torch._scaled_mm(
            x.codes, weight_codes, x.scales, weight_scales, self.bias, out_dtype=x.dtype, use_fast_accum=True
        )
        return PendingGate(out, activation) if gated else out


def make_quantized_linear(matrix: Quantized, bias: Tensor | None, scratch: Tensor) -> QuantizedLinear:
    """Packs the matrix, and grows `scratch` to the size that this layer needs."""
    packed = pack(matrix)
    may_dequantize = not packed.activations or packed.layout.num_groups > 1
    if may_dequantize and len(scratch) < matrix.codes.numel():
        scratch.resize_(matrix.codes.numel())
    order = None if matrix.order is None else torch.tensor(matrix.order[None], device=matrix.codes.device)
    return QuantizedLinear(matrix=packed, bias=bias, order=order, scratch=scratch)


def _can_use_scaled_mm(matrix: PackedMatrix, dtype: torch.dtype) -> bool:
    """With a scale for each row, BF16 is the only output type that every build of PyTorch offers."""
    is_aligned = matrix.layout.in_features % 16 == 0 and len(matrix.words) % 16 == 0
    return matrix.activations == "fp8" and matrix.layout.num_groups == 1 and is_aligned and dtype == torch.bfloat16


def dequantize(matrix: PackedMatrix, scratch: Tensor) -> Tensor:
    """Writes the weights into `scratch`, and returns them as [row, column]."""
    weight_rows = len(matrix.words)
    in_features = matrix.layout.in_features
    out = scratch[: weight_rows * in_features].view(weight_rows, in_features)
    grid = (ceil_div(weight_rows, _DEQUANTIZE_BLOCK_N), ceil_div(in_features, _DEQUANTIZE_BLOCK_K))
    _dequantize[grid](
        words=matrix.words,
        scales=matrix.scales,
        factors=matrix.factors,
        DECODE=matrix.decode,
        LAYOUT=matrix.layout,
        out=out,
        N=weight_rows,
        BLOCK_N=_DEQUANTIZE_BLOCK_N,
        BLOCK_K=_DEQUANTIZE_BLOCK_K,
    )
    return out


@triton.jit
def _dequantize(
    words: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor | None,
    DECODE: tl.constexpr,
    LAYOUT: tl.constexpr,
    out: tl.tensor,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)
    start = tl.program_id(1) * BLOCK_K
    weights = load_weights(words, scales, factors, DECODE, LAYOUT, tl.minimum(rows, N - 1), start, BLOCK_K)
    columns = start + tl.arange(0, BLOCK_K)[None, :]
    out_ptrs = out + rows[:, None] * LAYOUT.in_features + columns
    tl.store(out_ptrs, weights, (rows[:, None] < N) & (columns < LAYOUT.in_features))
