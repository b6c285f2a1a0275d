import os
import shutil
import subprocess
import sys

import pytest

from tests.kube.kubelet.node import ISOLATE
from tests.kube.release import PLAIN_ETCD_RELEASE
from tests.support.cluster import ROOT
from tests.support.network import can_isolate
from tests.support.processes import start_child

pytestmark = pytest.mark.slow


@pytest.mark.timeout(1000)
@pytest.mark.parametrize("scenario", ["scaling", "model_rollouts", "two_nodes_in_a_pod", "two_pools"])
def test_a_release_loses_no_stream(scenario, tmp_path):
    run_scenario(scenario, tmp_path)


@pytest.mark.timeout(1000)
@pytest.mark.parametrize("etcd", ["one_etcd_member", "three_etcd_members"])
def test_an_upgrade_to_a_guarded_etcd_loses_no_stream_and_no_record(etcd, tmp_path):
    if not shutil.which("git") or subprocess.run(["git", "cat-file", "-e", PLAIN_ETCD_RELEASE], cwd=ROOT).returncode:
        pytest.skip("the earlier chart comes from the repository's history")
    run_scenario(f"upgrade_of_{etcd}", tmp_path)


def run_scenario(scenario, tmp_path):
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
