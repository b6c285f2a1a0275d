"""Fixtures that make pools, agents and lender processes, and end them in the right order."""

from contextlib import ExitStack

import pytest

from kvtransfer import Agent
from tests.kvtransfer.rig import TOKEN, LenderProcess, lend, make_pool


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def new_pool(cleanup):
    def make(kind="host", num_blocks=34, block_bytes=4096):
        pool = make_pool(kind, num_blocks, block_bytes)
        cleanup.callback(pool.close)
        return pool

    return make


@pytest.fixture
def new_agent(cleanup, new_pool):
    """Returns an agent and its pool. One that `lends` has every block filled and granted."""

    def make(protocols=("ipc", "tcp"), *, lends=False, token=TOKEN, heads=1, **shape):
        pool = new_pool(**shape)
        agent = cleanup.enter_context(Agent(pool, token=token, protocols=protocols, heads=heads))
        if lends:
            lend(agent, pool)
        return agent, pool

    return make


@pytest.fixture
def new_lender_process(cleanup):
    def make(protocols=("ipc", "tcp"), kind="host", num_blocks=34, block_bytes=4096, blocks=None):
        lender = LenderProcess(kind, num_blocks, block_bytes, protocols, blocks)
        cleanup.callback(lender.kill)
        return lender

    return make
