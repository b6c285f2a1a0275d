"""Collectives among ranks on a CPU. Paddle's own take 1.4 ms a call, and its store listens on every interface."""

from pdserve.engine.backends.paddle.library import from_host
from pdserve.engine.distributed.host_group import HostGroup
from pdserve.engine.layers.ops import Tensor


class PaddleCollectives:
    def __init__(self, ranks: HostGroup) -> None:
        self._ranks = ranks

    def all_reduce(self, x: Tensor) -> Tensor:
        return from_host(self._ranks.all_reduce(x.numpy()))

    def all_gather(self, x: Tensor) -> Tensor:
        return from_host(self._ranks.all_gather(x.numpy()))
