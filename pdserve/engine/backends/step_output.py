"""Finishes a step on the host, in plain NumPy: edits, draws and logprobs. The `cuda` backend computes the same."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pdserve.common.sampling import MIN_LOGPROB, Logprobs
from pdserve.engine.backends.sampling import scores
from pdserve.engine.step import Step, StepOutput

# For one token: add `bias`, bring the sum toward or below zero by the factor `repetition`, and subtract `penalty`.
ADJUSTMENT = np.dtype([("token", "<i4"), ("bias", "<f4"), ("repetition", "<f4"), ("penalty", "<f4")])


@dataclass(frozen=True, slots=True)
class LogitsEdit:
    """What a sequence's rules do to its logits at one position. A backend keeps nothing of it."""

    adjustments: NDArray[np.void]  # of `ADJUSTMENT`, each token at most once
    allowed: NDArray[np.uint32] | None = None  # token t is bit t % 32 of word t // 32; None allows all


LogitsEdits = dict[int, LogitsEdit]  # by the number of the sample within its step


def apply_edit(logits: NDArray[np.float32], edit: LogitsEdit) -> NDArray[np.float32]:
    edited = logits.copy()
    tokens = edit.adjustments["token"]
    repetition = edit.adjustments["repetition"]
    biased = logits[tokens] + edit.adjustments["bias"]
    edited[tokens] = np.where(biased > 0, biased / repetition, biased * repetition) - edit.adjustments["penalty"]
    if edit.allowed is not None:
        edited[np.unpackbits(edit.allowed.view(np.uint8), count=len(logits), bitorder="little") == 0] = -np.inf
    return edited


def logprobs_of(logits: NDArray[np.float32], token: int, top: int) -> Logprobs:
    """Among equally likely tokens, the lowest id comes first."""
    logits = np.fmax(logits, -np.inf)
    with np.errstate(invalid="ignore"):
        shifted = logits - logits.max()
        logprobs = np.fmax(shifted - np.log(np.exp(shifted).sum()), MIN_LOGPROB)
    likeliest = np.empty(0, np.intp)
    if top := min(top, len(logits)):
        contenders = np.flatnonzero(logits >= np.partition(logits, -top)[-top])
        likeliest = contenders[np.argsort(-logits[contenders], kind="stable")[:top]]
    rank = 1 + int(np.count_nonzero(logits > logits[token]))
    return Logprobs(float(logprobs[token]), rank, likeliest.tolist(), logprobs[likeliest].tolist())


def finish_step(step: Step, rows: Iterator[NDArray[np.float32]], edits: LogitsEdits) -> StepOutput:
    """`rows` yields the logits of `sampled_rows(step)`, and need never hold them all."""
    outcome = StepOutput([])
    for item in step:
        if scoring := item.scoring:
            outcome.prompt_logprobs[item.sequence] = [logprobs_of(next(rows), t, scoring.top) for t in scoring.tokens]
        counts = True
        for position in item.sampled:
            logits = next(rows)
            number = len(outcome.tokens)
            sampling = item.sampling
            if not (counts and sampling):
                outcome.tokens.append(0)
                continue
            edit = edits.get(number)
            token = int(scores(apply_edit(logits, edit) if edit else logits, sampling, position).argmax())
            outcome.tokens.append(token)
            if sampling.logprobs is not None:
                outcome.logprobs[number] = logprobs_of(logits, token, sampling.logprobs)
            counts = position < item.end and token == item.tokens[position - item.start]
    return outcome
