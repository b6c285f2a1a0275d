"""Keeps a step within the ITL target: sizes its prefill chunks, and says when it has no room for another answer."""

import math

from pdserve.common.steptime import MIN_STEP_TO_FLOOR, StepTime, Work, decode_budget_s, step_budget_s

# With nobody waiting for a next token, a step may be this many gaps long. A longer one would gain little, and
# would hold back its first prompt until its last is done.
_IDLE_GAPS = 4.0
MIN_CHUNK_TOKENS = 16  # Prompts must advance even where decodes alone exceed the target.


def chunk_time_s(model: StepTime, gap_target_s: float, overrun_s: float, decodes: int, keys: int) -> float:
    """The time that a step has for chunks, after its decodes."""
    if not gap_target_s:
        return math.inf
    limit_s = step_budget_s(gap_target_s, overrun_s) if decodes else gap_target_s * _IDLE_GAPS
    return max(limit_s - keys * model.key_s - model.overhead_s, model.free_s()) - decodes * model.token_s


def prompt_token_s(model: StepTime, gap_target_s: float, overrun_s: float, decodes: int, keys: int) -> float:
    """How long the node takes for each token of a prompt, with its decodes going on."""
    time_s = max(chunk_time_s(model, gap_target_s, overrun_s, decodes, keys), MIN_CHUNK_TOKENS * model.token_s)
    return model.token_s * (1 + (model.overhead_s + decodes * model.token_s + keys * model.key_s) / time_s)


def is_full(model: StepTime, gap_target_s: float, overrun_s: float, decodes: int, keys: int) -> bool:
    """Whether these decodes use up a step, so that one more answer would make all of them late.

    A target that leaves no room for a batch cannot be held, and is no reason to serve one request at a time.
    """
    limit_s = decode_budget_s(gap_target_s, overrun_s)
    if not decodes or model.predict_s(Work(decodes, keys, 0.0, decodes)) <= limit_s:
        return False
    alone_s = model.predict_s(Work(1, keys // decodes, 0.0, 1))
    return MIN_STEP_TO_FLOOR * alone_s <= limit_s
