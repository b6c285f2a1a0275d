import os
import subprocess
import sys

import pytest

from tests.kube.kubelet.node import ISOLATE
from tests.support.cluster import ROOT
from tests.support.network import can_isolate
from tests.support.processes import start_child


@pytest.mark.timeout(1000)
@pytest.mark.parametrize("scenario", ["scaling", "model_rollouts", "two_nodes_in_a_pod", "two_pools"])
def test_a_release_loses_no_stream(scenario, tmp_path):
    if not can_isolate() or subprocess.run([*ISOLATE, "true"], check=False).returncode:
        reason = "running pods needs iproute2 and user namespaces"
        assert not os.environ.get("CI"), reason
        pytest.skip(reason)
    # A process with threads cannot enter a user namespace, so the scenario gets a pytest of its own.
    inner = [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", "--timeout=900", f"--basetemp={tmp_path}"]
    command = [*ISOLATE, *inner, f"tests/kube/scenarios.py::test_{scenario}"]
    run = start_child(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        print(run.communicate()[0])
    finally:
        run.kill()
    assert run.returncode == 0
