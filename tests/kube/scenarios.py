"""The chart and pdctl against real Kubernetes controllers. `test_end_to_end.py` runs each of these in namespaces."""

import json
import subprocess
from collections import Counter

import httpx2
import pytest

from tests.kube.kubelet import node as kubelet
from tests.kube.release import MODELS_CLAIM, PLAIN_ETCD_RELEASE, Release, finish, read_until
from tests.kube.traffic import Model, Traffic
from tests.reference.checkpoints import VOCAB, write_tiny
from tests.support.certificates import make_certificates
from tests.support.cluster import ROOT
from tests.support.kubernetes import ControlPlane
from tests.support.network import HUB, make_hub

IMAGE_ENV = {"HOME": "/home/pdserve", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT / "tests/support/sabotage")}

# For scenarios that start many pods of one model. The others show that KV crosses between pods whole.
on_simulated_nodes = pytest.mark.parametrize("backend", ["sim"])


@pytest.fixture
def backend():
    return "paddle"


@pytest.fixture
def models(tmp_path, backend):
    """The second has other weights, and its tokenizer numbers the same words backwards."""
    folders = {name: write_tiny(tmp_path / "models" / name, seed=seed) for seed, name in enumerate(["first", "second"])}
    file = folders["second"] / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    tokenizer["model"]["vocab"] = {word: VOCAB - 1 - token for word, token in tokenizer["model"]["vocab"].items()}
    file.write_text(json.dumps(tokenizer))
    return {name: Model(folder, backend) for name, folder in folders.items()}


@pytest.fixture
def release(tmp_path, models, backend, monkeypatch):
    make_hub()
    with (
        ControlPlane(tmp_path / "plane", HUB) as plane,
        kubelet.Node(plane, tmp_path / "pods", IMAGE_ENV, {MODELS_CLAIM: tmp_path / "models"}) as node,
    ):
        monkeypatch.setenv("KUBECONFIG", str(plane.kubeconfig))
        release = Release(plane, node.api, tmp_path, backend)
        yield release
        print(release.kubectl("get", "pods", "-o", "wide"))
        logs = {log: log.read_text() for log in sorted(tmp_path.glob("pods/*/*/*.log"))}
        for log, text in logs.items():
            print(f"--- {log}\n{text[-1500:]}")
        assert not node.api.errors
        assert not release.restarted()
        assert not [log for log, text in logs.items() if "Traceback" in text]
        assert not [
            pod["metadata"]["name"] for pod in release.last_seen.values() if pod["status"]["phase"] == "Failed"
        ], "a pod that was told to stop did not end cleanly"


@pytest.fixture
def plain_etcd_chart(tmp_path):
    archive = subprocess.check_output(["git", "archive", PLAIN_ETCD_RELEASE, "deploy/helm"], cwd=ROOT)
    subprocess.run(["tar", "-x", "--no-same-owner", "-C", tmp_path], input=archive, check=True)
    return tmp_path / "deploy" / "helm"


@on_simulated_nodes
def test_scaling(release, models):
    release.helm("install")
    release.settle(2, prefill=1, decode=1)
    assert_serves(release, models["first"])
    assert_routers_share_responses(release)

    with Traffic(release.url, [models["first"]]) as traffic:
        release.kubectl("cordon", kubelet.NAME)
        scale = release.start_scale("prefill=4", "decode=8")
        assert "were unschedulable" in read_until(scale, "cannot be scheduled")
        release.kubectl("uncordon", kubelet.NAME)
        finish(scale)
        assert release.roles() == {"prefill": 4, "decode": 8}
        assert release.wait_for(lambda: transfer_paths(release), "a transfer") == {"tcp"}

        scale_across(release, prefill=7, decode=5)

        before = assignments(release)
        assert "more than the 12" in release.pdctl("scale", "prefill=5", "decode=8", fails=True)
        assert assignments(release) == before

        with release.scaling_forbidden():
            scale = release.start_scale("prefill=1", "decode=2")
            drained = wait_for_drained_pods(release, nodes=9)
            assert "scaling is on hold" in read_until(scale, "cannot scale")
            assert_events_tell_of_the_scales(release)
            leader = kill_leader(release, traffic)
            assert scale.poll() is None and not release.removed
        finish(scale)
        assert release.roles() == {"prefill": 1, "decode": 2}
        release.settle(3, prefill=1, decode=2)
        assert release.status()["router"]["leader"] in set(release.pods("router")) - {leader}
        assert sorted(release.removed) == drained
        assert_events_tell_of_the_scales(release)
        for _ in range(5):  # The Service picks a router at random, and the new one has to know the history too.
            assert_events_tell_of_the_scales(release)

        release.helm("upgrade")
        assert_scale_is_kept(release, prefill=1, decode=2)
        release.kubectl("apply", "-f", "-", input=release.helm("template"))
        assert_scale_is_kept(release, prefill=1, decode=2)
        release.helm("upgrade", {"prefill.replicas": 2, "decode.replicas": 2})
        release.settle(4, prefill=2, decode=2)
        assert (len(release.added), len(release.removed)) == (13, 9)


