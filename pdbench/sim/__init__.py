"""The simulator: discrete events around the product's own scheduler, placement and planner. Internal."""

from pdbench.sim.cluster import simulate
from pdbench.sim.scenario import Result, Scenario

__all__ = ["Result", "Scenario", "simulate"]
