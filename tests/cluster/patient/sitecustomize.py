"""Keeps a router on a busy machine from taking its own delay for Redis's. Python imports this at start-up."""

import sys

if "router" in sys.orig_argv:
    from pdserve.router.accounts import redis, store

    redis.PATIENCE_S = store._LOAD_PATIENCE_S = 1.5
