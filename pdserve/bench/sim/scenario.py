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
    counts: Counts  # The roles at the start.
    slo: Slo = field(default_factory=Slo)
    planner: bool = False
    total: range | None = None  # With autoscale, the sizes that the planner may choose from.
    link_bytes_per_s: float = 50e9  # The speed of each node's link, in each direction.
    remote_prefill_min_tokens: int = 16
    size_chunks: bool = True  # Whether nodes are told the ITL target.
    feedback: bool = True  # Whether nodes are told their overruns, and whether they and placement know the TTFT target.
    # The cost of attention that nodes assume at first. The default is the profile's true cost.
    assumed_attention_share: float | None = None
    host: Host = field(default_factory=Host)
    max_step_tokens: int | None = None  # The default is the profile's.
    noise: float = 0.05  # The standard deviation of a step's time, as a share of that time.
    seed: int = 0


@dataclass(slots=True)
class Served:
    """What happened to one request. The time of a token that never came is infinite."""

    at_s: float
    input_len: int
    output_len: int
    first_s: float = math.inf
    last_s: float = math.inf
    long_gaps: int = 0  # The gaps between its tokens that exceeded the ITL target.
    met: bool = False  # Whether it met the SLO.

    @property
    def ttft_s(self) -> float:
        return self.first_s - self.at_s

    @property
    def tpot_s(self) -> float:
        return (self.last_s - self.first_s) / max(1, self.output_len - 1)


@dataclass
class Result:
    groups: list[list[Served]]  # The requests that count, in groups that must each attain the SLO.
    stopped: bool = False  # The run ended once it could no longer attain the SLO, so the figures are incomplete.
    keeps_up: bool = True  # False if the mean wait for a first token was far over its target.
    roles: list[tuple[float, Counts]] = field(default_factory=list)  # The serving nodes' roles, at each change.
    decisions: list[tuple[float, Decision]] = field(default_factory=list)
    switches_s: list[float] = field(default_factory=list)  # The time of each change of a node's role.
    migrations: int = 0
    preemptions: int = 0
    prompt_tokens_computed: int = 0
    prompt_tokens_lent: int = 0  # The part of those that prefill nodes computed for others.
    node_seconds: float = 0.0  # They include the time that nodes took to start.

    @property
    def requests(self) -> list[Served]:
        return [request for group in self.groups for request in group]

    @property
    def attainment(self) -> float:
        """The share of requests that met the SLO, in the worst group."""
        return min(_share_met(group) for group in self.groups)

    @property
    def attains(self) -> bool:
        return not self.stopped and self.keeps_up and self.attainment >= ATTAINMENT

    @property
    def longest_tenth_attainment(self) -> float:
        min_len = longest_tenth([request.input_len for request in self.requests])
        return _share_met([request for request in self.requests if request.input_len >= min_len])


def _share_met(requests: list[Served]) -> float:
    return sum(request.met for request in requests) / len(requests) if requests else 1.0
