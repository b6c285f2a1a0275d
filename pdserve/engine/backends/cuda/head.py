"""The end of a step on the GPU: from the last hidden states to tokens and logprobs. Nothing here waits for it."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np
import torch

from pdserve.engine.backends.cuda.edits import apply_edits, upload
from pdserve.engine.backends.cuda.logprobs import SKIP, read_scores, score
from pdserve.engine.backends.cuda.sampler import PARAMETER_WORDS, sample
from pdserve.engine.backends.step_output import LogitsEdits
from pdserve.engine.models.decoder import Tensor
from pdserve.engine.step import Step, StepOutput

_PROMPT_ROWS = 256  # whose logits exist at a time


@dataclass(frozen=True, slots=True)
class _Scores:
    scored: Tensor  # on its way to the host
    tops: list[int]


class Head:
    def __init__(self, project: Callable[[Tensor], Tensor], parameters: Tensor, max_items: int) -> None:
        self.samples = torch.zeros(max_items, dtype=torch.int32, device="cuda")  # the next step's input
        self._project = project
        self._parameters = parameters
        # So that a plain step allocates no pinned memory. One more than can be in flight.
        self._results = cycle(torch.zeros(3, max_items, dtype=torch.int32, pin_memory=True))
        self._step: Step = []
        self._logits: Tensor | None = None
        self._prompt: _Scores | None = None

    def forward(self, step: Step, hidden: Tensor | None) -> Tensor | None:
        """`hidden` has `sampled_rows(step)`. Returns the logits of the step's samples, if it has any."""
        self._step = step
        self._prompt = None
        if any(item.scoring for item in step):
            hidden = self._score_prompts(step, hidden)
        self._logits = None if hidden is None else self._project(hidden)
        return self._logits

    def sample(self, edits: LogitsEdits) -> Callable[[], StepOutput]:
        """Finishes the last `forward`. What it returns may be called once the GPU has done what is queued."""
        step = self._step
        logits = self._logits
        prompt = self._prompt
        self._logits = None
        tokens = next(self._results)[: 0 if logits is None else len(logits)]
        answer = None
        if logits is not None:
            self._draw(logits, edits)
            tokens.copy_(self.samples[: len(logits)], non_blocking=True)
            wanted = [item.sampling.logprobs for item in step if item.sampling for _ in item.sampled]
            if wanted.count(None) < len(wanted):
                tops = [SKIP if top is None else top for top in wanted]
                answer = _Scores(download(score(logits, self.samples, _vector(tops, logits))), tops)
        return lambda: _outcome(step, tokens, answer, prompt)

    def _draw(self, logits: Tensor, edits: LogitsEdits) -> None:
        if len(edits) < len(logits):
            sample(logits, self._parameters, self.samples)
        if edits:
            rows, edited = apply_edits(logits, edits)
            parameters = self._parameters[: len(logits) * PARAMETER_WORDS].view(-1, PARAMETER_WORDS)[rows]
            sample(edited, parameters, drawn := torch.empty_like(self.samples[: len(edits)]))
            self.samples[rows] = drawn

    def _score_prompts(self, step: Step, hidden: Tensor) -> Tensor | None:
        """Returns the rows that are left to sample from."""
        targets = list[int]()
        tops = list[int]()
        sampled = list[int]()
        for item in step:
            if item.scoring:
                targets += item.scoring.tokens
                tops += [item.scoring.top] * len(item.scoring.tokens)
            for _ in item.sampled:
                sampled.append(len(targets))
                targets.append(0)
                tops.append(SKIP)
        columns = (hidden, _vector(targets, hidden), _vector(tops, hidden))
        chunks = zip(*(column.split(_PROMPT_ROWS) for column in columns), strict=True)
        scored = torch.cat([score(self._project(rows), *rest) for rows, *rest in chunks])
        self._prompt = _Scores(download(scored), tops)
        return hidden[_vector(sampled, hidden)] if sampled else None


def _vector(values: list[int], like: Tensor) -> Tensor:
    return upload([np.array(values, np.int32)], like)


def download(tensor: Tensor) -> Tensor:
    """A copy on the host, which is there once the GPU has done what is queued."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)


def _outcome(step: Step, tokens: Tensor, answer: _Scores | None, prompt: _Scores | None) -> StepOutput:
    outcome = StepOutput(tokens.tolist())
    if answer:
        numbers = [number for number, top in enumerate(answer.tops) if top != SKIP]
        outcome.logprobs = dict(zip(numbers, read_scores(answer.scored, answer.tops), strict=True))
    if prompt:
        rows = iter(read_scores(prompt.scored, prompt.tops))
        outcome.prompt_logprobs = {i.sequence: list(islice(rows, len(i.scoring.tokens))) for i in step if i.scoring}
    return outcome