def test_model_rollouts(release, models, tmp_path):
    # Three etcd members and mutual TLS come along, since nothing else starts them from the chart.
    tls = make_certificates(tmp_path / "tls")
    files = {"ca.crt": tls.ca_file, "tls.crt": tls.cert_file, "tls.key": tls.key_file}
    release.kubectl("create", "secret", "generic", "grpc", *(f"--from-file={key}={files[key]}" for key in files))
    etcd = {"etcd.replicas": 3, "etcd.persistence.enabled": "true"}
    release.helm("install", etcd | {"grpcTls.existingSecret": "grpc", "grpcTls.serverName": "localhost"})
    release.settle(2, prefill=1, decode=1)
    with Traffic(release.url, models.values()):
        change_model_and_back(release, models, pods=2, prefill=1, decode=1)
        release.scale("prefill=0", "decode=0", "mixed=1")
        release.settle(1, mixed=1)
        change_model_and_back(release, models, pods=1, mixed=1)


def test_two_nodes_in_a_pod(release, models):
    release.helm("install", {"nodesPerPod": 2})
    release.settle(1, prefill=1, decode=1)
    assert_serves(release, models["first"])
    with Traffic(release.url, models.values()):
        assert release.wait_for(lambda: transfer_paths(release), "a transfer") == {"shm"}
        release.scale("prefill=2", "decode=4")
        assert release.roles() == {"prefill": 2, "decode": 4}
        assert Counter(node["pod"] for node in release.status()["nodes"]) == dict.fromkeys(release.pods("node"), 2)

        scale_across(release, prefill=4, decode=2)

        with release.scaling_forbidden():
            scale = release.start_scale("prefill=1", "decode=2")
            drained = wait_for_drained_pods(release, nodes=2)
        assert "Spare nodes (1) serve as mixed" in finish(scale)
        release.settle(2, prefill=1, decode=2, mixed=1)
        assert release.removed == drained

        change_model_and_back(release, models, pods=2, prefill=1, decode=2, mixed=1)


def test_two_pools(release, models):
    def layout():
        nodes = [node for node in release.status()["nodes"] if node["state"] == "ready"]
        return Counter((node["pool"], node["tensor_parallel_size"], node["role"]) for node in nodes)

    wide = {"extraPools.wide.tensorParallelSize": 2, "extraPools.wide.prefill.replicas": 1}
    release.helm("install", wide | {"prefill.replicas": 0, "slo.ttftMs": 60_000, "slo.itlMs": 10_000})
    release.wait_for(lambda: len(release.ready_pods("router")) == 2, "the routers")
    assert release.scale("--pin").count("The counts are pinned") == 2
    release.settle(2, prefill=1, decode=1)
    with Traffic(release.url, [models["first"]]):
        assert release.wait_for(lambda: transfer_paths(release), "a transfer") == {"tcp"}
        release.scale("decode=2", "--pin")
        release.scale("prefill=1", "decode=1", "--pool=nodes", "--pin")
        assert layout() == {("wide", 2, "prefill"): 1, ("nodes", 1, "prefill"): 1, ("nodes", 1, "decode"): 1}

        # New bounds reach the leader through the StatefulSet, and apply once the counts are not pinned.
        release.helm("upgrade", {"autoscale.enabled": "true", "autoscale.max": 1})
        assert "the split and the total" in release.scale("--unpin", "--pool=nodes")
        release.wait_for(lambda: release.removed, "a pod to be removed")
        assert release.removed == ["trial-pdserve-nodes-1"] and len(release.added) == 3
        assert "pool nodes: prefill=1 decode=1 becomes prefill=0 decode=1: autoscale" in release.pdctl("events")
        assert "more than the 12" in release.pdctl("autoscale", "on", "--max=13", "--pool=nodes", fails=True)


