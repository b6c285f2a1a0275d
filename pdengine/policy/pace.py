"""Sizes prefill chunks so that a step stays within the target for the gap between tokens."""

import math

from pdcluster.steptime import GAP_AIM, StepTime

# With nobody waiting for a next token, a step may be this many gaps long. A longer one would gain little, and
# would hold back its first prompt until its last is done.
_IDLE_GAPS = 4.0
MIN_CHUNK_TOKENS = 16  # Prompts must advance even where decodes alone exceed the target.


def chunk_time_s(model: StepTime, gap_target_s: float, decodes: int, keys: int) -> float:
    """The time that a step has for chunks, after its decodes."""
    if not gap_target_s:
        return math.inf
    limit_s = gap_target_s * (GAP_AIM if decodes else _IDLE_GAPS)
    return max(limit_s - keys * model.key_s - model.overhead_s, model.free_s()) - decodes * model.token_s


def prompt_token_s(model: StepTime, gap_target_s: float, decodes: int, keys: int) -> float:
    """How long the node takes for each token of a prompt, with its decodes going on."""
    time_s = max(chunk_time_s(model, gap_target_s, decodes, keys), MIN_CHUNK_TOKENS * model.token_s)
    return model.token_s * (1 + (model.overhead_s + decodes * model.token_s + keys * model.key_s) / time_s)
