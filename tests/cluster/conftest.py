import random
import re

import pytest

from tests.support.cluster import TINY_FLAGS, Cluster, up
from tests.support.etcd import Etcd


@pytest.fixture
def prompt():
    """Makes prompts that no cache has seen."""
    return lambda length: random.choices(range(4, 250), k=length)


@pytest.fixture
def etcd(tmp_path):
    with Etcd(tmp_path) as server:
        yield server


@pytest.fixture
def cluster(tmp_path, etcd, tiny_model):
    with Cluster(tmp_path, etcd, tiny_model) as started:
        yield started
        for process in started.processes:
            print(process.log[-3000:])
            assert not re.search("^Traceback", process.log, re.MULTILINE)


@pytest.fixture(scope="module")
def pair(tmp_path_factory, tiny_model):
    """`pdctl up` with the tiny model, and every prompt sent to the prefill node."""
    flags = [f"--model={tiny_model}", *TINY_FLAGS, "--remote-prefill-min-tokens=0", "--max-num-seqs=8"]
    with up(tmp_path_factory.mktemp("pair"), *flags) as endpoint:
        endpoint.prefiller, endpoint.decoder = (endpoint.node(role)["id"] for role in ("prefill", "decode"))
        yield endpoint
        assert "Traceback" not in endpoint.process.log