@on_simulated_nodes
def test_upgrade_of_one_etcd_member(release, models, plain_etcd_chart):
    upgrade_to_a_guarded_etcd(release, models, plain_etcd_chart, values={})


@on_simulated_nodes
def test_upgrade_of_three_etcd_members(release, models, plain_etcd_chart):
    values = {"etcd.replicas": 3, "etcd.persistence.enabled": "true"}
    upgrade_to_a_guarded_etcd(release, models, plain_etcd_chart, values)


def upgrade_to_a_guarded_etcd(release, models, old_chart, values):
    release.helm("install", values, chart=old_chart)
    release.settle(2, prefill=1, decode=1)
    # Only the registry knows of these counts. Without its records, the chart's first counts would apply again.
    release.scale("prefill=0", "decode=0", "mixed=2")
    with Traffic(release.url, [models["first"]]):
        release.helm("upgrade")
        release.wait_for(release.has_rolled_out, "the rollout")
        release.settle(2, mixed=2)
    release.scale("prefill=0")  # This returns once the cluster is at the counts that a router takes to be wanted.
    assert release.roles() == {"mixed": 2}
    assert_routers_share_responses(release)

    # A rollback to the upgrade's revision holds the first node pod again, and must release it again.
    release.helm("upgrade")
    release.roll_back()
    partition = "-ojsonpath={.spec.updateStrategy.rollingUpdate.partition}"
    assert release.kubectl("get", "statefulset/trial-pdserve-nodes", partition) in ("", "0")


def assert_routers_share_responses(release):
    release.wait_for(lambda: release.ready_pods("redis"), "Redis")
    first, second = release.ready_pods("router").values()
    stored = release.respond(first)["id"]
    # A router finds a Redis that has just started with its next probe.
    url = f"http://{second['status']['podIP']}:8000/v1/responses/{stored}"
    release.wait_for(lambda: httpx2.get(url, trust_env=False).is_success, "the other router to have the response")
    assert release.respond(second, previous_response_id=stored)["previous_response_id"] == stored


def assert_serves(release, model):
    assert model.wrote("t1 t20 t30 t40 t3", *release.chat("t20 t30 t40"))


def transfer_paths(release):
    return {path for node in release.status()["nodes"] for path in node["paths"].values()}


def assignments(release):
    return {node["id"]: (node["role"], node["state"]) for node in release.status()["nodes"]}


def scale_across(release, **roles):
    before = (len(release.added), len(release.removed), set(assignments(release)))
    release.scale(*(f"{role}={count}" for role, count in roles.items()))
    assert release.roles() == roles
    assert (len(release.added), len(release.removed), set(assignments(release))) == before


def wait_for_drained_pods(release, nodes):
    def drained():
        found = [node["pod"] for node in release.status()["nodes"] if node["state"] == "drained"]
        return len(found) == nodes and sorted(set(found))

    return release.wait_for(drained, f"{nodes} drained nodes")


def assert_events_tell_of_the_scales(release):
    events = release.pdctl("events")
    for expected in ("prefill=4 decode=8", "from decode to prefill", "nodes-11) is drained"):
        assert expected in events


def kill_leader(release, traffic):
    """Returns its name, once another pod has taken its place."""
    leader = release.status()["router"]["leader"]
    # The streams of a router that is killed are lost by design, so the clients keep to the other one meanwhile.
    (follower,) = (pod for name, pod in release.pods("router").items() if name != leader)
    traffic.move_to(f"http://{follower['status']['podIP']}:8000")
    release.kubectl("delete", "pod", leader, "--force", "--grace-period=0")
    release.wait_for(lambda: len(release.ready_pods("router").keys() - {leader}) == 2, "a new router")
    traffic.move_to(release.url)
    return leader


def assert_scale_is_kept(release, **roles):
    # This changes no count, but returns only once the cluster is at those that a router now takes to be wanted.
    release.scale("mixed=0")
    assert release.roles() == roles


def change_model_and_back(release, models, pods, **roles):
    routers = set(release.pods("router"))
    release.most_node_pods = pods
    release.helm("upgrade", {"model": "/models/second"})
    release.settle(pods, "second", **roles)
    assert_serves(release, models["second"])
    release.roll_back()
    release.settle(pods, "first", **roles)
    assert_serves(release, models["first"])
    assert release.most_node_pods == pods
    assert set(release.pods("router")) == routers
