import random

import pytest

from tests.support.cluster import checked_cluster
from tests.support.simulated import SIM_FLAGS, SimOracle


@pytest.fixture
def prompt():
    """Makes prompts that no cache has seen."""
    return lambda length: random.choices(range(4, 250), k=length)


@pytest.fixture
def cluster(tmp_path, tiny_model):
    """An etcd, to which a test adds routers and Paddle nodes."""
    with checked_cluster(tmp_path, tiny_model) as started:
        yield started


@pytest.fixture
def sim_cluster(tmp_path, tiny_model):
    """An etcd, to which a test adds routers and simulated nodes."""
    with checked_cluster(tmp_path, tiny_model, SIM_FLAGS) as started:
        yield started


@pytest.fixture(scope="session")
def sim_oracle(tiny_model):
    return SimOracle(tiny_model)
