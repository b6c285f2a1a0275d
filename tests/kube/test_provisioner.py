"""The provisioner against a real API server and controllers, with no more rights than a router has."""

import asyncio
import json
import shutil
import socket
import time
from dataclasses import dataclass

import pytest

from pdserve.common.errors import UserError
from pdserve.common.registry.records import Bounds
from pdserve.router.scaling import kubernetes
from pdserve.router.scaling.kubernetes import KubernetesProvisioner
from pdserve.router.scaling.provisioner import ProvisionError
from tests.support.kubernetes import ControlPlane

FIRST_COUNTS = "prefill=1 decode=1 mixed=0"
ANNOTATIONS = {"pdserve.io/first-counts": FIRST_COUNTS, "pdserve.io/nodes-per-pod": "2", "pdserve.io/max-nodes": "12"}
RULES = [
    {"apiGroups": ["apps"], "resources": ["statefulsets"], "resourceNames": ["nodes"], "verbs": ["get"]},
    {
        "apiGroups": ["apps"],
        "resources": ["statefulsets/scale"],
        "resourceNames": ["nodes"],
        "verbs": ["get", "patch", "update"],
    },
    {"apiGroups": [""], "resources": ["pods", "events", "resourcequotas"], "verbs": ["list"]},
]


@dataclass
class Member:
    id: str
    pod: str | None


def manifest(api_version, kind, name, **fields):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **fields}


def quota(name, hard, **spec):
    return manifest("v1", "ResourceQuota", name, spec={"hard": hard, **spec})


class Namespace:
    """A StatefulSet, and a pod's service account folder for whoever scales it."""

    def __init__(self, plane, name, account):
        self.plane, self.name, self.account = plane, name, account

    def kubectl(self, *arguments, input=None):
        return self.plane.kubectl("-n", self.name, *arguments, input=input)

    def create(self, *items):
        self.kubectl("create", "-f", "-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))

    def install(self, *first, annotations=ANNOTATIONS, rules=RULES, **pod):
        labels = {"app": "nodes"}
        resources = {"requests": {"cpu": "500m"}, "limits": {"nvidia.com/gpu": "2"}}
        pod |= {"serviceAccountName": "router", "containers": [{"name": "node", "image": "x", "resources": resources}]}
        spec = {
            "podManagementPolicy": "Parallel",
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        }
        statefulset = manifest("apps/v1", "StatefulSet", "nodes", spec=spec)
        statefulset["metadata"]["annotations"] = annotations
        rbac = "rbac.authorization.k8s.io/v1"
        binding = {
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "router"},
            "subjects": [{"kind": "ServiceAccount", "name": "router", "namespace": self.name}],
        }
        self.create(
            manifest("v1", "Namespace", self.name),
            manifest("v1", "ServiceAccount", "router"),
            manifest(rbac, "Role", "router", rules=rules),
            manifest(rbac, "RoleBinding", "router", **binding),
            *first,
            statefulset,
        )
        self.renew_token()
        return KubernetesProvisioner("nodes")

    def renew_token(self):
        (self.account / "token").write_text(self.kubectl("create", "token", "router").strip())

    def pods(self):
        return self.kubectl("get", "pods", "-o", "jsonpath={.items[*].metadata.name}").split()

    def report(self, pod, status):
        """What a kubelet would write."""
        self.kubectl("patch", "pod", pod, "--subresource=status", "--type=merge", "-p", json.dumps({"status": status}))


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("plane")) as started:
        yield started


@pytest.fixture
def namespace(plane, tmp_path, monkeypatch):
    name = tmp_path.name.replace("_", "-").lower()
    shutil.copy(plane.ca_file, tmp_path / "ca.crt")
    (tmp_path / "namespace").write_text(name)
    monkeypatch.setattr(kubernetes, "SERVICE_ACCOUNT", str(tmp_path))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", plane.host)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(plane.port))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    return Namespace(plane, name, tmp_path)


async def eventually(ask, holds):
    deadline = time.monotonic() + 30
    while not holds(answer := await ask()):
        assert time.monotonic() < deadline, answer
        await asyncio.sleep(0.05)
    return answer


