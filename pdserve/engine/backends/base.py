"""What the engine needs of a backend, and the registry of backends. A backend is imported only once it is chosen."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kvtransfer import Pool
from pdserve.common.hub.download import ModelFiles
from pdserve.common.lazy_registry import LazyRegistry
from pdserve.common.settings import EngineSettings
from pdserve.engine.backends.capacity import Capacity
from pdserve.engine.backends.choice import choose_backend
from pdserve.engine.backends.step_output import LogitsEdits
from pdserve.engine.distributed.host_group import ALONE, HostGroup
from pdserve.engine.models.checkpoint import WeightsIdentity
from pdserve.engine.models.spec import ModelSpec
from pdserve.engine.step import Step, StepOutput


class Backend(Protocol):
    name: str
    gpus: list[str]
    dtype: str
    weights: WeightsIdentity
    capacity: Capacity
    pool: Pool
    depth: int  # How many steps may be in flight.

    def forward(self, step: Step) -> None:
        """Starts a step, which runs after the earlier ones. `sample` must be called before the next `forward`."""

    def sample(self, edits: LogitsEdits) -> Future[StepOutput]:
        """Finishes the latest step. The caller can prepare the edits while the forward pass runs."""

    def launch(self, step: Step) -> Future[StepOutput]:
        self.forward(step)
        return self.sample({})

    def logits(self, step: Step) -> NDArray[np.float32]:
        """Runs a step with nothing else in flight, and returns [sample, vocabulary] instead of sampling."""


BACKENDS = LazyRegistry[Callable[[ModelFiles, ModelSpec, EngineSettings, HostGroup], Backend]](
    what="backend",
    entry_point_group="pdserve.backends",
    built_in={
        "paddle": "pdserve.engine.backends.paddle.backend:PaddleBackend",
        "cuda": "pdserve.engine.backends.cuda.backend:CudaBackend",
        "sim": "pdserve.engine.backends.sim:SimBackend",
    },
)


def load_backend(files: ModelFiles, spec: ModelSpec, settings: EngineSettings, ranks: HostGroup = ALONE) -> Backend:
    backend_class = BACKENDS.load(choose_backend(settings))
    return backend_class(files, spec, settings, ranks)
