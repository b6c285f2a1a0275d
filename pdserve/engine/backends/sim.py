"""A backend with no model, for load tests: steps take the time that a profile gives, and the text is nonsense."""

import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from kvtransfer import Pool
from pdserve.common.errors import UserError
from pdserve.common.profile import read_profile
from pdserve.common.sampling import MIN_LOGPROB, Logprobs
from pdserve.common.settings import EngineSettings
from pdserve.engine.backends.base import Backend
from pdserve.engine.backends.capacity import fit_capacity, host_pool
from pdserve.engine.backends.sampling import gumbel_noise, noise_key
from pdserve.engine.backends.step_output import LogitsEdit, LogitsEdits, apply_edit
from pdserve.engine.models.checkpoint import WeightsIdentity
from pdserve.engine.models.config import ModelSpec
from pdserve.engine.speculation.config import read_speculation
from pdserve.engine.step import Step, StepOutput, work_of

_BLOCK_BYTES = 64  # Loans really move blocks, but there is no KV to put in them.


class SimBackend(Backend):
    name = "sim"
    weights = WeightsIdentity("sim")
    dtype = "simulated time"

    def __init__(self, config: ModelSpec, settings: EngineSettings) -> None:
        if (speculation := read_speculation(settings.speculative_config)) and speculation.in_model:
            raise UserError(f"--speculative-config: {speculation.method} needs a model, and the sim backend runs none")
        self._profile = profile = read_profile(settings.sim_profile)
        self.gpus: list[str] = []
        self.depth = profile.steps_in_flight
        spare_bytes = profile.kv_tokens // settings.block_size * _BLOCK_BYTES
        step_tokens = settings.max_num_batched_tokens or profile.max_step_tokens
        self.capacity = fit_capacity(config, settings, _BLOCK_BYTES, spare_bytes, step_tokens)
        self.pool: Pool = host_pool(self.capacity, _BLOCK_BYTES)
        self._quarter = max(1, config.vocab_size // 4)
        self._vocabulary = np.arange(config.vocab_size, dtype=np.uint32)
        self._step: Step = []
        self._samples: list[int] = []
        self._busy_until = 0.0
        self._device = ThreadPoolExecutor(1, "step")

    def forward(self, step: Step) -> None:
        self._step = step
        self._busy_until = max(self._busy_until, time.monotonic()) + self._profile.step_s(work_of(step))

    def sample(self, edits: LogitsEdits) -> Future[StepOutput]:
        outcome = StepOutput([])
        for item in self._step:
            if item.scoring:
                outcome.prompt_logprobs[item.sequence] = [
                    self._certain(t, item.scoring.top) for t in item.scoring.tokens
                ]
            for position in item.sampled:
                number = len(outcome.tokens)
                index = position - 1 - item.start
                previous = self._samples[item.feed] if item.feed >= 0 and not index else item.tokens[index]
                outcome.tokens.append(token := self._draw(previous, position, edits.get(number)))
                if item.sampling and item.sampling.logprobs is not None:
                    outcome.logprobs[number] = self._certain(token, item.sampling.logprobs)
        self._samples = outcome.tokens
        return self._device.submit(_yield_at, self._busy_until, outcome)

    def logits(self, step: Step) -> NDArray[np.float32]:
        raise NotImplementedError("the sim backend has no model")

    def _certain(self, token: int, top: int) -> Logprobs:
        """As many tokens as were asked for, so that a router has the work that a real model would give it."""
        vocab_size = len(self._vocabulary)
        likeliest = [(token + place) % vocab_size for place in range(min(top, vocab_size))]
        return Logprobs(0.0, 1, likeliest, [0.0, *[MIN_LOGPROB] * top][: len(likeliest)])

    def _draw(self, previous: int, position: int, edit: LogitsEdit | None) -> int:
        """A token follows from the one before it, so a resumed stream has the same text."""
        # Special tokens lie at either end of a vocabulary, so these come from its second quarter.
        token = self._quarter + hash((previous, position)) % self._quarter
        if edit is None:
            return token
        is_allowed = edit.allowed is None or int(edit.allowed[token // 32]) >> token % 32 & 1
        if is_allowed and not edit.adjustments["bias"].any():  # A row of logits would take longer than the step.
            return token
        logits = gumbel_noise(noise_key(previous, position), self._vocabulary)
        logits[token] = logits.max() + 1
        return int(apply_edit(logits, edit).argmax())


def _yield_at(moment: float, outcome: StepOutput) -> StepOutput:
    time.sleep(max(0.0, moment - time.monotonic()))
    return outcome