async def pending(provisioner, *causes):
    """Waits for one line for each cause, in order."""

    def holds(pool):
        return len(pool.pending) == len(causes) and all(map(str.__contains__, pool.pending, causes))

    return await eventually(provisioner.inspect, holds)


async def test_the_members_that_leave_are_in_the_pods_that_kubernetes_removes(namespace):
    provisioner = namespace.install()
    pool = await provisioner.inspect()
    assert (pool.size, pool.step, pool.first_counts) == (2, 2, FIRST_COUNTS)

    await provisioner.resize(6, [])
    pool = await pending(provisioner, *(f"pod nodes-{n} cannot be scheduled: no nodes available" for n in range(3)))
    assert pool.size == 6
    members = [Member(f"{pod}/{slot}", pod) for pod in namespace.pods() for slot in range(2)]
    strangers = [Member("by-hand", None), Member("other", "nodes-b-7"), Member("longer", "more-nodes-7")]
    leaving = provisioner.leaving(members + strangers, 2)

    await provisioner.resize(2, [])
    kept = await eventually(lambda: asyncio.to_thread(namespace.pods), lambda pods: len(pods) == 1)
    assert leaving == {member.id for member in members if member.pod not in kept}
    assert provisioner.leaving([Member("a", "nodes-10"), Member("b", "nodes-1")], 4) == {"a"}

    with pytest.raises(ProvisionError, match="3 nodes do not fill whole pods of 2"):
        await provisioner.resize(3, [])
    await provisioner.resize(0, [])
    assert (await pending(provisioner)).size == 0


async def test_the_pools_shape_and_bounds_are_read_from_its_annotations(namespace):
    declared = {"tensor-parallel-size": "4", "autoscale-min": "4", "autoscale-max": "8"}
    provisioner = namespace.install(annotations=ANNOTATIONS | {f"pdserve.io/{k}": v for k, v in declared.items()})
    pool = await provisioner.inspect()
    assert (pool.tensor_parallel_size, pool.max_nodes, pool.first_autoscale) == (4, 12, Bounds(4, 8))
    assert [provisioner.owns(Member("a", pod)) for pod in ("nodes-0", "wide-0", None)] == [True, False, False]
    namespace.kubectl("annotate", "statefulset", "nodes", "--overwrite", "pdserve.io/autoscale-max=2")
    with pytest.raises(ProvisionError, match="autoscale-max of StatefulSet nodes is '2', not a whole number from 4"):
        await provisioner.inspect()


async def test_a_size_beyond_the_limit_or_a_quota_is_objected_to(namespace):
    elsewhere = {"matchExpressions": [{"scopeName": "PriorityClass", "operator": "In", "values": ["batch"]}]}
    provisioner = namespace.install(
        quota("gpus", {"requests.nvidia.com/gpu": "8"}),
        quota("jobs", {"pods": "0"}, scopes=["Terminating"]),
        quota("batch", {"pods": "0"}, scopeSelector=elsewhere),
    )
    refusal = "ResourceQuota gpus has room for 3 of the 4 more pods needed: 2 of 8 requests.nvidia.com/gpu are in use"
    await eventually(lambda: provisioner.objection(10), refusal.__eq__)
    assert await provisioner.objection(8) is None
    assert "more than the 12" in await provisioner.objection(14)

    namespace.create(quota("cores", {"cpu": "1200m"}, scopes=["NotBestEffort"]))
    await eventually(lambda: provisioner.objection(6), lambda said: "cores has room for 1 of the 2" in str(said))
    assert await provisioner.objection(4) is None

    # One pod at a time, since two would race for the last of the quota.
    await provisioner.resize(4, [])
    await pending(provisioner, "nodes-0 cannot be scheduled", "nodes-1 cannot be scheduled")
    await provisioner.resize(6, [])
    await pending(provisioner, "nodes-0", "nodes-1", 'nodes-2 cannot be created: pods "nodes-2" is forbidden: exceeded')
    assert await provisioner.objection(2) is None


