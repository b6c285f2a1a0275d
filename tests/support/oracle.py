"""Judges whether an answer is "the same text": each token, given those before it, is the reference's choice or
scores within a tolerance of it. The reference is one undisturbed backend, which other tests hold to transformers."""

import numpy as np

from pdcluster.sampling import Sampling
from pdengine.backends.sampling import scores
from pdengine.step import Item
from tests.support.backends import CPU, open_backend

FP32_TOLERANCE = 1e-3
_BATCH = 64


def shortfall(logits, sampling, position, token):
    """By how much the scores would have to be off for `token` to be chosen.

    A tie can also lie at the edge of top-k or top-p. There it lets a token in that was cut, or cuts the winner.
    """
    scored = scores(logits, sampling, position)
    uncut = scores(logits, Sampling(sampling.temperature, seed=sampling.seed), position)
    kept, cut = np.isfinite(scored), np.isfinite(uncut) & ~np.isfinite(scored)
    if not cut.any():
        return float(scored.max() - scored[token])
    scaled = logits / sampling.temperature
    rivals = np.minimum(uncut[kept] - uncut[token], scaled[kept] - scaled[cut].max())
    return float(max(0, scaled[kept].min() - scaled[token], rivals.max()))


class Oracle:
    def __init__(self, folder, where=CPU, tolerance=FP32_TOLERANCE):
        self.backend = open_backend(folder, where, num_gpu_blocks_override=256, max_num_seqs=_BATCH)
        self._tolerance = tolerance

    def shortfalls(self, prompt, answer, sampling=None):
        """How far each token of the answer scores below the best one."""
        sampling, tokens = sampling or Sampling(), [*prompt, *answer]

        def item(start, end, sampling=None):
            return Item(0, start, tokens[start:end], list(range(-(-end // 16))), sampling)

        self.backend.logits([item(0, len(tokens))])
        gaps = []
        for first in range(len(prompt), len(tokens), _BATCH):
            positions = range(first, min(first + _BATCH, len(tokens)))
            rows = self.backend.logits([item(position - 1, position, sampling) for position in positions])
            gaps += [shortfall(row, sampling, at, tokens[at]) for row, at in zip(rows, positions, strict=True)]
        return gaps

    def agrees(self, prompt, answer, sampling=None):
        return bool(answer) and max(self.shortfalls(prompt, answer, sampling)) <= self._tolerance
