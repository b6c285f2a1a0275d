"""What the leading router needs of whatever starts and stops nodes."""

from dataclasses import dataclass, field
from typing import Protocol

from pdserve.common.counts import Counts
from pdserve.common.registry.records import Bounds, Member


class ProvisionError(Exception):
    """The provisioner could not be asked, or refused. The message names the cause."""


@dataclass(frozen=True)
class Pool:
    size: int  # the nodes that it is set to have, running or not
    first_counts: str  # as the deployment declares them, such as "prefill=1 decode=2 mixed=0"
    step: int = 1  # nodes come and go this many at a time
    pending: list[str] = field(default_factory=list)  # why some are not running yet, a line for each
    most: int | None = None  # the nodes that it has room for, if that is fixed
    tensor_parallel_size: int = 1
    first_autoscale: Bounds | None = None
    roles: Counts | None = None  # where its nodes bring their own, and so need no counts


def pool_name(tensor_parallel_size: int) -> str:
    """For nodes that no deployment has put in a named pool."""
    return f"tp{tensor_parallel_size}"


class Provisioner(Protocol):
    """Looks after one pool. A `size` is always a multiple of its `step`. The async methods raise `ProvisionError`."""

    name: str

    def owns(self, member: Member) -> bool: ...

    async def inspect(self) -> Pool:
        """Called about once a second by the leader, and by any router while a `pdctl scale` waits."""

    async def objection(self, size: int) -> str | None:
        """Why this many nodes cannot fit, if that is known beforehand."""

    def leaving(self, members: list[Member], size: int) -> set[str]:
        """The ids of those that the pool loses at `size`. Where there is a choice, earlier members go first."""

    async def resize(self, size: int, leaving: list[Member]) -> None:
        """`leaving` have been drained. Returns without waiting for nodes to start or end."""
