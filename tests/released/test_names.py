"""The names that the docs of 0.1.0 show still exist. Other tests hold what each of them does."""

import inspect
import json
import re

import pytest
import typer.main
import yaml

import kvtransfer
from pdserve.cli.app import make_app
from tests.kube.rendering import container_of, render
from tests.released.installed import ROOT, SAMPLES
from tests.released.record import value_paths

NAMES = json.loads((SAMPLES / "names.json").read_text())


@pytest.fixture(scope="module")
def commands():
    return typer.main.get_command(make_app()).commands


@pytest.mark.parametrize("command", NAMES["flags"])
def test_a_command_has_its_flags(commands, command):
    flags = {flag for option in commands[command].params for flag in option.opts + option.secondary_opts}
    assert set(NAMES["flags"][command].split()) - flags == {"-h", "--help"}


def test_every_variable_is_read(commands):
    variables = {option.envvar for command in commands.values() for option in command.params}
    assert set(NAMES["variables"]) <= variables


def test_every_metric_is_still_documented():
    """tests/cluster/test_prometheus.py sees that a running cluster exports exactly the documented ones."""
    rows = re.findall(r"^\|.*", (ROOT / "docs/reference/monitoring.md").read_text(), re.MULTILINE)
    assert set(NAMES["metrics"]) <= set(re.findall(r"`((?:vllm|pdserve):\w+)`", "\n".join(rows)))


def test_the_chart_has_every_value():
    values = yaml.safe_load((ROOT / "deploy/helm/values.yaml").read_text())
    # The chart works these two out unless they are given, so they have no default in values.yaml.
    derived = ["router.resources.requests.memory", "redis.resources.requests.memory"]
    assert set(NAMES["chart_values"]) - set(value_paths(values)) == set(derived)
    objects = render(f"--set={derived[0]}=701Mi,{derived[1]}=702Mi")
    for name, memory in (("router", "701Mi"), ("redis", "702Mi")):
        pod = objects["Deployment", f"llm-pdserve-{name}"]["spec"]["template"]
        assert container_of(pod)["resources"]["requests"]["memory"] == memory


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("HostPool", "num_blocks block_bytes"),
        ("Pool.read", "self"),
        ("Pool.write", "self"),
        ("Pool.read_part", "self"),
        ("Pool.write_part", "self"),
        ("SwapSpace", "pool num_slots"),
        ("SwapSpace.save", "self blocks slots"),
        ("SwapSpace.load", "self slots blocks"),
        ("Agent", "pool token host advertise_host protocols heads"),
        ("Agent.grant", "self key blocks"),
        ("Agent.revoke", "self key"),
        ("Agent.connect", "self card"),
        ("Agent.read", "self card key source target source_heads target_heads"),
        ("Agent.close", "self"),
        ("Transfer", "path size_bytes duration_s"),
        ("describe_environment", ""),
    ],
)
def test_kvtransfer_has_its_functions_with_their_parameters(name, parameters):
    function = kvtransfer
    for part in name.split("."):
        function = getattr(function, part)
    assert list(inspect.signature(function).parameters)[: len(parameters.split())] == parameters.split()


def test_kvtransfer_has_its_other_names():
    assert kvtransfer.PROBE_BLOCKS == 2
    assert issubclass(kvtransfer.TransferError, Exception)
