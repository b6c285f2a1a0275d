"""The chart as Helm renders it without a cluster."""

import functools
import subprocess

import yaml

from tests.support.cluster import ROOT
from tests.support.etcd import BIN

CHART = ROOT / "deploy" / "helm"
EXAMPLES = {path.stem: (f"--values={path}",) for path in sorted((CHART / "examples").glob("*.yaml"))}


def helm_offline(*arguments):
    env = {"KUBECONFIG": "/dev/null", "GOGC": "off"}  # In so short a run, garbage collection only costs time.
    return subprocess.run([BIN / "helm", *arguments], env=env, capture_output=True, text=True)


@functools.cache
def render(*arguments, release="llm", chart=CHART):
    done = helm_offline("template", release, chart, *arguments)
    assert done.returncode == 0, done.stderr
    return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(done.stdout) if item}


def refusal(*arguments):
    """What Helm says of values that it must refuse."""
    done = helm_offline("template", CHART, *arguments)
    assert done.returncode != 0
    return done.stderr


def router_pod(objects):
    return objects["Deployment", "llm-pdserve-router"]["spec"]["template"]


def node_pod(objects):
    return objects["StatefulSet", "llm-pdserve-nodes"]["spec"]["template"]


def container_of(pod):
    (container,) = pod["spec"]["containers"]
    return container
