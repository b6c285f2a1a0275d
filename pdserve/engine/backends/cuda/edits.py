"""Applies edits on the device, as `backends/outcome.py` defines them."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from pdserve.engine.backends.step_output import LogitsEdits
from pdserve.engine.models.decoder import Tensor

# The table starts with these words for each edit: its row of logits, the offset of its mask (0 for none), and the
# offset and number of its adjustments.
_HEADER_WORDS = 4
_BLOCK = 4096


@triton.jit
def _copy_allowed(
    logits: tl.tensor, table: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    header = table + tl.program_id(0) * 4
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = tl.load(header + 1)
    words = tl.load(table + mask + tokens // 32, (tokens < VOCAB) & (mask > 0), -1)
    values = tl.load(logits + tl.load(header).to(tl.int64) * VOCAB + tokens, tokens < VOCAB).to(tl.float32)
    values = tl.where((words >> (tokens % 32)) & 1 == 1, values, float("-inf"))
    tl.store(out + tl.program_id(0).to(tl.int64) * VOCAB + tokens, values, tokens < VOCAB)


@triton.jit
def _adjust(table: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> None:
    header = table + tl.program_id(0) * 4
    row = out + tl.program_id(0).to(tl.int64) * VOCAB
    count = tl.load(header + 3)
    start = tl.zeros([], tl.int32)
    while start < count:
        numbers = start + tl.arange(0, BLOCK)
        words = table + tl.load(header + 2) + numbers * 4
        present = numbers < count
        places = row + tl.load(words, present, 0)
        biased = tl.load(places, present, 0.0) + tl.load(words + 1, present, 0).to(tl.float32, bitcast=True)
        repetition = tl.load(words + 2, present, 0x3F800000).to(tl.float32, bitcast=True)
        penalty = tl.load(words + 3, present, 0).to(tl.float32, bitcast=True)
        tl.store(places, tl.where(biased > 0, biased / repetition, biased * repetition) - penalty, present)
        start += BLOCK


def upload(parts: Sequence[NDArray[np.int32]], like: Tensor) -> Tensor:
    """Joins vectors on the device of `like`, without waiting for it. PyTorch keeps the pinned memory until the copy."""
    pinned = torch.empty(sum(map(len, parts)), dtype=torch.int32, pin_memory=like.is_cuda)
    np.concatenate(parts, out=pinned.numpy())
    return pinned.to(like.device, non_blocking=True)


def apply_edits(logits: Tensor, edits: LogitsEdits) -> tuple[Tensor, Tensor]:
    """Returns the numbers of the edited rows, and edited copies: in FP32, since BF16 would lose a small penalty."""
    headers = []
    parts = []
    offset = len(edits) * _HEADER_WORDS
    for row, edit in edits.items():
        parts.append(adjustments := edit.adjustments.view(np.int32))
        headers += [row, 0 if edit.allowed is None else offset + len(adjustments), offset, len(edit.adjustments)]
        offset += len(adjustments)
        if edit.allowed is not None:
            parts.append(edit.allowed.view(np.int32))
            offset += len(edit.allowed)
    table = upload([np.array(headers, np.int32), *parts], logits)
    vocab = logits.shape[1]
    edited = torch.empty(len(edits), vocab, dtype=torch.float32, device=logits.device)
    _copy_allowed[(len(edits), triton.cdiv(vocab, _BLOCK))](logits, table, edited, vocab, _BLOCK)
    _adjust[(len(edits),)](table, edited, vocab, 1024)
    return table[: len(headers) : _HEADER_WORDS], edited
