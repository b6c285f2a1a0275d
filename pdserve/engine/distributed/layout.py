"""What the settings say of the ranks: how many there are, and the shard and GPU of each."""

from pdserve.common.errors import UserError
from pdserve.common.settings import EngineSettings
from pdserve.engine.models.shard import Shard


def shard_of(settings: EngineSettings, rank: int = 0) -> Shard:
    if settings.backend == "sim":  # It has no model to divide, so it is one process at any size.
        return Shard()
    return Shard(rank, settings.tensor_parallel_size, settings.enable_expert_parallel)


def gpu_indices(settings: EngineSettings) -> list[int] | None:
    """By rank. None if `--device` is a Paddle device's name."""
    size = settings.tensor_parallel_size
    if settings.device is None:
        return list(range(size))
    words = [word.strip() for word in settings.device.split(",")]
    if len(words) == 1 and not words[0].isdecimal():
        return None
    if len(words) != size or not all(word.isdecimal() for word in words):
        raise UserError(
            f"--device {settings.device} does not fit --tensor-parallel-size {size}: "
            f"give a GPU's index for each rank, such as {','.join(map(str, range(size)))}"
        )
    return list(map(int, words))
