"""Sampling on the device, in one kernel and with no sort. It computes what `backends/sampling.py` defines."""

import torch
import triton
import triton.language as tl

from pdengine.model.decoder import Tensor

# A row of `parameters`, as 32-bit words: 1 / temperature (0 for greedy), top_p, top_k, min_p, and the noise key.
PARAMETER_FORMAT = "<ffifQ"
PARAMETER_WORDS = 6
_BLOCK = 8192


@triton.jit
def _mix32(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _gumbel(tokens: tl.tensor, key_low: tl.tensor, key_high: tl.tensor) -> tl.tensor:
    bits = _mix32(_mix32(tokens.to(tl.uint32) ^ key_low) + key_high)
    return -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * 1.1920928955078125e-07))


@triton.jit
def load_logits(row: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    logits = tl.load(row + tokens, tokens < VOCAB, float("-inf")).to(tl.float32)
    return tl.where(logits == logits, logits, float("-inf"))  # A NaN must not yield an id outside the vocabulary.


@triton.jit
def _best(
    row: tl.tensor,
    above: tl.tensor,
    top: tl.tensor,
    inverse_temperature: tl.tensor,
    key_low: tl.tensor,
    key_high: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    NOISY: tl.constexpr,
) -> tl.tensor:
    """The lowest id with the best score, among tokens whose logit is greater than `above`."""
    best = tl.full([BLOCK], float("-inf"), tl.float32)
    winners = tl.zeros([BLOCK], tl.int32)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        score = load_logits(row, tokens, VOCAB)
        if NOISY:
            noisy = (score - top) * inverse_temperature + _gumbel(tokens, key_low, key_high)
            score = tl.where(score > above, noisy, float("-inf"))
        winners = tl.where(score > best, tokens, winners)
        best = tl.maximum(score, best)
    return tl.min(tl.where(best == tl.max(best), winners, VOCAB - 1))


@triton.jit
def _mass_above(
    row: tl.tensor,
    above: tl.tensor,
    top: tl.tensor,
    inverse_temperature: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    mass = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB, BLOCK):
        logits = load_logits(row, start + tl.arange(0, BLOCK), VOCAB)
        mass += tl.where(logits > above, tl.exp((logits - top) * inverse_temperature), 0.0)
    return tl.sum(mass)


@triton.jit
def _unrank(rank: tl.tensor) -> tl.tensor:
    """Maps unsigned integers onto floats, keeping their order."""
    return tl.where(rank >> 31 == 1, rank ^ 0x80000000, rank ^ 0xFFFFFFFF).to(tl.float32, bitcast=True)


@triton.jit
def _just_below_kth(
    row: tl.tensor, k: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """A value that the k largest logits and their equals exceed, and no other. Found a bit at a time."""
    rank = tl.zeros([], tl.uint32)
    for bit in range(BITS):
        trial = rank | (tl.full([], 0x80000000, tl.uint32) >> bit).to(tl.uint32)
        threshold = _unrank(trial)
        count = tl.zeros([BLOCK], tl.int32)
        for start in range(0, VOCAB, BLOCK):
            count += (load_logits(row, start + tl.arange(0, BLOCK), VOCAB) >= threshold).to(tl.int32)
        rank = tl.where(tl.sum(count) >= k, trial, rank)
    # Just below +0 lies -0, which compares equal to it.
    return tl.where(rank == 0x80000000, -1e-37, _unrank(rank - 1))


@triton.jit
def _sample(
    logits: tl.tensor,
    parameters: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    row = logits + tl.program_id(0).to(tl.int64) * VOCAB
    words = parameters + tl.program_id(0) * 6
    inverse_temperature = tl.load(words).to(tl.float32, bitcast=True)
    token = _best(row, 0.0, 0.0, 0.0, 0, 0, VOCAB, BLOCK, False)
    if inverse_temperature > 0:
        top_p, top_k = tl.load(words + 1).to(tl.float32, bitcast=True), tl.load(words + 2)
        key_low, key_high = (
            tl.load(words + 4).to(tl.uint32, bitcast=True),
            tl.load(words + 5).to(tl.uint32, bitcast=True),
        )
        top = tl.load(row + token).to(tl.float32)
        above = tl.full([], float("-inf"), tl.float32)
        if top_k > 0:
            above = _just_below_kth(row, top_k, VOCAB, BLOCK, BITS)
            above = tl.where(above == above, above, float("-inf"))
        min_p = tl.load(words + 3).to(tl.float32, bitcast=True)
        if min_p > 0:
            lowest = top + tl.log(min_p) / inverse_temperature
            above = tl.maximum(above, lowest - tl.abs(lowest) * 2.4e-7 - 1e-30)  # just below, so that equals stay
        token = _best(row, above, top, inverse_temperature, key_low, key_high, VOCAB, BLOCK, True)
        if top_p < 1:
            # A winner outside the nucleus rules out every token that is no likelier. The first winner inside
            # it is therefore the nucleus's own, after 1 / top_p rounds at most on average.
            nucleus = top_p * _mass_above(row, above, top, inverse_temperature, VOCAB, BLOCK)
            above = tl.load(row + token).to(tl.float32)
            while (_mass_above(row, above, top, inverse_temperature, VOCAB, BLOCK) >= nucleus) & (nucleus > 0):
                token = _best(row, above, top, inverse_temperature, key_low, key_high, VOCAB, BLOCK, True)
                above = tl.load(row + token).to(tl.float32)
    tl.store(out + tl.program_id(0), token)


def sample(logits: Tensor, parameters: Tensor, out: Tensor) -> None:
    """Writes a token for each row of `logits` into `out`."""
    rows, vocab = logits.shape
    # The leading bits of an FP32 that the logits' own type can fill.
    bits = 16 if logits.dtype == torch.bfloat16 else 19 if logits.dtype == torch.float16 else 32
    _sample[(rows,)](logits, parameters, out, vocab, min(_BLOCK, triton.next_power_of_2(vocab)), bits, num_warps=16)
