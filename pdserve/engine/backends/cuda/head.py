"""The end of a step on the GPU, from the last hidden states to tokens and logprobs. Nothing here waits for the GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice

import numpy as np
import torch

from pdserve.engine.backends.cuda.edits import apply_edits, upload
from pdserve.engine.backends.cuda.logprobs import SKIP, read_scores, score
from pdserve.engine.backends.cuda.sampler import PARAMETER_WORDS, sample
from pdserve.engine.backends.cuda.staging import download
from pdserve.engine.backends.step_output import LogitsEdits
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.step import Step, StepOutput

_MAX_PROMPT_LOGIT_ROWS = 256  # A prompt's logits are computed for this many rows at a time, which bounds their memory.
_NUM_HOST_BUFFERS = 3  # This is one more than the steps that can be in flight.


@dataclass(frozen=True, slots=True)
class _Scores:
    packed: Tensor  # The result of `score`, on its way to the host.
    tops: list[int]  # For each row, how many of the likeliest tokens it lists, or SKIP.


class Head:
    def __init__(self, project: Callable[[Tensor], Tensor], *, sampling_parameters: Tensor, max_samples: int) -> None:
        # The latest step's samples stay on the device, where the next step may take its input from them.
        self.samples = torch.zeros(max_samples, dtype=torch.int32, device="cuda")
        self._project = project
        self._sampling_parameters = sampling_parameters
        # These are reused in turn, so that a plain step allocates no pinned memory.
        self._host_buffers = cycle(torch.zeros(_NUM_HOST_BUFFERS, max_samples, dtype=torch.int32, pin_memory=True))
        self._step: Step = []
        self._logits: Tensor | None = None
        self._prompt_scores: _Scores | None = None

    def forward(self, step: Step, hidden: Tensor | None) -> Tensor | None:
        """Takes the hidden states of `sampled_rows(step)`. Returns the logits of the step's samples, if it has any."""
        self._step = step
        self._prompt_scores = None
        if any(item.scoring for item in step):
            hidden = self._score_prompts(step, hidden)
        self._logits = None if hidden is None else self._project(hidden)
        return self._logits

    def sample(self, edits: LogitsEdits) -> Callable[[], StepOutput]:
        """Finishes the latest `forward`. What it returns may be called once the GPU has done all that is queued."""
        logits = self._logits
        self._logits = None
        num_samples = 0 if logits is None else len(logits)
        tokens = next(self._host_buffers)[:num_samples]
        sample_scores = None
        if logits is not None:
            self._draw(logits, edits)
            tokens.copy_(self.samples[:num_samples], non_blocking=True)
            sample_scores = self._score_samples(logits)
        return partial(_read_output, self._step, tokens, sample_scores, self._prompt_scores)

    def _draw(self, logits: Tensor, edits: LogitsEdits) -> None:
        if len(edits) < len(logits):
            sample(logits, self._sampling_parameters, self.samples)
        if edits:
            edited_rows, edited_logits = apply_edits(logits, edits)
            parameters = self._sampling_parameters[: len(logits) * PARAMETER_WORDS].view(-1, PARAMETER_WORDS)
            edited_samples = torch.empty_like(self.samples[: len(edits)])
            sample(edited_logits, parameters[edited_rows], edited_samples)
            self.samples[edited_rows] = edited_samples

    def _score_samples(self, logits: Tensor) -> _Scores | None:
        wanted = [item.sampling.logprobs for item in self._step if item.sampling for _ in item.sampled]
        if wanted.count(None) == len(wanted):
            return None
        tops = [SKIP if top is None else top for top in wanted]
        return _Scores(download(score(logits, self.samples, _to_device(tops, logits))), tops)

    def _score_prompts(self, step: Step, hidden: Tensor) -> Tensor | None:
        """Returns the rows of `hidden` that are left to sample from."""
        targets: list[int] = []
        tops: list[int] = []
        sampled_rows: list[int] = []
        for item in step:
            if item.scoring:
                targets += item.scoring.tokens
                tops += [item.scoring.top] * len(item.scoring.tokens)
            for _ in item.sampled:
                sampled_rows.append(len(targets))
                targets.append(0)
                tops.append(SKIP)
        device_targets = _to_device(targets, hidden)
        device_tops = _to_device(tops, hidden)
        scored = []
        for first in range(0, len(targets), _MAX_PROMPT_LOGIT_ROWS):
            rows = slice(first, first + _MAX_PROMPT_LOGIT_ROWS)
            scored.append(score(self._project(hidden[rows]), device_targets[rows], device_tops[rows]))
        self._prompt_scores = _Scores(download(torch.cat(scored)), tops)
        return hidden[_to_device(sampled_rows, hidden)] if sampled_rows else None


def _to_device(values: list[int], like: Tensor) -> Tensor:
    return upload([np.array(values, np.int32)], like)


def _read_output(
    step: Step, tokens: Tensor, sample_scores: _Scores | None, prompt_scores: _Scores | None
) -> StepOutput:
    output = StepOutput(tokens=tokens.tolist())
    if sample_scores:
        numbers = [number for number, top in enumerate(sample_scores.tops) if top != SKIP]
        output.logprobs = dict(zip(numbers, read_scores(sample_scores.packed, sample_scores.tops), strict=True))
    if prompt_scores:
        logprobs = iter(read_scores(prompt_scores.packed, prompt_scores.tops))
        for item in step:
            if item.scoring:
                output.prompt_logprobs[item.sequence] = list(islice(logprobs, len(item.scoring.tokens)))
    return output
