"""Judges whether an answer is "the same text": each token, given those before it, is the reference's choice or
scores within a tolerance of it. The reference is one undisturbed backend, which other tests hold to transformers."""

import numpy as np

from pdserve.common.sampling import MIN_TEMPERATURE, Sampling
from pdserve.engine.backends.sampling import scores
from pdserve.engine.step import ScheduledSequence
from tests.support.backends import CPU, open_backend

FP32_TOLERANCE = 1e-3
_BATCH = 64


def shortfall(logits, sampling, position, token):
    """By how much the scores would have to be off for `token` to be chosen.

    A tie can also lie at the edge of top-k or top-p. There it lets in a token that was cut, or cuts the winner.
    """
    if np.isnan(logits).any():  # A gap of NaN would slip through `max` and through `gap > tolerance`.
        return np.inf
    scored = scores(logits, sampling, position)
    if scored[token] == scored.max() or sampling.temperature < MIN_TEMPERATURE:
        return float(scored.max() - scored[token])
    uncut = scores(logits, Sampling(sampling.temperature, seed=sampling.seed), position)
    if not np.isfinite(uncut[token]):
        return np.inf
    depths = _depths(logits.astype(float) / sampling.temperature, sampling)
    return float(max(0, -depths[token], np.minimum(uncut - uncut[token], depths).max()))


def _depths(scaled, sampling):
    """How far each score lies within all cuts. Beyond one, that is negative."""
    order, count = np.argsort(-scaled), len(scaled)
    ranked, inside = scaled[order] - scaled.max(), np.arange(count) < (sampling.top_k or count)
    depths = np.full(count, np.inf)
    with np.errstate(divide="ignore", invalid="ignore"):
        if sampling.min_p:
            depths = ranked - np.log(sampling.min_p)
        if not inside.all():
            depths = np.fmin(depths, _from_edge(ranked, inside))
        if sampling.top_p < 1:  # A token crosses this cut if it swaps places, or if the mass before it shifts.
            masses = np.exp(ranked) * (depths >= 0)
            before = (masses.cumsum() - masses) / masses.sum()
            shifts = np.log(sampling.top_p / (1 - sampling.top_p)) - np.log(before / np.maximum(1 - before, 0))
            swaps = _from_edge(ranked, shifts > 0) if (shifts <= 0).any() else shifts
            depths = np.fmin(depths, np.where(np.abs(swaps) < np.abs(shifts), swaps, shifts))
    return depths[order.argsort()]


def _from_edge(ranked, inside):
    return ranked - np.where(inside, ranked[~inside].max(), ranked[inside].min())


class Oracle:
    def __init__(self, folder, where=CPU, tolerance=FP32_TOLERANCE):
        self.backend = open_backend(folder, where, num_gpu_blocks_override=256, max_num_seqs=_BATCH)
        self._tolerance = tolerance

    def shortfalls(self, prompt, answer, sampling=None):
        """How far each token of the answer scores below the best one."""
        sampling, tokens = sampling or Sampling(), [*prompt, *answer]

        def item(start, end, sampling=None):
            return ScheduledSequence(0, start, tokens[start:end], list(range(-(-end // 16))), sampling)

        self.backend.logits([item(0, len(tokens))])
        gaps = []
        for first in range(len(prompt), len(tokens), _BATCH):
            positions = range(first, min(first + _BATCH, len(tokens)))
            rows = self.backend.logits([item(position - 1, position, sampling) for position in positions])
            gaps += [shortfall(row, sampling, at, tokens[at]) for row, at in zip(rows, positions, strict=True)]
        return gaps

    def agrees(self, prompt, answer, sampling=None):
        return bool(answer) and max(self.shortfalls(prompt, answer, sampling)) <= self._tolerance
