"""Applies logits edits on the device: token masks, biases and penalties. `backends/step_output.py` defines them.

All of a step's edits are uploaded as one table of 32-bit words. It starts with a header for each edit, which holds:

0. the row of logits that it edits;
1. the offset of its token bitmask in the table, or 0 if it has none;
2. the offset of its adjustments;
3. the number of its adjustments.

An adjustment is four words too: the token, its bias, its repetition penalty, and the penalty that is subtracted.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.step_output import LogitsEdits
from pdserve.engine.layers.ops import Tensor

_HEADER_WORDS = 4
_COPY_BLOCK = 4096
_ADJUST_BLOCK = 1024


def upload(parts: Sequence[NDArray[np.int32]], like: Tensor) -> Tensor:
    """Concatenates vectors and copies them to the device of `like`, without waiting for the device.

    PyTorch keeps the pinned memory alive until the copy has run.
    """
    pinned = torch.empty(sum(map(len, parts)), dtype=torch.int32, pin_memory=like.is_cuda)
    np.concatenate(parts, out=pinned.numpy())
    return pinned.to(like.device, non_blocking=True)


def apply_edits(logits: Tensor, edits: LogitsEdits) -> tuple[Tensor, Tensor]:
    """Returns the indices of the edited rows, and edited copies of those rows.

    The copies are in FP32, because BF16 would lose a small penalty.
    """
    headers: list[int] = []
    payloads = []
    offset = len(edits) * _HEADER_WORDS
    for row, edit in edits.items():
        adjustments_offset = offset
        adjustment_words = edit.adjustments.view(np.int32)
        payloads.append(adjustment_words)
        offset += len(adjustment_words)
        bitmask_offset = 0
        if edit.allowed is not None:
            bitmask_offset = offset
            payloads.append(edit.allowed.view(np.int32))
            offset += len(edit.allowed)
        headers += [row, bitmask_offset, adjustments_offset, len(edit.adjustments)]
    table = upload([np.array(headers, np.int32), *payloads], logits)

    vocab_size = logits.shape[1]
    edited = torch.empty(len(edits), vocab_size, dtype=torch.float32, device=logits.device)
    copy_grid = (len(edits), ceil_div(vocab_size, _COPY_BLOCK))
    _copy_allowed[copy_grid](logits, table, edited, VOCAB=vocab_size, BLOCK=_COPY_BLOCK)
    _adjust[(len(edits),)](table, edited, VOCAB=vocab_size, BLOCK=_ADJUST_BLOCK)
    edited_rows = table[: len(headers) : _HEADER_WORDS]
    return edited_rows, edited


@triton.jit
def _copy_allowed(
    logits: tl.tensor, table: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Copies each edited row to `out`, with -inf for the tokens that its bitmask forbids."""
    header = table + tl.program_id(0) * 4
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    bitmask_offset = tl.load(header + 1)
    bitmask = tl.load(table + bitmask_offset + tokens // 32, (tokens < VOCAB) & (bitmask_offset > 0), other=-1)
    row = tl.load(header).to(tl.int64)
    values = tl.load(logits + row * VOCAB + tokens, tokens < VOCAB).to(tl.float32)
    is_allowed = ((bitmask >> (tokens % 32)) & 1) == 1
    values = tl.where(is_allowed, values, float("-inf"))
    tl.store(out + tl.program_id(0).to(tl.int64) * VOCAB + tokens, values, tokens < VOCAB)


@triton.jit
def _adjust(table: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Applies each edit's biases and penalties to its row of `out`, in place."""
    header = table + tl.program_id(0) * 4
    row_ptr = out + tl.program_id(0).to(tl.int64) * VOCAB
    num_adjustments = tl.load(header + 3)
    start = tl.zeros([], tl.int32)
    while start < num_adjustments:
        indices = start + tl.arange(0, BLOCK)
        adjustments = table + tl.load(header + 2) + indices * 4
        mask = indices < num_adjustments
        logit_ptrs = row_ptr + tl.load(adjustments, mask=mask, other=0)
        logits = tl.load(logit_ptrs, mask=mask, other=0.0)
        bias = tl.load(adjustments + 1, mask=mask, other=0).to(tl.float32, bitcast=True)
        biased = logits + bias
        # 0x3F800000 is the bits of 1.0.
        repetition = tl.load(adjustments + 2, mask=mask, other=0x3F800000).to(tl.float32, bitcast=True)
        penalty = tl.load(adjustments + 3, mask=mask, other=0).to(tl.float32, bitcast=True)
        penalized = tl.where(biased > 0, biased / repetition, biased * repetition) - penalty
        tl.store(logit_ptrs, penalized, mask=mask)
        start += BLOCK
