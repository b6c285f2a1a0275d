"""Models the time between steps: how long messages take, and how that grows as processes compete for cores."""

import math
from dataclasses import dataclass

# The time that messages between processes take, as measured around idle nodes on one host.
REQUEST_S = 0.003  # From a client to an engine.
LOAN_REQUEST_S = 0.003  # From a borrower to its lender.
CONFIRMATION_S = 0.005  # From the end of a transfer until the borrower may use the blocks.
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

    delay_s: float = 0.0003  # The mean of the random time that a step's tokens take to reach their clients.
    shared_cores: float = math.inf  # The cores that all nodes, the router and the clients share.

    def slowdown(self, steps_per_s: float, tokens_per_s: float, requests_per_s: float) -> float:
        """The factor by which a message takes longer, because each process on its way waits for a core."""
        busy_cores = steps_per_s * _STEP_CPU_S + tokens_per_s * _TOKEN_CPU_S + requests_per_s * _REQUEST_CPU_S
        return 1 / (1 - min(busy_cores / self.shared_cores, _MAX_UTILIZATION))
