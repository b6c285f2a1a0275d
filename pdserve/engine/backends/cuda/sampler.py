"""Sampling on the device, with no sort. It computes what `backends/sampling.py` defines.

One kernel surveys each *span* of a row's logits, all at once. A second, with a program for each row, picks among the
spans' winners, and goes back to a span only if a filter has ruled its winner out.
"""

import torch
import triton
import triton.language as tl

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda.overlap import await_inputs, overlaps
from pdserve.engine.models.decoder import Tensor

# A row of `parameters`, as 32-bit words: 1 / temperature (0 for greedy), top_p, top_k, min_p, and the noise key.
PARAMETER_FORMAT = "<ffifQ"
PARAMETER_WORDS = 6
_SPAN = 4096
_BLOCK = 16384
_FINDINGS = 6  # of a span: its top logit, that token, its mass, and its winner's score, token and logit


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
def _first_best(values: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, ids, 1 << 24))


@triton.jit
def _pick(values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(chosen, values, float("-inf")))


@triton.jit
def _race(
    logits: tl.tensor, tokens: tl.tensor, above: tl.tensor, top: tl.tensor, words: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The best noisy score among logits greater than `above`, with its token and logit. -inf if there is none."""
    key_low = tl.load(words + 4).to(tl.uint32, bitcast=True)
    key_high = tl.load(words + 5).to(tl.uint32, bitcast=True)
    scores = (logits - top) * tl.load(words).to(tl.float32, bitcast=True) + _gumbel(tokens, key_low, key_high)
    score, token = _first_best(tl.where((logits > above) & (scores == scores), scores, float("-inf")), tokens)
    return score, token.to(tl.float32), _pick(logits, tokens == token)


@triton.jit
def _survey(
    logits: tl.tensor, parameters: tl.tensor, findings: tl.tensor, VOCAB: tl.constexpr, SPAN: tl.constexpr
) -> None:
    """A span's mass and score are relative to its own top logit."""
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    span = tl.program_id(1)
    words = parameters + row * 6
    found = findings + (row * tl.cdiv(VOCAB, SPAN) + span) * 6
    tokens = span * SPAN + tl.arange(0, SPAN)
    values = load_logits(logits + row * VOCAB, tokens, VOCAB)
    top, token = _first_best(values, tokens)
    tl.store(found, top)
    tl.store(found + 1, token.to(tl.float32))
    inverse_temperature = tl.load(words).to(tl.float32, bitcast=True)
    if inverse_temperature > 0:
        score, winner, logit = _race(values, tokens, float("-inf"), top, words)
        tl.store(found + 2, tl.sum(tl.exp((values - top) * inverse_temperature)))
        tl.store(found + 3, score)
        tl.store(found + 4, winner)
        tl.store(found + 5, logit)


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
    row: tl.tensor, tops: tl.tensor, k: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """A value that the k largest logits and their equals exceed, and no other. Found a bit at a time."""
    rank = tl.zeros([], tl.uint32)
    for bit in range(BITS):
        trial = rank | (tl.full([], 0x80000000, tl.uint32) >> bit).to(tl.uint32)
        threshold = _unrank(trial)
        count = tl.sum((tops >= threshold).to(tl.int32))
        if (count > 0) & (count < k):  # Otherwise the spans' `tops` settle it.
            counts = tl.zeros([BLOCK], tl.int32)
            for start in range(0, VOCAB, BLOCK):
                counts += (load_logits(row, start + tl.arange(0, BLOCK), VOCAB) >= threshold).to(tl.int32)
            count = tl.sum(counts)
        rank = tl.where(count >= k, trial, rank)
    # Just below +0 lies -0, which compares equal to it.
    return tl.where(rank == 0x80000000, -1e-37, _unrank(rank - 1))


@triton.jit
def _sample(
    logits: tl.tensor,
    parameters: tl.tensor,
    findings: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    SPAN: tl.constexpr,
    SPAN_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    await_inputs()
    number = tl.program_id(0).to(tl.int64)
    spans = tl.arange(0, SPAN_BLOCK)
    row = logits + number * VOCAB
    words = parameters + number * 6
    found = findings + (number * tl.cdiv(VOCAB, SPAN) + spans) * 6
    real = spans < tl.cdiv(VOCAB, SPAN)
    tops = tl.load(found, real, float("-inf"))
    top, token = _first_best(tops, tl.load(found + 1, real, VOCAB))
    inverse_temperature = tl.load(words).to(tl.float32, bitcast=True)
    if (inverse_temperature > 0) & (tl.abs(top) < float("inf")):
        top_p = tl.load(words + 1).to(tl.float32, bitcast=True)
        top_k = tl.load(words + 2)
        above = tl.full([], float("-inf"), tl.float32)
        if top_k > 0:
            above = _just_below_kth(row, tops, top_k, VOCAB, BLOCK, BITS)
            above = tl.where(above == above, above, float("-inf"))
        min_p = tl.load(words + 3).to(tl.float32, bitcast=True)
        if min_p > 0:
            lowest = top + tl.log(min_p) / inverse_temperature
            above = tl.maximum(above, lowest - tl.abs(lowest) * 2.4e-7 - 1e-30)  # just below, so that equals stay
        shifts = (tops - top) * inverse_temperature
        nucleus = top_p * tl.sum(tl.load(found + 2, tops > above, 0.0) * tl.exp(shifts))
        if (top_p < 1) & (above > float("-inf")):
            nucleus = top_p * _mass_above(row, above, top, inverse_temperature, VOCAB, BLOCK)

        scores = tl.load(found + 3, tops > above, float("-inf")) + shifts
        winners = tl.load(found + 4, real, 0.0)
        their_logits = tl.load(found + 5, real, 0.0)
        best, span = _first_best(scores, spans)
        while best > float("-inf"):
            logit = _pick(their_logits, spans == span)
            # A winner outside the nucleus rules out every token that is no likelier. The first winner inside
            # it is therefore the nucleus's own, after 1 / top_p rounds at most on average.
            if (top_p < 1) & (logit > above) & (logit < top):
                outside = _mass_above(row, logit, top, inverse_temperature, VOCAB, BLOCK) >= nucleus
                above = tl.where(outside, logit, above)
            if logit > above:
                token = _pick(winners, spans == span)
                best = tl.full([], float("-inf"), tl.float32)
            else:
                tokens = span * SPAN + tl.arange(0, SPAN)
                score, winner, logit = _race(load_logits(row, tokens, VOCAB), tokens, above, top, words)
                scores = tl.where(tops > above, tl.where(spans == span, score, scores), float("-inf"))
                winners = tl.where(spans == span, winner, winners)
                their_logits = tl.where(spans == span, logit, their_logits)
                best, span = _first_best(scores, spans)
    tl.store(out + number, token.to(tl.int32))


def sample(logits: Tensor, parameters: Tensor, out: Tensor) -> None:
    """Writes a token for each row of `logits` into `out`."""
    rows, vocab = logits.shape
    # The leading bits of an FP32 that the logits' own type can fill.
    bits = 16 if logits.dtype == torch.bfloat16 else 19 if logits.dtype == torch.float16 else 32
    spans = ceil_div(vocab, _SPAN)
    block = min(_BLOCK, triton.next_power_of_2(vocab))
    findings = logits.new_empty(rows, spans, _FINDINGS, dtype=torch.float32)
    _survey[(rows, spans)](logits, parameters, findings, vocab, _SPAN, num_warps=8, launch_pdl=overlaps())
    sizes = (vocab, _SPAN, triton.next_power_of_2(spans), block, bits)
    _sample[(rows,)](logits, parameters, findings, out, *sizes, num_warps=16, launch_pdl=overlaps())
