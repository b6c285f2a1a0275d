"""Samples on the device without sorting, by the Gumbel-max trick. It computes what `backends/sampling.py` defines.

A token's *score* is its logit over the temperature, plus Gumbel noise. The sample is the token with the highest score
among those that top-k, top-p and min-p allow.

The first kernel cuts each row of logits into spans, and summarizes all spans in parallel. A span's *winner* is its
token with the highest score. The second kernel has a program for each row. It picks among the spans' winners, and reads
a span again only if a filter has ruled out its winner.
"""

import torch
import triton
import triton.language as tl

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda.overlap import await_inputs, overlaps
from pdserve.engine.layers.ops import Tensor

# A row of `parameters` has these 32-bit words:
# 0: 1 / temperature, or 0 for greedy; 1: top_p; 2: top_k; 3: min_p; 4 and 5: the key of the noise.
PARAMETER_FORMAT = "<ffifQ"
PARAMETER_WORDS = 6
# A span's summary has these floats:
# 0: its max logit; 1: the token with that logit; 2: its mass; 3, 4 and 5: its winner's score, token and logit.
_SUMMARY_WORDS = 6
_SPAN = 4096
_MAX_BLOCK = 16384
# How many leading bits of an FP32 can be set, when it was converted from each type of logits.
_SIGNIFICANT_BITS = {torch.bfloat16: 16, torch.float16: 19}


def sample(logits: Tensor, parameters: Tensor, out: Tensor) -> None:
    """Writes a token for each row of `logits` into `out`."""
    num_rows, vocab_size = logits.shape
    num_spans = ceil_div(vocab_size, _SPAN)
    summaries = logits.new_empty(num_rows, num_spans, _SUMMARY_WORDS, dtype=torch.float32)
    _summarize_spans[(num_rows, num_spans)](
        logits, parameters, summaries, VOCAB=vocab_size, SPAN=_SPAN, num_warps=8, launch_pdl=overlaps()
    )
    _sample[(num_rows,)](
        logits,
        parameters,
        summaries,
        out,
        VOCAB=vocab_size,
        SPAN=_SPAN,
        BLOCK_SPANS=triton.next_power_of_2(num_spans),
        BLOCK=min(_MAX_BLOCK, triton.next_power_of_2(vocab_size)),
        BITS=_SIGNIFICANT_BITS.get(logits.dtype, 32),
        num_warps=16,
        launch_pdl=overlaps(),
    )


