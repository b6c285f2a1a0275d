"""A discrete-event simulator around the product's own scheduler, placement and planner. It is no public API."""

from pdserve.bench.sim.cluster import simulate
from pdserve.bench.sim.scenario import Result, Scenario

__all__ = ["Result", "Scenario", "simulate"]
