"""What happens between steps: the time that messages take, and how that grows as processes compete for cores."""

import math
from dataclasses import dataclass

# What messages between processes take, as measured around idle nodes on one host.
REQUEST_S = 0.003  # from a client to an engine
LOAN_REQUEST_S = 0.003
CONFIRMATION_S = 0.005
# An engine with one step in flight leaves its device idle while it settles that step and plans the next.
TURNAROUND_S = 0.0003

# The processor time of the nodes, the router and a load generator together, as measured on AMD EPYC cores.
_STEP_CPU_S = 0.0012
_TOKEN_CPU_S = 0.00008
_REQUEST_CPU_S = 0.008
_MAX_UTILIZATION = 0.95


@dataclass(frozen=True)
class Host:
    """By default, each process has a core to itself."""

    delay_s: float = 0.0003  # the mean of the random time that a step's tokens take to reach their clients
    shared_cores: float = math.inf  # that all nodes, the router and the clients have between them

    def slowdown(self, steps_per_s: float, tokens_per_s: float, requests_per_s: float) -> float:
        """How many times as long a message takes, since each process on its way waits for a core."""
        cores = steps_per_s * _STEP_CPU_S + tokens_per_s * _TOKEN_CPU_S + requests_per_s * _REQUEST_CPU_S
        return 1 / (1 - min(cores / self.shared_cores, _MAX_UTILIZATION))
