"""Turns a router's `Start` into the engine's `Submit`, and checks it. Routers check too, but a node trusts nobody."""

import math
import time
from functools import lru_cache

from pdserve.common import sampling as s
from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire.sampling import read_rules, read_sampling
from pdserve.common.wire.tokens import unpack_tokens
from pdserve.engine import messages as m

_MAX_TEMPERATURE = 1e30  # FP32 must hold it and its inverse


def read_order(start: pb.Start) -> m.Submit:
    """Its id is left for the caller to set."""
    has_lender = start.HasField("prefiller") or start.HasField("holder")
    return m.Submit(
        0,
        m.Purpose.GENERATE,
        unpack_tokens(start.tokens),
        start.prompt_len,
        start.max_len,
        read_sampling(start),
        frozenset(start.stop_token_ids),
        borrow_min_tokens=start.borrow_min_tokens if has_lender else None,
        held=start.held,
        suspect=start.suspect,
        gap_target_s=start.gap_target_s,
        rules=read_rules(start.rules.SerializeToString()) if start.HasField("rules") else None,
        prompt_logprobs=start.prompt_logprobs if start.HasField("prompt_logprobs") else None,
        salt=start.salt,
        tenant=start.tenant,
        priority=start.priority,
        deadline_s=time.monotonic() + start.due_in_s if start.HasField("due_in_s") else None,
        loan_s=start.loan_s,
        overrun_s=start.overrun_s,
    )


def problem_with(order: m.Submit, vocab_size: int) -> str | None:
    """Covers all but the tokens themselves. A NaN is in no range."""
    sampling = order.sampling
    in_range = {
        "prompt_len": order.prompt_len <= len(order.tokens),
        "temperature": 0 <= sampling.temperature <= _MAX_TEMPERATURE,
        "top_p": 0 <= sampling.top_p <= 1,
        "min_p": 0 <= sampling.min_p <= 1,
        "logprobs": (sampling.logprobs or 0) <= s.MAX_TOP_LOGPROBS,
        "prompt_logprobs": (order.prompt_logprobs or 0) <= s.MAX_TOP_LOGPROBS,
        "stop_token_ids": max(order.stop_token_ids, default=0) < vocab_size,
        "gap_target_s": 0 <= order.gap_target_s <= m.MAX_GAP_TARGET_S,
        "due_in_s": math.isfinite(order.deadline_s or 0),
        "loan_s": order.loan_s >= 0,
        "overrun_s": order.overrun_s >= 0,
    }
    if order.rules:
        in_range |= _rules_in_range(order.rules, vocab_size)
        if order.rules.grammar and not order.stop_token_ids:
            return "a grammar needs a stop token to end with"
    return next((f"{name} is out of range" for name, holds in in_range.items() if not holds), None)


@lru_cache(8)  # for the choices of a request
def _rules_in_range(rules: s.Rules, vocab_size: int) -> dict[str, bool]:
    def fit(tokens: tuple[int, ...], least: int, most: int) -> bool:
        return least <= len(tokens) <= most and max(tokens, default=0) < vocab_size

    bias = dict(rules.logit_bias)
    words = rules.bad_words
    reasoning = rules.reasoning
    return {
        "logit_bias": fit(tuple(bias), 0, s.MAX_BIASED_TOKENS) and all(abs(v) <= s.MAX_BIAS for v in bias.values()),
        "repetition_penalty": s.MIN_REPETITION_PENALTY <= rules.repetition_penalty <= s.MAX_REPETITION_PENALTY,
        "presence_penalty": abs(rules.presence_penalty) <= s.MAX_PENALTY,
        "frequency_penalty": abs(rules.frequency_penalty) <= s.MAX_PENALTY,
        "bad_words": all(words) and fit(tuple(token for word in words for token in word), 0, s.MAX_BAD_WORD_TOKENS),
        "the grammar's size": len(rules.grammar.encode()) <= s.MAX_GRAMMAR_BYTES,
        "the start of reasoning": not reasoning or fit(reasoning.start, 0, s.MAX_MARKER_TOKENS),
        "the end of reasoning": not reasoning or fit(reasoning.end, 1, s.MAX_MARKER_TOKENS),
    }