@triton.jit
def _mix32(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's finalizer."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _gumbel(tokens: tl.tensor, key_low: tl.tensor, key_high: tl.tensor) -> tl.tensor:
    bits = _mix32(_mix32(tokens.to(tl.uint32) ^ key_low) + key_high)
    uniform = ((bits >> 9).to(tl.float32) + 0.5) * 1.1920928955078125e-07  # The factor is 2**-23.
    return -tl.log(-tl.log(uniform))


@triton.jit
def load_logits(row_ptr: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """Loads logits in FP32. A NaN becomes -inf, so that it cannot lead to a token outside the vocabulary."""
    logits = tl.load(row_ptr + tokens, tokens < VOCAB, other=float("-inf")).to(tl.float32)
    return tl.where(logits == logits, logits, float("-inf"))


@triton.jit
def _max_and_argmax(values: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the largest value and its id. The lowest id wins a tie."""
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, ids, 1 << 24))


@triton.jit
def _select(values: tl.tensor, one_hot: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(one_hot, values, float("-inf")))


@triton.jit
def _find_winner(
    logits: tl.tensor, tokens: tl.tensor, cutoff: tl.tensor, max_logit: tl.tensor, row_parameters: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the highest score among the logits above `cutoff`, with its token and logit. It is -inf if none is."""
    key_low = tl.load(row_parameters + 4).to(tl.uint32, bitcast=True)
    key_high = tl.load(row_parameters + 5).to(tl.uint32, bitcast=True)
    shifted = logits - max_logit
    inverse_temperature = tl.load(row_parameters).to(tl.float32, bitcast=True)
    scores = shifted * inverse_temperature + _gumbel(tokens, key_low, key_high)
    is_candidate = (logits > cutoff) & (scores == scores)
    score, token = _max_and_argmax(tl.where(is_candidate, scores, float("-inf")), tokens)
    return score, token.to(tl.float32), _select(logits, tokens == token)


@triton.jit
def _summarize_spans(
    logits: tl.tensor, parameters: tl.tensor, summaries: tl.tensor, VOCAB: tl.constexpr, SPAN: tl.constexpr
) -> None:
    """A span's mass and its winner's score are relative to the span's own max logit."""
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    span = tl.program_id(1)
    row_parameters = parameters + row * 6
    summary = summaries + (row * tl.cdiv(VOCAB, SPAN) + span) * 6
    tokens = span * SPAN + tl.arange(0, SPAN)
    span_logits = load_logits(logits + row * VOCAB, tokens, VOCAB)
    max_logit, max_token = _max_and_argmax(span_logits, tokens)
    tl.store(summary, max_logit)
    tl.store(summary + 1, max_token.to(tl.float32))
    inverse_temperature = tl.load(row_parameters).to(tl.float32, bitcast=True)
    if inverse_temperature > 0:
        score, token, logit = _find_winner(span_logits, tokens, float("-inf"), max_logit, row_parameters)
        tl.store(summary + 2, tl.sum(tl.exp((span_logits - max_logit) * inverse_temperature)))
        tl.store(summary + 3, score)
        tl.store(summary + 4, token)
        tl.store(summary + 5, logit)


@triton.jit
def _mass_above(
    row_ptr: tl.tensor,
    cutoff: tl.tensor,
    max_logit: tl.tensor,
    inverse_temperature: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the unnormalized probability of all the tokens whose logits are above `cutoff`."""
    mass = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB, BLOCK):
        logits = load_logits(row_ptr, start + tl.arange(0, BLOCK), VOCAB)
        mass += tl.where(logits > cutoff, tl.exp((logits - max_logit) * inverse_temperature), 0.0)
    return tl.sum(mass)


@triton.jit
def _float_of_radix_key(key: tl.tensor) -> tl.tensor:
    """Maps unsigned integers onto floats, keeping their order."""
    bits = tl.where((key >> 31) == 1, key ^ 0x80000000, key ^ 0xFFFFFFFF)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _top_k_cutoff(
    row_ptr: tl.tensor,
    span_maxes: tl.tensor,
    k: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """Returns a value just below the k-th largest logit, which a radix search finds one bit at a time."""
    key = tl.zeros([], tl.uint32)
    for bit in range(BITS):
        trial_key = key | (tl.full([], 0x80000000, tl.uint32) >> bit).to(tl.uint32)
        threshold = _float_of_radix_key(trial_key)
        count = tl.sum((span_maxes >= threshold).to(tl.int32))
        # If no span reaches the threshold, or k spans do, the answer is known without reading the row.
        if (count > 0) & (count < k):
            counts = tl.zeros([BLOCK], tl.int32)
            for start in range(0, VOCAB, BLOCK):
                logits = load_logits(row_ptr, start + tl.arange(0, BLOCK), VOCAB)
                counts += (logits >= threshold).to(tl.int32)
            count = tl.sum(counts)
        key = tl.where(count >= k, trial_key, key)
    # The float just below +0 is -0, which compares equal to it, so that case needs a value of its own.
    return tl.where(key == 0x80000000, -1e-37, _float_of_radix_key(key - 1))


@triton.jit
def _sample(
    logits: tl.tensor,
    parameters: tl.tensor,
    summaries: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_SPANS: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    spans = tl.arange(0, BLOCK_SPANS)
    row_ptr = logits + row * VOCAB
    row_parameters = parameters + row * 6
    summary_ptrs = summaries + (row * tl.cdiv(VOCAB, SPAN) + spans) * 6
    span_mask = spans < tl.cdiv(VOCAB, SPAN)
    span_maxes = tl.load(summary_ptrs, mask=span_mask, other=float("-inf"))
    span_max_tokens = tl.load(summary_ptrs + 1, mask=span_mask, other=VOCAB)
    max_logit, token = _max_and_argmax(span_maxes, span_max_tokens)
    inverse_temperature = tl.load(row_parameters).to(tl.float32, bitcast=True)

    # A greedy row keeps the token with the max logit. So does a row whose max logit is infinite.
    if (inverse_temperature > 0) & (tl.abs(max_logit) < float("inf")):
        top_p = tl.load(row_parameters + 1).to(tl.float32, bitcast=True)
        top_k = tl.load(row_parameters + 2)
        # The filters allow only tokens whose logits are above the cutoff.
        cutoff = tl.full([], float("-inf"), tl.float32)
        if top_k > 0:
            cutoff = _top_k_cutoff(row_ptr, span_maxes, top_k, VOCAB, BLOCK, BITS)
            cutoff = tl.where(cutoff == cutoff, cutoff, float("-inf"))
        min_p = tl.load(row_parameters + 3).to(tl.float32, bitcast=True)
        if min_p > 0:
            min_logit = max_logit + tl.log(min_p) / inverse_temperature
            # The cutoff lies just below that logit, so that a token which equals it stays.
            cutoff = tl.maximum(cutoff, min_logit - tl.abs(min_logit) * 2.4e-7 - 1e-30)

        # The shifts make each span's mass and score relative to the row's max logit.
        shifts = (span_maxes - max_logit) * inverse_temperature
        span_masses = tl.load(summary_ptrs + 2, span_maxes > cutoff, other=0.0)
        nucleus_mass = top_p * tl.sum(span_masses * tl.exp(shifts))
        if (top_p < 1) & (cutoff > float("-inf")):
            nucleus_mass = top_p * _mass_above(row_ptr, cutoff, max_logit, inverse_temperature, VOCAB, BLOCK)

        winner_scores = tl.load(summary_ptrs + 3, span_maxes > cutoff, other=float("-inf")) + shifts
        winner_tokens = tl.load(summary_ptrs + 4, mask=span_mask, other=0.0)
        winner_logits = tl.load(summary_ptrs + 5, mask=span_mask, other=0.0)
        best_score, span = _max_and_argmax(winner_scores, spans)
        while best_score > float("-inf"):
            logit = _select(winner_logits, spans == span)
            # This is rejection sampling. A winner outside the nucleus rules out every token that is no likelier. The
            # first winner inside the nucleus is therefore its sample, after at most 1 / top_p rounds on average.
            if (top_p < 1) & (logit > cutoff) & (logit < max_logit):
                likelier_mass = _mass_above(row_ptr, logit, max_logit, inverse_temperature, VOCAB, BLOCK)
                cutoff = tl.where(likelier_mass >= nucleus_mass, logit, cutoff)
            if logit > cutoff:
                token = _select(winner_tokens, spans == span)
                best_score = tl.full([], float("-inf"), tl.float32)  # This ends the loop.
            else:
                # The span's winner is ruled out, so find a new one among its tokens above the cutoff.
                tokens = span * SPAN + tl.arange(0, SPAN)
                span_logits = load_logits(row_ptr, tokens, VOCAB)
                score, winner, logit = _find_winner(span_logits, tokens, cutoff, max_logit, row_parameters)
                has_candidates = span_maxes > cutoff
                winner_scores = tl.where(has_candidates, tl.where(spans == span, score, winner_scores), float("-inf"))
                winner_tokens = tl.where(spans == span, winner, winner_tokens)
                winner_logits = tl.where(spans == span, logit, winner_logits)
                best_score, span = _max_and_argmax(winner_scores, spans)
    tl.store(out + row, token.to(tl.int32))
