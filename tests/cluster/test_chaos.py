import os
import re
import subprocess
import sys
import warnings

import pytest

from tests.support.cluster import ROOT, sabotage_env
from tests.support.network import can_isolate
from tests.support.processes import start_child

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def run_chaos(*flags, env=None):
    """Returns the exit status and the report."""
    if not can_isolate():
        assert not os.environ.get("CI"), "CI needs iproute2 and user namespaces, in order to cut links"
        warnings.warn("no link is cut: that needs iproute2 and user namespaces", stacklevel=1)
        flags = (*flags, "--no-namespaces")
    command = [sys.executable, "-m", "tests.cluster.chaos", *flags]
    run = start_child(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, env=os.environ | (env or {}))
    try:
        report = run.communicate()[0]
    finally:
        run.kill()
    return run.returncode, report


@pytest.mark.parametrize("flags", ["--faults=10", "--faults=5 --family=gemma3", "--faults=5 --family=qwen3_5 --images"])
def test_a_short_chaos_run_loses_no_stream(tmp_path, flags):
    status, report = run_chaos(*flags.split(), "--streams=100", f"--logs={tmp_path}")
    assert status == 0, report
    assert " 0 failed" in report and " 0 wrong" in report


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_it_fails_if_a_window_s_page_or_a_state_is_swapped(tmp_path, family):
    flags = [f"--family={family}", "--faults=2", "--streams=30", f"--logs={tmp_path}"]
    status, report = run_chaos(*flags, env=sabotage_env("swapped"))
    assert status == 1
    assert " 0 failed" in report and re.search(r"tokens, [1-9]\d* wrong", report), report
