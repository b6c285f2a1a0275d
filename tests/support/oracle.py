"""Judges whether an answer is "the same text".

Each token, given those before it, must be the reference's choice or score within a tolerance of it. The reference is
one undisturbed backend, which other tests hold to transformers.
"""

import numpy as np
from msgspec.structs import replace

from pdserve.common.sampling import MIN_TEMPERATURE, Sampling
from pdserve.engine.backends.sampling import scores
from pdserve.engine.scheduler.media import rope_shift
from pdserve.engine.step import Scoring
from tests.support.backends import CPU, blocks_for, open_backend
from tests.support.steps import Pool

FP32_TOLERANCE = 1e-3
_BATCH = 16
_MAX_TOKENS = 4096


def shortfall(logits, sampling, position, token):
    """Returns by how much the scores would have to be off for `token` to be chosen.

    A near tie can also lie at the edge of top-k or top-p. There it lets in a token that was cut, or cuts the winner.
    """
    if np.isnan(logits).any():  # A shortfall of NaN would slip through `max` and through a comparison.
        return np.inf
    scored = scores(logits, sampling, position)
    if scored[token] == scored.max() or sampling.temperature < MIN_TEMPERATURE:
        return float(scored.max() - scored[token])
    uncut = scores(logits, Sampling(sampling.temperature, seed=sampling.seed), position)
    if not np.isfinite(uncut[token]):
        return np.inf
    margins = _margins(logits.astype(float) / sampling.temperature, sampling)
    # The token must come inside the cuts, and each rival must either fall behind it or be cut.
    to_beat_rivals = np.minimum(uncut - uncut[token], margins).max()
    return float(max(0, -margins[token], to_beat_rivals))


def _margins(scaled, sampling):
    """Returns how far each score lies within the nearest cut. For a token that is cut, that is negative."""
    order = np.argsort(-scaled)
    descending = scaled[order] - scaled.max()
    is_in_top_k = np.arange(len(scaled)) < (sampling.top_k or len(scaled))
    margins = np.full(len(scaled), np.inf)
    with np.errstate(divide="ignore", invalid="ignore"):
        if sampling.min_p:
            margins = descending - np.log(sampling.min_p)
        if not is_in_top_k.all():
            margins = np.fmin(margins, _distance_to_other_side(descending, is_in_top_k))
        if sampling.top_p < 1:
            # A token crosses this cut if it swaps places with another, or if the mass before it shifts.
            masses = np.exp(descending) * (margins >= 0)
            mass_before = (masses.cumsum() - masses) / masses.sum()
            log_odds_before = np.log(mass_before / np.maximum(1 - mass_before, 0))
            shifts = np.log(sampling.top_p / (1 - sampling.top_p)) - log_odds_before
            swaps = _distance_to_other_side(descending, shifts > 0) if (shifts <= 0).any() else shifts
            margins = np.fmin(margins, np.where(np.abs(swaps) < np.abs(shifts), swaps, shifts))
    return margins[order.argsort()]


def _distance_to_other_side(values, is_kept):
    return values - np.where(is_kept, values[~is_kept].max(), values[is_kept].min())


class Oracle:
    def __init__(self, folder, where=CPU, tolerance=FP32_TOLERANCE):
        num_blocks = blocks_for(folder, _MAX_TOKENS, where)
        self.backend = open_backend(folder, where, num_gpu_blocks_override=num_blocks, max_num_seqs=_BATCH)
        self._tolerance = tolerance

    def shortfalls(self, prompt, answer, sampling=None, media=()):
        """Returns how far each token of the answer scores below the best one."""
        if not answer:
            return []
        sampling = sampling or Sampling()
        rows = all_logits(self.backend, [*prompt, *answer[:-1]], first=len(prompt) - 1, media=media)
        return [
            shortfall(row, sampling, position, token)
            for position, (row, token) in enumerate(zip(rows, answer, strict=True), len(prompt))
        ]

    def agrees(self, prompt, answer, sampling=None, media=()):
        return bool(answer) and max(self.shortfalls(prompt, answer, sampling, media)) <= self._tolerance


def all_logits(backend, tokens, first=0, media=()):
    """Returns the logits that follow each token, from the one at position `first` on. No image may end later."""
    sequence = Pool(backend).sequence(tokens, media)
    positions = range(first, len(tokens))
    if not backend.capacity.shape.state_blocks:
        whole = sequence.up_to(len(tokens), sampling=None)
        backend.logits([whole])
        text = replace(whole, media=[], rope_shift=rope_shift(tuple(span for span, _ in media), first))
        decodes = [replace(text, start=at, tokens=[tokens[at]], sampling=Sampling()) for at in positions]
        steps = [decodes[start : start + _BATCH] for start in range(0, len(decodes), _BATCH)]
        return np.concatenate([backend.logits(step) for step in steps])
    # A state cannot be rewound. Only Paddle returns the logits of scored tokens, which saves a step for each.
    if backend.name == "paddle":
        scoring = Scoring(tokens=tokens[1:], top=0)
        return backend.logits([sequence.up_to(len(tokens), scoring=scoring)])[first:]
    return np.concatenate([backend.logits([sequence.up_to(position + 1)]) for position in positions])
