import logging
import os

import pytest

from tests.reference.checkpoints import write_tiny
from tests.support.gpu_run import GpuRun, is_gpu_run
from tests.support.oracle import Oracle

_MAX_WORKERS = 4  # The files that take longest bound the gain, and each worker runs clusters of several GB.
_LONGEST_FILE = "tests/kube/test_end_to_end.py"


def pytest_configure(config):
    logging.getLogger("asyncio").addFilter(_is_of_the_running_test)
    if is_gpu_run(config):
        config.pluginmanager.register(GpuRun(config))
    if workers := config.getoption("numprocesses"):
        # Threads that share a core spin while they wait for each other.
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, _count_cores() // workers)))


def _is_of_the_running_test(record):
    """gRPC has one queue for a process, so the next test's loop gets the last events of a loop that has closed."""
    error = record.exc_info and record.exc_info[1]
    return not ("PollerCompletionQueue" in record.getMessage() and str(error) == "Event loop is closed")


def _count_cores():
    return len(os.sched_getaffinity(0))


def pytest_xdist_auto_num_workers(config):
    """GPU tests take turns unless `-n` gives a number, because only the user knows how many fit on the card."""
    cores = _count_cores()
    if is_gpu_run(config) or cores == 1:
        return 0
    return min(cores + 1, _MAX_WORKERS)  # One more than the cores, since tests also wait: for leases, say.


def pytest_collection_modifyitems(items):
    """The longest file starts first. In its usual turn it would end alone, beside idle cores."""
    items.sort(key=lambda item: not item.nodeid.startswith(_LONGEST_FILE))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def oracle(tiny_model):
    return Oracle(tiny_model)
