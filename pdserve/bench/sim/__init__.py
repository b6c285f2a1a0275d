"""The simulator: discrete events around the product's own scheduler, placement and planner. Internal."""

from pdserve.bench.sim.cluster import simulate
from pdserve.bench.sim.scenario import Result, Scenario

__all__ = ["Result", "Scenario", "simulate"]
