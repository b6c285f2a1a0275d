"""Computes logprobs on the device, as `backends/step_output.py` defines them.

Only the few numbers that were asked for are copied to the host.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from pdserve.common.sampling import MAX_TOP_LOGPROBS, MIN_LOGPROB, Logprobs
from pdserve.engine.backends.cuda.sampler import load_logits
from pdserve.engine.layers.ops import Tensor

# A row that has this in place of its number of top logprobs gets no logprobs at all.
SKIP = -1
_MAX_BLOCK = 8192


def score(logits: Tensor, tokens: Tensor, tops: Tensor) -> Tensor:
    """For each row, finds the logprob of `tokens[row]` and the `tops[row]` likeliest tokens.

    Returns int32 [row, entry, 2]. Entry 0 is the token's rank and its logprob's bits. Each further entry is the id and
    the logprob's bits of one of the likeliest tokens.
    """
    num_rows, vocab_size = logits.shape
    num_entries = 1 + MAX_TOP_LOGPROBS
    out = torch.zeros(num_rows, num_entries, 2, dtype=torch.int32, device=logits.device)
    block = min(_MAX_BLOCK, triton.next_power_of_2(vocab_size))
    _score[(num_rows,)](logits, tokens, tops, out, VOCAB=vocab_size, BLOCK=block, ENTRIES=num_entries, num_warps=16)
    return out


def read_scores(scored: Tensor, tops: list[int]) -> list[Logprobs]:
    """Decodes the result of `score` once it is on the host. Rows that were skipped are left out."""
    entries = scored.numpy()[:, : 1 + max(tops)]
    integer_rows = entries[..., 0].tolist()
    logprob_rows = np.fmax(entries.view(np.float32)[..., 1], MIN_LOGPROB).tolist()
    results = []
    for integers, logprobs, num_top in zip(integer_rows, logprob_rows, tops, strict=True):
        if num_top != SKIP:
            rank = integers[0]
            top_tokens = integers[1 : 1 + num_top]
            top_logprobs = logprobs[1 : 1 + num_top]
            results.append(Logprobs(logprobs[0], rank, top_tokens, top_logprobs))
    return results


@triton.jit
def _next_likeliest(
    row_ptr: tl.tensor, last_logit: tl.tensor, last_token: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Returns the token that follows `last_token` when tokens are sorted by falling logit, and then by rising id."""
    best_logits = tl.full([BLOCK], float("-inf"), tl.float32)
    best_tokens = tl.zeros([BLOCK], tl.int32)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        logits = load_logits(row_ptr, tokens, VOCAB)
        is_better = logits > best_logits
        comes_later = (logits < last_logit) | ((logits == last_logit) & (tokens > last_token))
        wins = is_better & comes_later
        best_tokens = tl.where(wins, tokens, best_tokens)
        best_logits = tl.where(wins, logits, best_logits)
    return tl.min(tl.where(best_logits == tl.max(best_logits), best_tokens, VOCAB - 1))


@triton.jit
def _score(
    logits: tl.tensor,
    tokens: tl.tensor,
    tops: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    num_top = tl.load(tops + tl.program_id(0))
    if num_top >= 0:
        row_ptr = logits + tl.program_id(0).to(tl.int64) * VOCAB
        entries = out + tl.program_id(0) * ENTRIES * 2
        scored_logit = load_logits(row_ptr, tl.load(tokens + tl.program_id(0)), VOCAB)
        top_token = _next_likeliest(row_ptr, float("inf"), -1, VOCAB, BLOCK)
        max_logit = load_logits(row_ptr, top_token, VOCAB)

        sum_exp = tl.zeros([BLOCK], tl.float32)
        num_likelier = tl.zeros([BLOCK], tl.int32)
        for start in range(0, VOCAB, BLOCK):
            values = load_logits(row_ptr, start + tl.arange(0, BLOCK), VOCAB)
            sum_exp += tl.exp(values - max_logit)
            num_likelier += (values > scored_logit).to(tl.int32)
        log_sum_exp = tl.log(tl.sum(sum_exp))
        rank = tl.sum(num_likelier) + 1
        tl.store(entries, rank)
        tl.store(entries + 1, (scored_logit - max_logit - log_sum_exp).to(tl.int32, bitcast=True))

        entry = tl.full([], 1, tl.int32)
        while entry <= num_top:
            logit = load_logits(row_ptr, top_token, VOCAB)
            tl.store(entries + entry * 2, top_token)
            tl.store(entries + entry * 2 + 1, (logit - max_logit - log_sum_exp).to(tl.int32, bitcast=True))
            if entry < num_top:
                top_token = _next_likeliest(row_ptr, logit, top_token, VOCAB, BLOCK)
            entry += 1
