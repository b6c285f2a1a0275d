"""Finishes a step on the host in plain NumPy: edits, samples and logprobs. The `cuda` backend computes the same."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pdserve.common.sampling import MIN_LOGPROB, Logprobs
from pdserve.engine.backends.sampling import scores
from pdserve.engine.step import Step, StepOutput

# A change to one token's logit. First `bias` is added. A positive sum is then divided by `repetition`, and any other
# is multiplied by it. Last, `penalty` is subtracted.
ADJUSTMENT = np.dtype([("token", "<i4"), ("bias", "<f4"), ("repetition", "<f4"), ("penalty", "<f4")])


@dataclass(frozen=True, slots=True)
class LogitsEdit:
    """What a sequence's logits processors do at one position. A backend keeps nothing of it after the step."""

    adjustments: NDArray[np.void]  # Of the type `ADJUSTMENT`, with each token at most once.
    allowed: NDArray[np.uint32] | None = None  # Token t is bit t % 32 of word t // 32. None allows every token.


LogitsEdits = dict[int, LogitsEdit]  # By the number of the sample within its step.


def apply_edit(logits: NDArray[np.float32], edit: LogitsEdit) -> NDArray[np.float32]:
    edited = logits.copy()
    tokens = edit.adjustments["token"]
    repetition = edit.adjustments["repetition"]
    biased = logits[tokens] + edit.adjustments["bias"]
    edited[tokens] = np.where(biased > 0, biased / repetition, biased * repetition) - edit.adjustments["penalty"]
    if edit.allowed is not None:
        is_allowed = np.unpackbits(edit.allowed.view(np.uint8), count=len(logits), bitorder="little")
        edited[is_allowed == 0] = -np.inf
    return edited


def logprobs_of(logits: NDArray[np.float32], token: int, top: int) -> Logprobs:
    """Among equally likely tokens, the one with the lowest id comes first."""
    logits = np.fmax(logits, -np.inf)  # This replaces NaN.
    with np.errstate(invalid="ignore"):
        shifted = logits - logits.max()
        logprobs = np.fmax(shifted - np.log(np.exp(shifted).sum()), MIN_LOGPROB)
    top = min(top, len(logits))
    likeliest = np.empty(0, np.intp)
    if top:
        candidates = np.flatnonzero(logits >= np.partition(logits, -top)[-top])
        likeliest = candidates[np.argsort(-logits[candidates], kind="stable")[:top]]
    return Logprobs(
        logprob=float(logprobs[token]),
        rank=1 + int(np.count_nonzero(logits > logits[token])),
        top_tokens=likeliest.tolist(),
        top_logprobs=logprobs[likeliest].tolist(),
    )


def finish_step(step: Step, rows: Iterator[NDArray[np.float32]], edits: LogitsEdits) -> StepOutput:
    """`rows` yields the logits of `sampled_rows(step)`, so they need not all be in memory at once."""
    output = StepOutput(tokens=[])
    for item in step:
        if item.scoring:
            scored = [logprobs_of(next(rows), token, item.scoring.top) for token in item.scoring.tokens]
            output.prompt_logprobs[item.sequence] = scored
        if item.sampling is None:
            continue
        draft_was_rejected = False
        for position in item.sampled:
            logits = next(rows)
            if draft_was_rejected:
                output.tokens.append(0)
                continue
            number = len(output.tokens)
            edited = apply_edit(logits, edits[number]) if number in edits else logits
            token = int(scores(edited, item.sampling, position).argmax())
            output.tokens.append(token)
            if item.sampling.logprobs is not None:
                output.logprobs[number] = logprobs_of(logits, token, item.sampling.logprobs)
            draft_was_rejected = position < item.end and token != item.tokens[position - item.start]
    return output
