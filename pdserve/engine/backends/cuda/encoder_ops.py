"""The vision transformer's operations on an NVIDIA GPU: cuBLAS, PyTorch's FlashAttention, and two Triton kernels.

Items have every size, so nothing here compiles or plans for one.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch.nn import functional

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda import kernels
from pdserve.engine.backends.cuda.activation import apply_activation
from pdserve.engine.layers.activation import SILU
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.models.encoder import EncoderActivation
from pdserve.engine.models.patch_grid import WindowRun
from pdserve.engine.models.pixel_scaling import PixelScaling

_ROPE_BLOCK_HEADS = 16


class Rotation(NamedTuple):
    table: Tensor  # FP32 [position, cos|sin, dim / 4]
    positions: Tensor  # [patch, row|column]


class CudaEncoderOps:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype = dtype
        self._device = device
        # PyTorch would prefer cuDNN on Hopper, which stalls the step to build a plan for each new size.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def upload(self, array: NDArray[Any]) -> Tensor:
        dtype = getattr(torch, array.dtype.name)
        pinned = torch.empty(array.shape, dtype=dtype, pin_memory=self._device.type == "cuda")
        pinned.numpy()[...] = array
        return pinned.to(self._device, non_blocking=True)

    def empty(self, num_rows: int, width: int) -> Tensor:
        return torch.empty(num_rows, width, dtype=self._dtype, device=self._device)

    def take_rows(self, matrix: Tensor, rows: Tensor) -> Tensor:
        return matrix.index_select(0, rows)

    def put_rows(self, matrix: Tensor, rows: Tensor, values: Tensor) -> None:
        matrix.index_copy_(0, rows, values)

    def cut_patches(self, frames: NDArray[np.uint8], scaling: PixelScaling, *, size: int, depth: int) -> Tensor:
        _, height, width, channels = frames.shape
        factors, offsets = self.upload(np.array([scaling.factors, scaling.offsets], np.float32))
        values = torch.addcmul(offsets, self.upload(frames), factors).to(self._dtype)
        patches = values.view(-1, height // size, size, width // size, size, channels).expand(depth, -1, -1, -1, -1, -1)
        return patches.permute(1, 3, 5, 0, 2, 4).reshape(-1, channels * depth * size * size)

    def mix_rows(self, table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        return functional.embedding_bag(rows, table, mode="sum", per_sample_weights=weights).to(self._dtype)

    def add_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        return kernels.add_norm(x, residual, weight, eps, bias=bias)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: EncoderActivation | None) -> Tensor:
        if activation == "gelu_tanh" and bias is not None and x.is_cuda:
            # cuBLAS applies this GELU as it stores. On a CPU, PyTorch would apply the exact one.
            return torch._addmm_activation(bias, x, weight.T, use_gelu=True)
        out = functional.linear(x, weight, bias)
        match activation:
            case "swiglu":
                return apply_activation(out, SILU)
            case "quick_gelu":
                return out.mul_((out * 1.702).sigmoid_())
            case "gelu":
                return functional.gelu(out)
            case "gelu_tanh":
                return functional.gelu(out, approximate="tanh")
        return out

    def make_rotation(self, table: NDArray[np.float32], positions: NDArray[np.int64]) -> Rotation:
        return Rotation(self.upload(table), self.upload(positions))

    def attend(self, qkv: Tensor, rotation: Rotation | None, windows: list[WindowRun]) -> Tensor:
        if rotation:
            rotate_patches(qkv, rotation)
        outputs = []
        start = 0
        for num_windows, length in windows:
            end = start + num_windows * length
            q, k, v = qkv[start:end].unflatten(0, (num_windows, length)).permute(2, 0, 3, 1, 4)
            outputs.append(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(end - start, -1))
            start = end
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def rotate_patches(qkv: Tensor, rotation: Rotation) -> None:
    """Applies 2-D RoPE in place to q and k of [patch, q|k|v, head, dim]."""
    num_patches, _, num_heads, head_dim = qkv.shape
    _rotate_patches[(num_patches, ceil_div(2 * num_heads, _ROPE_BLOCK_HEADS))](
        qkv,
        rotation.table,
        rotation.positions,
        HEADS=num_heads,
        HEAD_DIM=head_dim,
        BLOCK_HEADS=_ROPE_BLOCK_HEADS,
        BLOCK_PAIRS=triton.next_power_of_2(head_dim // 2),
        num_warps=2,
    )


@triton.jit
def _rotate_patches(
    qkv: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    """Each program handles BLOCK_HEADS heads of one patch. The heads of k count on from those of q."""
    HALF: tl.constexpr = HEAD_DIM // 2
    QUARTER: tl.constexpr = HEAD_DIM // 4
    patch = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pairs = tl.arange(0, BLOCK_PAIRS)[None, :]
    row = tl.load(positions + 2 * patch)
    column = tl.load(positions + 2 * patch + 1)
    cos_ptrs = table + tl.where(pairs < QUARTER, row * HALF + pairs, column * HALF + pairs - QUARTER)
    cos = tl.load(cos_ptrs, mask=pairs < HALF)
    sin = tl.load(cos_ptrs + QUARTER, mask=pairs < HALF)

    mask = (heads < 2 * HEADS) & (pairs < HALF)
    low_ptrs = qkv + (patch * 3 * HEADS + heads) * HEAD_DIM + pairs
    low = tl.load(low_ptrs, mask=mask).to(tl.float32)
    high = tl.load(low_ptrs + HALF, mask=mask).to(tl.float32)
    tl.store(low_ptrs, low * cos - high * sin, mask=mask)
    tl.store(low_ptrs + HALF, high * cos + low * sin, mask=mask)
