import logging
import os

import pytest

from tests.reference.checkpoints import write_tiny
from tests.support.oracle import Oracle

_MOST_WORKERS = 4  # The files that take longest bound the gain, and each worker runs clusters of several GB.
_LONGEST_FILE = "tests/kube/test_end_to_end.py"


def pytest_configure(config):
    logging.getLogger("asyncio").addFilter(_is_of_the_running_test)


def _is_of_the_running_test(record):
    """gRPC has one queue for a process, so the next test's loop gets the last events of a loop that has closed."""
    error = record.exc_info and record.exc_info[1]
    return not ("PollerCompletionQueue" in record.getMessage() and str(error) == "Event loop is closed")


def pytest_xdist_auto_num_workers(config):
    """GPU tests take turns, since a node sizes its pool from the whole card."""
    chosen = config.getoption("markexpr")
    if "gpu" in chosen and "not gpu" not in chosen:
        return 0
    cores = len(os.sched_getaffinity(0))
    workers = min(cores + 1, _MOST_WORKERS)  # One more than the cores, since tests also wait: for leases, say.
    # Threads that share a core spin for each other.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // workers)))
    return workers if cores > 1 else 0


def pytest_collection_modifyitems(items):
    """In its turn, the longest file would end alone, beside idle cores."""
    items.sort(key=lambda item: not item.nodeid.startswith(_LONGEST_FILE))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def oracle(tiny_model):
    return Oracle(tiny_model)
