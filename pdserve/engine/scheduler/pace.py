"""Keeps a step within the ITL target: sizes its prefill chunks, and says when no further decode fits."""

import math

from pdserve.common.steptime import MIN_STEP_TO_FLOOR, StepTime, Work, decode_budget_s, step_budget_s

# When nobody waits for a next token, a step may take this many times the ITL target. A longer step would gain little,
# and would hold back its first prompt until its last one is done.
_IDLE_STEP_FACTOR = 4.0
# Prompts must advance even where the decodes alone exceed the target.
MIN_CHUNK_TOKENS = 16


def chunk_time_s(model: StepTime, itl_target_s: float, overrun_s: float, decodes: Work) -> float:
    """Returns the time that a step has for chunks, beside its decodes."""
    if not itl_target_s:
        return math.inf
    limit_s = step_budget_s(itl_target_s, overrun_s) if decodes.tokens else itl_target_s * _IDLE_STEP_FACTOR
    for_tokens_s = max(limit_s - decodes.keys * model.key_s - model.overhead_s, model.free_s())
    return for_tokens_s - decodes.tokens * model.token_s


def prompt_token_s(model: StepTime, itl_target_s: float, overrun_s: float, decodes: Work) -> float:
    """Returns how long the node takes for each token of a prompt, while these decodes go on."""
    chunks_s = max(chunk_time_s(model, itl_target_s, overrun_s, decodes), MIN_CHUNK_TOKENS * model.token_s)
    decodes_s = model.overhead_s + decodes.tokens * model.token_s + decodes.keys * model.key_s
    return model.token_s * (1 + decodes_s / chunks_s)


def is_full(model: StepTime, itl_target_s: float, overrun_s: float, decodes: Work) -> bool:
    """Whether these decodes use up a step, so that one more answer would make all of them late.

    A target that leaves no room for a batch cannot be held, and is no reason to serve one request at a time.
    """
    limit_s = decode_budget_s(itl_target_s, overrun_s)
    if not decodes.tokens or model.predict_s(decodes) <= limit_s:
        return False
    single_decode_s = model.predict_s(Work(1, decodes.keys // decodes.tokens, 0.0, 1))
    return MIN_STEP_TO_FLOOR * single_decode_s <= limit_s
