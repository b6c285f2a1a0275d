"""The pytest plugin for `-m gpu` and `-m multi_gpu`: it selects what this host can run, and shares the card.

A GPU host often lacks the libraries of the CPU tests. Other runs do not load this plugin, so they fail without them.
"""

import fcntl
import gc
import importlib.util
import re
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.reference.checkpoints import SMOLLM2

_ROOT = Path(__file__).resolve().parents[2]
_OWN_PACKAGES = {"pdserve", "kvtransfer", "tests", "benchmarks", "scripts"}
_MAX_CACHED_BYTES = 2 << 30  # of GPU memory, which one worker may keep between its tests
_REPORT_KEY = "not_selected"

# These tests watch the card's free memory, or race with a kernel, so no other test may run beside them.
_NEEDS_WHOLE_CARD = re.compile("returns_its_memory|does_not_wait_for_the_default_stream")


def _is_installed(*alternatives):
    return any(importlib.util.find_spec(name) for name in alternatives)


def _has_smollm2():
    from huggingface_hub import try_to_load_from_cache

    has_slice = (_ROOT / ".tools" / "smollm2-slice" / "config.json").exists()
    return has_slice or isinstance(try_to_load_from_cache(SMOLLM2, "model.safetensors"), str)


@dataclass(frozen=True)
class Need:
    """A test has this need if `pattern` is found in its name, which includes the ids of its parameters."""

    pattern: str
    description: str
    is_met: Callable[[], bool]


_NEEDS = [
    Need(r"^(?!.*paddle-gpu)", "PyTorch, from the cuda extra", lambda: _is_installed("torch")),
    Need(r"on_paddle", "Paddle", lambda: _is_installed("paddle")),
    Need(r"ucx", "NIXL, from the rdma extra", lambda: _is_installed("nixl_cu12", "nixl_cu13")),
    Need(r"\bslice\b|real_weights", f"the model that `hf download {SMOLLM2}` fetches", _has_smollm2),
]


def is_gpu_run(config):
    """Whether the `-m` expression asks for GPU tests."""
    return bool(re.search(r"(?<!not )\b(multi_)?gpu\b", config.getoption("markexpr")))


class GpuRun:
    def __init__(self, config):
        self._config = config
        self._not_selected = Counter()  # by the line that gives the reason

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector):
        """Passes over a file or folder that imports an absent library."""
        report = yield
        if report.failed and (library := _absent_library(report.call.excinfo.value)):
            self._not_selected[f"{collector.nodeid} imports {library}, which is absent"] = 1
            return pytest.CollectReport(collector.nodeid, "passed", longrepr=None, result=[])
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        unmet = [need for need in _NEEDS if not need.is_met()]
        selected = []
        deselected = []
        for item in items:
            if lacking := [need.description for need in unmet if re.search(need.pattern, item.name)]:
                function = item.nodeid.partition("[")[0]
                self._not_selected[f"{function} needs {' and '.join(lacking)}"] += 1
                deselected.append(item)
            else:
                selected.append(item)
        self._config.hook.pytest_deselected(items=deselected)
        # Clusters take longest, so they start first. A test that needs the whole card waits for all the others.
        items[:] = sorted(selected, key=lambda item: (_needs_whole_card(item), "/cluster/" not in item.nodeid))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item):
        """This wraps the hook of pytest-timeout, so that the wait for the card does not count against a test."""
        with Path(__file__).open() as lock:  # All workers have this file, and a lock changes nothing in it.
            fcntl.flock(lock, fcntl.LOCK_EX if _needs_whole_card(item) else fcntl.LOCK_SH)
            try:
                return (yield)
            finally:
                _release_cached_memory()
                fcntl.flock(lock, fcntl.LOCK_UN)

    def pytest_sessionfinish(self):
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[_REPORT_KEY] = dict(self._not_selected)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node):
        """Under xdist only the workers collect, and they all find the same."""
        self._not_selected |= Counter(getattr(node, "workeroutput", {}).get(_REPORT_KEY, {}))

    def pytest_terminal_summary(self, terminalreporter):
        if self._not_selected:
            terminalreporter.section("not selected")
        for line, cases in sorted(self._not_selected.items()):
            terminalreporter.line(line if cases == 1 else f"{line} ({cases} cases)")


def _absent_library(error):
    """The name of the library whose absence caused the error. A missing module of ours is a fault, not an absence."""
    while error and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__
    if error and error.name and (library := error.name.partition(".")[0]) not in _OWN_PACKAGES:
        return library
    return None


def _needs_whole_card(item):
    return bool(_NEEDS_WHOLE_CARD.search(item.name))


def _release_cached_memory():
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized() and torch.cuda.memory_reserved() > _MAX_CACHED_BYTES:
        gc.collect()  # A backend's graphs and buffers refer to each other.
        torch.cuda.empty_cache()
