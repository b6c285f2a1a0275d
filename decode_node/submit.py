"""Turns a router's `Start` into the engine's `Submit`, and checks it. Routers check too, but a node trusts nobody."""

import math
import time
from functools import lru_cache

from pdserve.common.sampling import (
    MAX_ALLOWED_TOKENS,
    MAX_BAD_WORD_TOKENS,
    MAX_BIAS,
    MAX_BIASED_TOKENS,
    MAX_GRAMMAR_BYTES,
    MAX_MARKER_TOKENS,
    MAX_PENALTY,
    MAX_REPETITION_PENALTY,
    MAX_TOP_LOGPROBS,
    MIN_REPETITION_PENALTY,
    Rules,
)
from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire.prompt import read_prompt
from pdserve.common.wire.sampling import read_rules, read_sampling
from pdserve.engine import messages

_MAX_TEMPERATURE = 1e30  # FP32 must hold the temperature and its inverse.


def read_start(start: pb.Start) -> messages.Submit:
    """The caller sets the result's id."""
    has_lender = start.HasField("prefiller") or start.HasField("holder")
    return messages.Submit(
        id=0,
        purpose=messages.Purpose.GENERATE,
        prompt=read_prompt(start.prompt),
        prompt_len=start.prompt_len,
        max_len=start.max_len,
        sampling=read_sampling(start),
        stop_token_ids=frozenset(start.stop_token_ids),
        rules=read_rules(start.rules.SerializeToString()) if start.HasField("rules") else None,
        prompt_logprobs=start.prompt_logprobs if start.HasField("prompt_logprobs") else None,
        borrow_min_tokens=start.borrow_min_tokens if has_lender else None,
        shared_tokens=start.shared_tokens,
        held=start.held,
        suspect=start.suspect,
        tenant=start.tenant,
        priority=start.priority,
        itl_target_s=start.itl_target_s,
        deadline_s=time.monotonic() + start.due_in_s if start.HasField("due_in_s") else None,
        loan_s=start.loan_s,
        overrun_s=start.overrun_s,
    )


def problem_with(request: messages.Submit, vocab_size: int) -> str | None:
    """Checks every field but the prompt's tokens. The comparisons are written so that a NaN fails them."""
    sampling = request.sampling
    in_range = {
        "prompt_len": request.prompt_len <= len(request.prompt.tokens),
        "temperature": 0 <= sampling.temperature <= _MAX_TEMPERATURE,
        "top_p": 0 <= sampling.top_p <= 1,
        "min_p": 0 <= sampling.min_p <= 1,
        "logprobs": (sampling.logprobs or 0) <= MAX_TOP_LOGPROBS,
        "prompt_logprobs": (request.prompt_logprobs or 0) <= MAX_TOP_LOGPROBS,
        "stop_token_ids": max(request.stop_token_ids, default=0) < vocab_size,
        "itl_target_s": 0 <= request.itl_target_s <= messages.MAX_ITL_TARGET_S,
        "due_in_s": math.isfinite(request.deadline_s or 0),
        "loan_s": request.loan_s >= 0,
        "overrun_s": request.overrun_s >= 0,
    }
    if request.rules:
        in_range |= _rules_in_range(request.rules, vocab_size)
        if request.rules.grammar and not request.stop_token_ids:
            return "a grammar needs a stop token to end with"
    return next((f"{name} is out of range" for name, holds in in_range.items() if not holds), None)


@lru_cache(8)  # All choices of a request have the same rules.
def _rules_in_range(rules: Rules, vocab_size: int) -> dict[str, bool]:
    def are_valid(tokens: tuple[int, ...], *, min_count: int = 0, max_count: int) -> bool:
        return min_count <= len(tokens) <= max_count and max(tokens, default=0) < vocab_size

    biases = dict(rules.logit_bias)
    are_biases_in_range = all(abs(bias) <= MAX_BIAS for bias in biases.values())
    bad_word_tokens = tuple(token for word in rules.bad_words for token in word)
    reasoning = rules.reasoning
    return {
        "logit_bias": are_valid(tuple(biases), max_count=MAX_BIASED_TOKENS) and are_biases_in_range,
        "repetition_penalty": MIN_REPETITION_PENALTY <= rules.repetition_penalty <= MAX_REPETITION_PENALTY,
        "presence_penalty": abs(rules.presence_penalty) <= MAX_PENALTY,
        "frequency_penalty": abs(rules.frequency_penalty) <= MAX_PENALTY,
        "bad_words": all(rules.bad_words) and are_valid(bad_word_tokens, max_count=MAX_BAD_WORD_TOKENS),
        "allowed_token_ids": are_valid(rules.allowed_tokens, max_count=MAX_ALLOWED_TOKENS),
        "the grammar's size": len(rules.grammar.encode()) <= MAX_GRAMMAR_BYTES,
        "the start of reasoning": not reasoning or are_valid(reasoning.start, max_count=MAX_MARKER_TOKENS),
        "the end of reasoning": not reasoning or are_valid(reasoning.end, min_count=1, max_count=MAX_MARKER_TOKENS),
    }
