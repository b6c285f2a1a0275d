"""What a simulation is given, and what it gives back."""

import math
from dataclasses import dataclass, field

from pdserve.bench.goodput import ATTAINMENT, Slo, longest_tenth
from pdserve.bench.sim.host import Host
from pdserve.common.counts import Counts
from pdserve.common.profile import Profile
from pdserve.router.scaling.planner import Decision


@dataclass(frozen=True)
class Scenario:
    profile: Profile
    counts: Counts  # at the start
    slo: Slo = field(default_factory=Slo)
    planner: bool = False
    total: range | None = None  # the nodes that the planner may have, if it may change that
    link_bytes_per_s: float = 50e9  # each node's, each way
    remote_prefill_min_tokens: int = 16
    size_chunks: bool = True  # whether nodes are told the target for the gap
    feedback: bool = True  # whether they are also told of overruns, and placement and nodes of the TTFT target
    assumed_attention_share: float | None = None  # Nodes start from this cost of attention, if not from the true one.
    host: Host = field(default_factory=Host)
    max_step_tokens: int | None = None  # Default: the profile's.
    noise: float = 0.05  # the standard deviation of a step's time, as a share of it
    seed: int = 0


@dataclass(slots=True)
class Served:
    """One request. Times that never came are infinite."""

    at_s: float
    input_len: int
    output_len: int
    first_s: float = math.inf
    last_s: float = math.inf
    long_gaps: int = 0
    met: bool = False

    @property
    def ttft_s(self) -> float:
        return self.first_s - self.at_s

    @property
    def tpot_s(self) -> float:
        return (self.last_s - self.first_s) / max(1, self.output_len - 1)


@dataclass
class Result:
    groups: list[list[Served]]  # the requests that count, in the groups that must each attain the SLO
    stopped: bool = False  # early, once it could no longer attain; the rest of this is then incomplete
    keeps_up: bool = True  # False if the mean wait for a first token was far over its target
    roles: list[tuple[float, Counts]] = field(default_factory=list)  # of the serving nodes, at each change
    decisions: list[tuple[float, Decision]] = field(default_factory=list)
    switches_s: list[float] = field(default_factory=list)  # an entry for each node's change of role
    migrations: int = 0
    preemptions: int = 0
    prompt_tokens_computed: int = 0
    prompt_tokens_lent: int = 0  # those of them that prefill nodes computed for others
    node_seconds: float = 0.0  # those spent starting included

    @property
    def requests(self) -> list[Served]:
        return [request for group in self.groups for request in group]

    @property
    def attainment(self) -> float:
        """Of the worst group."""
        return min(_share_met(group) for group in self.groups)

    @property
    def attains(self) -> bool:
        return not self.stopped and self.keeps_up and self.attainment >= ATTAINMENT

    @property
    def longest_tenth_attainment(self) -> float:
        least = longest_tenth([request.input_len for request in self.requests])
        return _share_met([request for request in self.requests if request.input_len >= least])


def _share_met(requests: list[Served]) -> float:
    return sum(request.met for request in requests) / len(requests) if requests else 1.0
