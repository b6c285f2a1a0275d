"""Lets autoscale remove nodes after seconds, not minutes. Python imports this at start-up."""

import sys

if "up" in sys.orig_argv:
    from pdserve.router.scaling import bursts, planner

    planner._CALM_MEMORY_S, planner._CALM_WAIT_S, planner._SHRINK_WAIT_S = 2.0, 1.0, 3.0
    bursts._MAX_MEMORY_S, bursts._REVIEW_INTERVAL_S = 3.0, 1.0
