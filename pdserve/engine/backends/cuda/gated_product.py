"""A gated layer's product for many tokens, on Hopper. Gate and up meet in registers, and never reach memory."""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda.kernels import num_sms
from pdserve.engine.models.decoder import Tensor

# of a tile
_TOKENS = 128
_OUTPUTS = 128
_STEP = 64
_BAND = 8  # tiles of tokens that take the same weights in turn, while those are in the cache
_LEAST_ROUNDS = 5  # With fewer tiles for each processor, too many idle in the last round.


def suits(x: Tensor, weight: Tensor) -> bool:
    """Whether it beats cuBLAS and a kernel for the gate. The copy engine takes rows of whole 16 bytes."""
    if weight.shape[1] % 8 or len(weight) % 16 or not _is_hopper(x.device):
        return False
    return _count_tiles(x, weight) >= _LEAST_ROUNDS * num_sms(x.device)


def multiply(x: Tensor, weight: Tensor) -> Tensor:
    """[token, in] times [gate|up * out, in] -> silu(gate) * up"""
    outputs = len(weight) // 2
    inputs = weight.shape[1]
    out = x.new_empty(len(x), outputs)
    _gated_product[(min(_count_tiles(x, weight), num_sms(x.device)),)](
        TensorDescriptor.from_tensor(x, [_TOKENS, _STEP]),
        TensorDescriptor.from_tensor(weight.view(2, outputs, inputs), [2, _OUTPUTS, _STEP]),
        TensorDescriptor.from_tensor(out, [_TOKENS, _OUTPUTS]),
        len(x),
        outputs,
        inputs,
        _TOKENS,
        _OUTPUTS,
        _STEP,
        _BAND,
        num_warps=8,
        num_stages=3,
    )
    return out


def _count_tiles(x: Tensor, weight: Tensor) -> int:
    return ceil_div(len(x), _TOKENS) * ceil_div(len(weight), 2 * _OUTPUTS)


@cache
def _is_hopper(device: torch.device) -> bool:
    return bool(device.type != "cpu") and int(torch.cuda.get_device_capability(device)[0]) == 9


@triton.jit(do_not_specialize=["tokens"])
def _gated_product(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    tokens: int,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    """A program stays on its processor, and takes tile after tile. Past an edge, descriptors read zeros."""
    down = tl.cdiv(tokens, TOKENS)
    across = tl.cdiv(OUT, OUTPUTS)
    for tile in range(tl.program_id(0), down * across, tl.num_programs(0)):
        first = tile // (BAND * across) * BAND
        place = tile % (BAND * across)
        height = tl.minimum(down - first, BAND)
        token = (first + place % height) * TOKENS
        output = place // height * OUTPUTS
        sums = tl.zeros([TOKENS, 2 * OUTPUTS], tl.float32)
        for start in range(0, IN, STEP):
            sums = tl.dot(x.load([token, start]), weight.load([0, output, start]).reshape(2 * OUTPUTS, STEP).T, sums)
        gate, up = tl.split(tl.permute(tl.reshape(sums, [TOKENS, 2, OUTPUTS]), 0, 2, 1))
        out.store([token, output], (gate * tl.sigmoid(gate) * up).to(out.dtype))
