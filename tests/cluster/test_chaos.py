import os
import subprocess
import sys
import warnings

import pytest

from tests.support.cluster import ROOT
from tests.support.network import can_isolate
from tests.support.processes import start_child


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_short_chaos_run_loses_no_stream(tmp_path):
    flags = ["--faults=10", "--streams=100", f"--logs={tmp_path}"]
    if not can_isolate():
        assert not os.environ.get("CI"), "CI needs iproute2 and user namespaces, in order to cut links"
        warnings.warn("no link is cut: that needs iproute2 and user namespaces", stacklevel=1)
        flags.append("--no-namespaces")
    run = start_child(
        [sys.executable, "-m", "tests.cluster.chaos", *flags], cwd=ROOT, stdout=subprocess.PIPE, text=True
    )
    try:
        report = run.communicate()[0]
    finally:
        run.kill()
    assert run.returncode == 0, report
    assert " 0 failed" in report and " 0 wrong" in report
