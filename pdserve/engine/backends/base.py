"""What the engine needs of a backend. A backend is imported only once it is chosen."""

from concurrent.futures import Future
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kvtransfer import Pool
from pdserve.common.hub.download import ModelFiles
from pdserve.common.settings import EngineSettings
from pdserve.engine.backends.capacity import Capacity
from pdserve.engine.backends.choice import choose_backend
from pdserve.engine.backends.step_output import LogitsEdits
from pdserve.engine.distributed.host_group import ALONE, HostGroup
from pdserve.engine.models.checkpoint import WeightsIdentity
from pdserve.engine.models.config import ModelSpec
from pdserve.engine.step import Step, StepOutput


class Backend(Protocol):
    name: str
    gpus: list[str]
    dtype: str
    weights: WeightsIdentity
    capacity: Capacity
    pool: Pool
    depth: int  # how many steps may be in flight

    def forward(self, step: Step) -> None:
        """Starts a step, which runs after those before it. `sample` must follow before the next."""

    def sample(self, edits: LogitsEdits) -> Future[StepOutput]:
        """Has the latest step finish. The time since `forward` can go into making the edits."""

    def launch(self, step: Step) -> Future[StepOutput]:
        self.forward(step)
        return self.sample({})

    def logits(self, step: Step) -> NDArray[np.float32]:
        """Runs a step with nothing else in flight, and returns [sample, vocabulary] instead of sampling."""


def load_backend(files: ModelFiles, config: ModelSpec, settings: EngineSettings, ranks: HostGroup = ALONE) -> Backend:
    if settings.backend == "sim":
        from pdserve.engine.backends.sim import SimBackend

        return SimBackend(config, settings)
    if choose_backend(settings) == "cuda":
        from pdserve.engine.backends.cuda.backend import CudaBackend

        return CudaBackend(files, config, settings, ranks)
    from pdserve.engine.backends.paddle.backend import PaddleBackend

    return PaddleBackend(files, config, settings, ranks)
