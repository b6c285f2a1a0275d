"""A backend with no model, for load tests: steps take the time that a profile gives, and the text is nonsense."""

import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from kvtransfer import HostPool, Pool
from pdcluster.profile import read_profile
from pdcluster.settings import EngineSettings
from pdengine.backends.capacity import fit_capacity
from pdengine.model.config import ModelConfig
from pdengine.step import Step, work_of

_BLOCK_BYTES = 64  # Loans really move blocks, but there is no KV to put in them.


class SimBackend:
    name = weights = "sim"
    dtype = "simulated time"

    def __init__(self, config: ModelConfig, settings: EngineSettings) -> None:
        self._profile = profile = read_profile(settings.sim_profile)
        self.gpus: list[str] = []
        self.depth = profile.steps_in_flight
        spare_bytes = profile.kv_tokens // settings.block_size * _BLOCK_BYTES
        step_tokens = settings.max_num_batched_tokens or profile.max_step_tokens
        self.capacity = fit_capacity(config, settings, _BLOCK_BYTES, spare_bytes, step_tokens)
        self.pool: Pool = HostPool(self.capacity.pool_blocks, _BLOCK_BYTES)
        self._quarter = max(1, config.vocab_size // 4)
        self._samples: list[int] = []
        self._busy_until = 0.0
        self._device = ThreadPoolExecutor(1, "step")

    def launch(self, step: Step) -> Future[list[int]]:
        # A token follows from the one before it, so a resumed stream has the same text. Special tokens lie at
        # either end of a vocabulary, so these come from its second quarter.
        keys = [
            (self._samples[item.feed] if item.feed >= 0 else item.tokens[-1], item.end)
            for item in step
            if item.sampling
        ]
        self._samples = [self._quarter + hash(key) % self._quarter for key in keys]
        self._busy_until = max(self._busy_until, time.monotonic()) + self._profile.step_s(work_of(step))
        return self._device.submit(_yield_at, self._busy_until, self._samples)

    def logits(self, step: Step) -> NDArray[np.float32]:
        raise NotImplementedError("the sim backend has no model")


def _yield_at(moment: float, samples: list[int]) -> list[int]:
    time.sleep(max(0.0, moment - time.monotonic()))
    return samples