async def test_each_reason_that_a_pod_is_not_ready_is_named(namespace):
    provisioner = namespace.install(nodeName="worker")
    await pending(provisioner, "pod nodes-0 is starting: worker is pulling its image")

    uid = namespace.kubectl("get", "pod", "nodes-0", "-o", "jsonpath={.metadata.uid}")
    pod = {"kind": "Pod", "name": "nodes-0", "namespace": namespace.name, "uid": uid}
    namespace.create(manifest("v1", "Event", "e", involvedObject=pod, reason="FailedMount", message="no secret tls"))
    await pending(provisioner, "cannot mount a volume: no secret tls")

    killed = {"terminated": {"exitCode": 137, "reason": "OOMKilled", "message": "loading\nlayer 3\n"}}
    for state, cause in [
        ({"waiting": {"reason": "ErrImagePull", "message": "x:\nnot found"}}, "cannot pull its image: x: not found"),
        ({"waiting": {"reason": "CreateContainerConfigError", "message": "no key"}}, "cannot start node: no key"),
        ({"waiting": {"reason": "CrashLoopBackOff"}}, "node ended with code 137, out of memory (restarts: 3): layer 3"),
        ({"running": {}}, "is starting: it runs, but is not ready yet"),
    ]:
        container = {"name": "node", "image": "x", "restartCount": 3, "state": state, "lastState": killed}
        namespace.report("nodes-0", {"containerStatuses": [container]})
        await pending(provisioner, cause)

    namespace.report("nodes-0", {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]})
    await pending(provisioner)

    # With every pod ready it lists nothing, so it can do without the right to.
    namespace.kubectl("wait", "statefulset/nodes", "--for=jsonpath={.status.readyReplicas}=1")
    namespace.kubectl("patch", "role", "router", "--type=merge", "-p", json.dumps({"rules": RULES[:2]}))
    assert (await provisioner.inspect()).pending == []


async def test_a_rotated_token_is_picked_up(namespace):
    provisioner = namespace.install()
    (namespace.account / "token").write_text("expired")
    with pytest.raises(ProvisionError, match="Unauthorized"):
        await provisioner.inspect()
    namespace.renew_token()
    assert (await provisioner.inspect()).size == 2


async def test_refusals_and_bad_annotations_name_their_cause(namespace):
    provisioner = namespace.install(rules=RULES[:1])
    with pytest.raises(ProvisionError, match=r"cannot scale StatefulSet nodes .*forbidden.*statefulsets/scale"):
        await provisioner.resize(4, [])
    namespace.kubectl("annotate", "statefulset", "nodes", "--overwrite", "pdserve.io/nodes-per-pod=0")
    with pytest.raises(ProvisionError, match="nodes-per-pod of StatefulSet nodes is '0'"):
        await provisioner.inspect()
    namespace.kubectl("annotate", "statefulset", "nodes", "pdserve.io/nodes-per-pod-")
    with pytest.raises(ProvisionError, match="lacks the annotation"):
        await provisioner.objection(4)


async def test_a_silent_or_absent_api_server_is_an_error(namespace, monkeypatch):
    (namespace.account / "token").write_text("unused")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(silent.getsockname()[1]))
        impatient = KubernetesProvisioner("nodes", timeout_s=0.2)
        with pytest.raises(ProvisionError, match="did not answer within"):
            await impatient.inspect()
        await impatient.close()
    provisioner = KubernetesProvisioner("nodes")
    with pytest.raises(ProvisionError, match="failed: "):
        await provisioner.resize(2, [])
    await provisioner.close()


async def test_outside_a_pod_it_takes_the_kubeconfig_or_says_that_there_is_none(namespace, monkeypatch):
    with pytest.raises(UserError, match="service account token, or a kubeconfig"):
        KubernetesProvisioner("nodes")
    monkeypatch.setenv("KUBECONFIG", str(namespace.plane.kubeconfig))
    with pytest.raises(ProvisionError, match=r'in namespace default: .*"nodes" not found'):
        await KubernetesProvisioner("nodes").inspect()
