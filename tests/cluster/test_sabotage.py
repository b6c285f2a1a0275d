"""A fault that has lost its target must fail, since the tests that plant it could pass without it."""

import os
import subprocess
import sys

import pytest

from tests.support.cluster import sabotage_env
from tests.support.sabotage.sitecustomize import FAULTS


@pytest.mark.parametrize("name", FAULTS)
def test_every_name_that_a_fault_replaces_exists(name):
    fault, _ = FAULTS[name]
    targets = []
    fault(lambda owner, attribute, value: targets.append((owner, attribute)))
    assert targets
    assert [(owner, attribute) for owner, attribute in targets if not hasattr(owner, attribute)] == []


def test_a_process_whose_fault_cannot_be_planted_does_not_run():
    command = [sys.executable, "-c", "print('ran')"]
    result = subprocess.run(command, env=os.environ | sabotage_env("misspelled"), capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert "misspelled" in result.stderr
