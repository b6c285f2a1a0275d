"""A persistent GEMM with a fused activation, for many tokens on Hopper. Gate and up never leave the registers."""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda.activation import activate
from pdserve.engine.backends.cuda.kernels import num_sms
from pdserve.engine.layers.activation import SILU, Activation
from pdserve.engine.layers.ops import Tensor

_BLOCK_M = 128
_BLOCK_N = 128
_BLOCK_K = 64
# This many tiles of tokens use the same weights one after another, while those weights are in the L2 cache.
_GROUP_M = 8
# With fewer tiles for each SM, too many SMs are idle in the last wave.
_MIN_WAVES = 5


def is_suitable(x: Tensor, weight: Tensor) -> bool:
    """Whether this kernel can run, and is faster than cuBLAS followed by a kernel for the gate."""
    # TMA copies only rows whose length is a multiple of 16 bytes.
    is_aligned = weight.shape[1] % 8 == 0 and len(weight) % 16 == 0
    if not is_aligned or not is_hopper(x.device):
        return False
    return _num_tiles(x, weight) >= _MIN_WAVES * num_sms(x.device)


def multiply(x: Tensor, weight: Tensor, activation: Activation = SILU) -> Tensor:
    """`x` is [token, in]. `weight` is [2 * out, in], with the gate's rows first."""
    out_features = len(weight) // 2
    in_features = weight.shape[1]
    out = x.new_empty(len(x), out_features)
    num_programs = min(_num_tiles(x, weight), num_sms(x.device))
    _gated_gemm[(num_programs,)](
        x=TensorDescriptor.from_tensor(x, [_BLOCK_M, _BLOCK_K]),
        weight=TensorDescriptor.from_tensor(weight.view(2, out_features, in_features), [2, _BLOCK_N, _BLOCK_K]),
        out=TensorDescriptor.from_tensor(out, [_BLOCK_M, _BLOCK_N]),
        num_tokens=len(x),
        N=out_features,
        K=in_features,
        ACTIVATION=activation,
        BLOCK_M=_BLOCK_M,
        BLOCK_N=_BLOCK_N,
        BLOCK_K=_BLOCK_K,
        GROUP_M=_GROUP_M,
        num_warps=8,
        num_stages=3,
    )
    return out


def _num_tiles(x: Tensor, weight: Tensor) -> int:
    return ceil_div(len(x), _BLOCK_M) * ceil_div(len(weight), 2 * _BLOCK_N)


@cache
def is_hopper(device: torch.device) -> bool:
    if device.type == "cpu":
        return False
    major, _ = torch.cuda.get_device_capability(device)
    return bool(major == 9)


@triton.jit(do_not_specialize=["num_tokens"])
def _gated_gemm(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    num_tokens: int,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> None:
    """Each program stays on its SM and computes tile after tile. Descriptors read zeros past a tensor's edge."""
    tiles_m = tl.cdiv(num_tokens, BLOCK_M)
    tiles_n = tl.cdiv(N, BLOCK_N)
    for tile in range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0)):
        first_tile_m = tile // (GROUP_M * tiles_n) * GROUP_M
        tile_in_group = tile % (GROUP_M * tiles_n)
        group_size_m = tl.minimum(tiles_m - first_tile_m, GROUP_M)
        start_m = (first_tile_m + tile_in_group % group_size_m) * BLOCK_M
        start_n = tile_in_group // group_size_m * BLOCK_N
        accumulator = tl.zeros([BLOCK_M, 2 * BLOCK_N], tl.float32)
        for start_k in range(0, K, BLOCK_K):
            x_tile = x.load([start_m, start_k])
            weight_tile = weight.load([0, start_n, start_k]).reshape(2 * BLOCK_N, BLOCK_K)
            accumulator = tl.dot(x_tile, weight_tile.T, accumulator)
        gate_and_up = tl.permute(tl.reshape(accumulator, [BLOCK_M, 2, BLOCK_N]), 0, 2, 1)
        gate, up = tl.split(gate_and_up)
        out.store([start_m, start_n], activate(gate, up, ACTIVATION).to(out.dtype))
