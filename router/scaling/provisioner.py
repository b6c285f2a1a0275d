"""What the leading router needs of whatever starts and stops nodes."""

from dataclasses import dataclass, field
from typing import Protocol

from pdserve.common.counts import Counts
from pdserve.common.registry.records import Bounds, Member


class ProvisionError(Exception):
    """The provisioner could not be asked, or refused. The message names the cause."""


@dataclass(frozen=True)
class PoolStatus:
    """A pool of nodes, as its provisioner finds it at one moment."""

    size: int  # how many nodes it is set to have, running or not
    first_counts: str  # the counts that the deployment declares, such as "prefill=1 decode=2 mixed=0"
    step: int = 1  # Nodes come and go this many at a time.
    pending: list[str] = field(default_factory=list)  # Each line says why some nodes are not running yet.
    max_nodes: int | None = None  # how many nodes it has room for, if that is fixed
    tensor_parallel_size: int = 1
    first_autoscale: Bounds | None = None  # the bounds that the deployment declares
    roles: Counts | None = None  # This is set where nodes are started with their roles, and so need no counts.


def pool_name(tensor_parallel_size: int) -> str:
    """The name of the pool of those nodes that no deployment has put in a named one."""
    return f"tp{tensor_parallel_size}"


class Provisioner(Protocol):
    """Looks after one pool. A `size` is always a multiple of its `step`. The async methods raise `ProvisionError`."""

    name: str

    def owns(self, member: Member) -> bool: ...

    async def inspect(self) -> PoolStatus:
        """Called about once a second by the leader, and by any router while a `pdctl scale` waits."""

    async def objection(self, size: int) -> str | None:
        """Why this many nodes cannot fit, if that is known beforehand."""

    def leaving(self, members: list[Member], size: int) -> set[str]:
        """The ids of the members that the pool loses at `size`. Where there is a choice, earlier members go first."""

    async def resize(self, size: int, leaving: list[Member]) -> None:
        """The members in `leaving` have been drained. It returns without waiting for nodes to start or end."""
