"""Logprobs on the device, as `backends/outcome.py` defines them. Only the few numbers asked for reach the host."""

import numpy as np
import torch
import triton
import triton.language as tl

from pdserve.common.sampling import MAX_TOP_LOGPROBS, MIN_LOGPROB, Logprobs
from pdserve.engine.backends.cuda.sampler import load_logits
from pdserve.engine.models.decoder import Tensor

SKIP = -1  # in place of a number of likeliest tokens
_BLOCK = 8192


@triton.jit
def _next_likeliest(
    row: tl.tensor, last_logit: tl.tensor, last_token: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The token after `last_token`, in the order of falling logit and then rising id."""
    best = tl.full([BLOCK], float("-inf"), tl.float32)
    winners = tl.zeros([BLOCK], tl.int32)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        logits = load_logits(row, tokens, VOCAB)
        wins = (logits > best) & ((logits < last_logit) | ((logits == last_logit) & (tokens > last_token)))
        winners = tl.where(wins, tokens, winners)
        best = tl.where(wins, logits, best)
    return tl.min(tl.where(best == tl.max(best), winners, VOCAB - 1))


@triton.jit
def _score(
    logits: tl.tensor,
    tokens: tl.tensor,
    tops: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """Writes pairs of words: the token's rank and logprob, then the id and logprob of each of the likeliest."""
    top = tl.load(tops + tl.program_id(0))
    if top >= 0:
        row = logits + tl.program_id(0).to(tl.int64) * VOCAB
        pairs = out + tl.program_id(0) * PAIRS * 2
        own = load_logits(row, tl.load(tokens + tl.program_id(0)), VOCAB)
        token = _next_likeliest(row, float("inf"), -1, VOCAB, BLOCK)
        highest = load_logits(row, token, VOCAB)
        mass = tl.zeros([BLOCK], tl.float32)
        likelier = tl.zeros([BLOCK], tl.int32)
        for start in range(0, VOCAB, BLOCK):
            values = load_logits(row, start + tl.arange(0, BLOCK), VOCAB)
            mass += tl.exp(values - highest)
            likelier += (values > own).to(tl.int32)
        log_mass = tl.log(tl.sum(mass))
        tl.store(pairs, tl.sum(likelier) + 1)
        tl.store(pairs + 1, (own - highest - log_mass).to(tl.int32, bitcast=True))
        place = tl.full([], 1, tl.int32)
        while place <= top:
            logit = load_logits(row, token, VOCAB)
            tl.store(pairs + place * 2, token)
            tl.store(pairs + place * 2 + 1, (logit - highest - log_mass).to(tl.int32, bitcast=True))
            if place < top:
                token = _next_likeliest(row, logit, token, VOCAB, BLOCK)
            place += 1


def score(logits: Tensor, tokens: Tensor, tops: Tensor) -> Tensor:
    """For each row: scores its token, and names as many of the likeliest as `tops` says. -> [row, pair, 2]"""
    (rows, vocab) = logits.shape
    pairs = 1 + MAX_TOP_LOGPROBS
    out = torch.zeros(rows, pairs, 2, dtype=torch.int32, device=logits.device)
    _score[(rows,)](logits, tokens, tops, out, vocab, min(_BLOCK, triton.next_power_of_2(vocab)), pairs, num_warps=16)
    return out


def read_scores(scored: Tensor, tops: list[int]) -> list[Logprobs]:
    """Takes the result of `score`, on the host. Rows that were skipped are left out."""
    words = scored.numpy()[:, : 1 + max(tops)]
    numbers = words[..., 0].tolist()
    logprobs = np.fmax(words.view(np.float32)[..., 1], MIN_LOGPROB).tolist()
    return [
        Logprobs(values[0], ids[0], ids[1 : 1 + top], values[1 : 1 + top])
        for ids, values, top in zip(numbers, logprobs, tops, strict=True)
        if top != SKIP
    ]
