"""The ranks' collectives on a CPU. Paddle's own take 1.4 ms a call, and its store listens on every interface."""

from pdengine.backends.paddle.library import from_host
from pdengine.model.decoder import Tensor
from pdengine.ranks.host_group import HostGroup


class PaddleGroup:
    def __init__(self, ranks: HostGroup) -> None:
        self._ranks = ranks

    def all_reduce(self, x: Tensor) -> Tensor:
        return from_host(self._ranks.all_reduce(x.numpy()))

    def all_gather(self, x: Tensor) -> Tensor:
        return from_host(self._ranks.all_gather(x.numpy()))
