"""Reads from the settings how many ranks there are, and which shard and GPU each has."""

from pdserve.common.errors import UserError
from pdserve.common.settings import EngineSettings
from pdserve.engine.models.shard import Shard


def shard_of(settings: EngineSettings, rank: int = 0) -> Shard:
    if settings.backend == "sim":  # The simulator has no model to divide, so it is one process at any size.
        return Shard()
    return Shard(rank, settings.tensor_parallel_size, settings.enable_expert_parallel)


def gpu_indices(settings: EngineSettings) -> list[int] | None:
    """Returns each rank's GPU, or None if `--device` is the name of a Paddle device."""
    size = settings.tensor_parallel_size
    if settings.device is None:
        return list(range(size))
    names = [name.strip() for name in settings.device.split(",")]
    if len(names) == 1 and not names[0].isdecimal():
        return None
    if len(names) != size or not all(name.isdecimal() for name in names):
        raise UserError(
            f"--device {settings.device} does not fit --tensor-parallel-size {size}: "
            f"give a GPU's index for each rank, such as {','.join(map(str, range(size)))}"
        )
    return list(map(int, names))
