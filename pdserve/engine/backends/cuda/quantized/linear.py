"""A quantized linear layer: which product takes how many tokens."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda import kernels
from pdserve.engine.backends.cuda.linear import Norm, Ungated, apply_linear
from pdserve.engine.backends.cuda.quantized.packed import Packed, load_weights, pack
from pdserve.engine.backends.cuda.quantized.product import product
from pdserve.engine.backends.cuda.quantized.rounding import Rounded, reorder, round_inputs
from pdserve.engine.backends.cuda.quantized.vector import matrix_vector
from pdserve.engine.models.decoder import Tensor
from pdserve.engine.quantization.matrix import Quantized

_MOST_DECODED_TOKENS = 256  # For more, writing the matrix out in 16 bits for cuBLAS costs less.
_MOST_OWN_FP8_TOKENS = 128


@dataclass(frozen=True, slots=True)
class QuantizedLinear:
    matrix: Packed
    bias: Tensor | None
    order: Tensor | None  # [1, column]
    scratch: Tensor  # for the matrix in 16 bits. All layers and graphs share it, so capturing takes no more memory.

    def apply(self, x: Tensor | Ungated, *, gated: bool) -> Tensor | Ungated:
        if self._rounds(len(x.halves if isinstance(x, Ungated) else x)):
            return self._rounded(round_inputs(x, self.matrix), gated)
        x = Ungated.settle(x)
        if self.order is not None:
            x = reorder(x, self.order)
        if len(x) == 1:
            return matrix_vector(x, self.matrix, self.bias, None, gated=gated)
        if len(x) <= _MOST_DECODED_TOKENS:
            return product(x, self.matrix, self.bias, gated=gated)
        return apply_linear(x, (expand(self.matrix, self.scratch), self.bias), gated=gated)

    def apply_to_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, *, gated: bool
    ) -> tuple[Tensor | Ungated, Tensor]:
        if self.order is not None or (len(x) > 1 and not self._rounds(len(x))):
            x, total = kernels.add_norm(x, residual, weight, eps)
            return self.apply(x, gated=gated), total
        norm = Norm(residual, weight, eps, torch.empty_like(x))
        if len(x) == 1:
            return matrix_vector(x, self.matrix, self.bias, norm, gated=gated), norm.total
        return self._rounded(round_inputs(x, self.matrix, norm), gated), norm.total

    def _rounds(self, tokens: int) -> bool:
        """Scales for groups cost each sum a multiply-add, which with many tokens is slower than 16 bits."""
        matrix = self.matrix
        return bool(matrix.activations) and tokens > 1 and (matrix.form.groups == 1 or tokens <= _MOST_DECODED_TOKENS)

    def _rounded(self, x: Rounded, gated: bool) -> Tensor | Ungated:
        matrix = self.matrix
        tokens = len(x.codes)
        if tokens <= _MOST_OWN_FP8_TOKENS or not _suits_scaled_mm(matrix, x.dtype):
            return product(x, matrix, self.bias, gated=gated)
        codes = matrix.words.view(x.codes.dtype).T
        scales = matrix.scales.view(1, -1)
        out = torch._scaled_mm(x.codes, codes, x.scales, scales, self.bias, out_dtype=x.dtype, use_fast_accum=True)
        return Ungated(out) if gated else out


def make_quantized_linear(matrix: Quantized, bias: Tensor | None, scratch: Tensor) -> QuantizedLinear:
    """Grows `scratch` to what the layer needs."""
    packed = pack(matrix)
    if (not packed.activations or packed.form.groups > 1) and len(scratch) < matrix.codes.numel():
        scratch.resize_(matrix.codes.numel())
    order = None if matrix.order is None else torch.tensor(matrix.order[None], device=matrix.codes.device)
    return QuantizedLinear(packed, bias, order, scratch)


def _suits_scaled_mm(matrix: Packed, dtype: torch.dtype) -> bool:
    """With a scale for each row, only BF16 results are offered by every build of PyTorch."""
    aligned = matrix.form.inputs % 16 == len(matrix.words) % 16 == 0
    return matrix.activations == "fp8" and matrix.form.groups == 1 and aligned and dtype == torch.bfloat16


def expand(matrix: Packed, scratch: Tensor) -> Tensor:
    """-> [row, column]"""
    out = scratch[: len(matrix.words) * matrix.form.inputs].view(len(matrix.words), -1)
    rows = 16
    block = 512
    _expand[(ceil_div(len(out), rows), ceil_div(out.shape[1], block))](*matrix.arguments, out, len(out), rows, block)
    return out


@triton.jit
def _expand(
    words: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor | None,
    DECODE: tl.constexpr,
    FORM: tl.constexpr,
    out: tl.tensor,
    COUNT: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    start = tl.program_id(1) * BLOCK
    weights = load_weights(words, scales, factors, DECODE, FORM, tl.minimum(rows, COUNT - 1), start, BLOCK)
    columns = start + tl.arange(0, BLOCK)[None, :]
    tl.store(out + rows[:, None] * FORM.inputs + columns, weights, (rows[:, None] < COUNT) & (columns < FORM.inputs))
