"""Collectives among ranks on GPUs. They use NCCL, or gloo where ranks share a card, which NCCL refuses."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as distributed

from pdserve.common.errors import UserError
from pdserve.engine.distributed.host_group import HostGroup
from pdserve.engine.layers.ops import Tensor

# A rank may wait while another loads or compiles. Once the node serves, its main process detects a hang much sooner.
_TIMEOUT = timedelta(hours=2)
_ERROR_DELAY_S = 2.0


class TorchCollectives:
    """Calls are ordered with the current stream. NCCL's are queued and can be captured. gloo's wait for the GPU."""

    def __init__(self, ranks: HostGroup, library: str) -> None:
        self._size = ranks.size
        # The ranks are on one machine, and both libraries would listen on its public address.
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # NCCL's health service would take a fixed port.
        try:
            store = distributed.FileStore(ranks.rendezvous_path, ranks.size)
            distributed.init_process_group(
                library, timeout=_TIMEOUT, world_size=ranks.size, rank=ranks.rank, store=store
            )
            self.all_reduce(torch.zeros(1, device="cuda")).item()  # NCCL connects on first use.
        except RuntimeError as error:
            raise UserError(f"the ranks could not connect over {library}: {error}") from error

    def all_reduce(self, x: Tensor) -> Tensor:
        with _delaying_errors():
            distributed.all_reduce(x)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        parts = list(x.new_empty(self._size, *x.shape))
        with _delaying_errors():
            distributed.all_gather(parts, x)
        return torch.cat(parts, dim=1)

    def broadcast(self, x: Tensor) -> None:
        """Gives every rank the `x` of rank 0."""
        with _delaying_errors():
            distributed.broadcast(x, src=0)


@contextmanager
def _delaying_errors() -> Iterator[None]:
    """A collective fails when another rank dies. The delay lets the node report that rank, and end this one first."""
    try:
        yield
    except RuntimeError:
        time.sleep(_ERROR_DELAY_S)
        raise
