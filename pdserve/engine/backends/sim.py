"""A backend with no model, for load tests. Steps take the time that a profile gives, and the text is nonsense."""

import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from kvtransfer import Pool
from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.common.profile import read_profile
from pdserve.common.sampling import MIN_LOGPROB, Logprobs
from pdserve.common.settings import EngineSettings
from pdserve.common.steptime import WorkCounter
from pdserve.engine.backends.base import Backend
from pdserve.engine.backends.capacity import block_layout, fit_capacity, host_pool
from pdserve.engine.backends.sampling import gumbel_noise, noise_key
from pdserve.engine.backends.step_output import LogitsEdit, LogitsEdits, apply_edit
from pdserve.engine.distributed.host_group import HostGroup
from pdserve.engine.models.checkpoint import WeightsIdentity
from pdserve.engine.models.spec import ModelSpec
from pdserve.engine.speculation.config import read_speculation
from pdserve.engine.step import Step, StepOutput, work_of

_BLOCK_BYTES = 64  # Loans really move blocks, but there is no KV to put in them.


class SimBackend(Backend):
    name = "sim"
    weights = WeightsIdentity("sim")
    dtype = "simulated time"

    def __init__(self, files: ModelFiles, spec: ModelSpec, settings: EngineSettings, ranks: HostGroup) -> None:
        speculation = read_speculation(settings.speculative_config)
        if speculation and speculation.in_model:
            raise UserError(f"--speculative-config: {speculation.method} needs a model, and the sim backend runs none")
        self._spec = spec
        self._profile = read_profile(settings.sim_profile)
        self.gpus: list[str] = []
        self.depth = self._profile.steps_in_flight
        # A profile with windows or states is simulated with those, whichever model lends the node its tokenizer.
        if self._profile.cache_shape.resumes_anywhere:
            shape = block_layout(spec, settings).shape
            self._counter = WorkCounter.of(shape, settings.block_size)
        else:
            shape = self._profile.shape_in_blocks_of(settings.block_size)
            self._counter = self._profile.counter
        self.capacity = fit_capacity(
            spec,
            settings,
            block_bytes=_BLOCK_BYTES,
            spare_bytes=self._profile.kv_tokens // settings.block_size * _BLOCK_BYTES,
            max_step_tokens=settings.max_num_batched_tokens or self._profile.max_step_tokens,
            shape=shape,
        )
        self.pool: Pool = host_pool(self.capacity, _BLOCK_BYTES)
        self._vocabulary = np.arange(spec.vocab_size, dtype=np.uint32)
        self._quarter_of_vocabulary = max(1, spec.vocab_size // 4)
        self._step: Step = []
        self._previous_samples: list[int] = []
        self._busy_until = 0.0
        self._device = ThreadPoolExecutor(max_workers=1, thread_name_prefix="step")

    def forward(self, step: Step) -> None:
        self._step = step
        work = work_of(step, self._counter)
        work = work._replace(tokens=work.tokens + self._encoding_tokens(step))
        self._busy_until = max(self._busy_until, time.monotonic()) + self._profile.step_s(work)

    def sample(self, edits: LogitsEdits) -> Future[StepOutput]:
        output = StepOutput(tokens=[])
        for item in self._step:
            if item.scoring:
                scored = [self._logprobs(token, item.scoring.top) for token in item.scoring.tokens]
                output.prompt_logprobs[item.sequence] = scored
            for position in item.sampled:
                number = len(output.tokens)
                input_index = position - 1 - item.start
                is_fed = input_index == 0 and item.feed >= 0
                previous = self._previous_samples[item.feed] if is_fed else item.tokens[input_index]
                token = self._next_token(previous, position, edits.get(number))
                output.tokens.append(token)
                if item.sampling and item.sampling.logprobs is not None:
                    output.logprobs[number] = self._logprobs(token, item.sampling.logprobs)
        self._previous_samples = output.tokens
        return self._device.submit(_return_at, self._busy_until, output)

    def logits(self, step: Step) -> NDArray[np.float32]:
        raise NotImplementedError("the sim backend has no model")

    def _encoding_tokens(self, step: Step) -> int:
        """Encoding is taken to last as long as the tokens of text that have the same arithmetic."""
        encoder = self._spec.encoder
        if encoder is None:
            return 0
        sizes = [use.span.num_tokens for item in step for use in item.media if use.pixels]
        return sum(map(encoder.multiplies, sizes)) // self._spec.multiplies_per_token if sizes else 0

    def _logprobs(self, token: int, top: int) -> Logprobs:
        """Makes `token` certain, but lists `top` tokens, so that a router has as much work as with a real model."""
        vocab_size = len(self._vocabulary)
        top_tokens = [(token + rank) % vocab_size for rank in range(min(top, vocab_size))]
        top_logprobs = [0.0 if each == token else MIN_LOGPROB for each in top_tokens]
        return Logprobs(logprob=0.0, rank=1, top_tokens=top_tokens, top_logprobs=top_logprobs)

    def _next_token(self, previous: int, position: int, edit: LogitsEdit | None) -> int:
        """A token follows from its position and the token before it, so a resumed stream has the same text."""
        # Special tokens lie at either end of a vocabulary, so tokens come from its second quarter.
        quarter = self._quarter_of_vocabulary
        token = quarter + hash((previous, position)) % quarter
        if edit is None:
            return token
        is_allowed = edit.allowed is None or (int(edit.allowed[token // 32]) >> (token % 32)) & 1
        # Making a row of logits takes longer than a step, so it is done only if the edit may change the token.
        if is_allowed and not edit.adjustments["bias"].any():
            return token
        logits = gumbel_noise(noise_key(previous, position), self._vocabulary)
        logits[token] = logits.max() + 1
        return int(apply_edit(logits, edit).argmax())


def _return_at(moment: float, output: StepOutput) -> StepOutput:
    time.sleep(max(0.0, moment - time.monotonic()))
    return output
