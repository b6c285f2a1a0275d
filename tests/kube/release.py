"""One release of the chart, in a namespace of its own, and what an operator does with it."""

import contextlib
import json
import sys
import time
from collections import Counter
from pathlib import Path
from subprocess import PIPE, STDOUT

from pdserve.cli.client.admin import Admin
from tests.kube.kubelet.api import Mirror
from tests.kube.rendering import CHART
from tests.support.client import post
from tests.support.kubernetes import CommandError
from tests.support.processes import start_child
from tests.support.simulated import PACED_PROFILE_FLAG

NAME = "trial"
NAMESPACE = "serving"
MODELS_CLAIM = "models"
# The last release whose etcd had no TLS.
PLAIN_ETCD_RELEASE = "1651ee6"
PATIENCE_S = 300
_POOL_FLAGS = ["--num-gpu-blocks-override=256", "--poison-freed-blocks"]
# By backend. Steps are slow, so that streams last through a drain and leave the cores to the pods that start.
_NODE_VALUES = {
    "paddle": {"extraArgs": ["--backend=paddle", *_POOL_FLAGS], "extraEnv": [{"name": "SABOTAGE", "value": "paced"}]},
    "sim": {"extraArgs": ["--backend=sim", PACED_PROFILE_FLAG, *_POOL_FLAGS]},
}
_VALUES = {
    "model": "/models/first",
    "maxNodes": 12,
    "extraVolumes": [{"name": "models", "persistentVolumeClaim": {"claimName": MODELS_CLAIM, "readOnly": True}}],
    "extraVolumeMounts": [{"name": "models", "mountPath": "/models"}],
}


class Release:
    def __init__(self, plane, api, folder, backend):
        self._plane, self._api = plane, api
        (folder / "values.json").write_text(json.dumps(_VALUES | {"nodes": _NODE_VALUES[backend]}))
        self._files = ["-f", CHART / "examples" / "cpu.yaml", "-f", folder / "values.json"]
        self._values = {}
        self._admin = Admin(namespace=NAMESPACE, release=NAME)
        self._nodes = f"{NAME}-pdserve-nodes"
        # The name of each node pod as it comes and as it goes, and the last that was heard of every pod.
        self.added, self.removed, self.last_seen = [], [], {}
        self.most_node_pods = 0
        self._pods = Mirror(api, f"/api/v1/namespaces/{NAMESPACE}/pods", self._record)
        plane.kubectl("create", "namespace", NAMESPACE)
        plane.kubectl("label", "namespace", NAMESPACE, "pod-security.kubernetes.io/enforce=restricted")
        claim = {"accessModes": ["ReadOnlyMany"], "resources": {"requests": {"storage": "1Gi"}}}
        path = f"/api/v1/namespaces/{NAMESPACE}/persistentvolumeclaims"
        api.create(path, {"metadata": {"name": MODELS_CLAIM}, "spec": claim})

    def kubectl(self, *arguments, input=None):
        return self._plane.kubectl("-n", NAMESPACE, *arguments, input=input)

    def helm(self, verb, values=None, chart=CHART):
        """`values` are added to those of earlier calls."""
        self._values |= values or {}
        _note(f"helm {verb} {self._values}")
        flags = [f"--set={key}={value}" for key, value in self._values.items()]
        return self._plane.helm(verb, NAME, chart, *self._files, "-n", NAMESPACE, "--timeout=9m", *flags)

    def roll_back(self):
        _note("helm rollback")
        self._plane.helm("rollback", NAME, "-n", NAMESPACE)

    def start_pdctl(self, *arguments):
        command = [Path(sys.executable).with_name("pdctl"), *arguments, "-n", NAMESPACE, "--release", NAME]
        return start_child(command, env=self._plane.environment, stdout=PIPE, stderr=STDOUT, text=True)

    def pdctl(self, *arguments, fails=False):
        return finish(self.start_pdctl(*arguments), fails)

    def start_scale(self, *counts):
        _note(f"pdctl scale {' '.join(counts)}")
        return self.start_pdctl("scale", *counts, f"--timeout={PATIENCE_S}")

    def scale(self, *counts):
        return finish(self.start_scale(*counts))

    def status(self):
        """What `pdctl status` gets, without a process for each look. KUBECONFIG must name the control plane's."""
        return self._admin.call("status")

    def roles(self):
        nodes = json.loads(self.pdctl("status", "--json"))["nodes"]
        return Counter(node["role"] for node in nodes if node["state"] == "ready")

    def pods(self, component):
        return {pod["metadata"]["name"]: pod for pod in self._pods.all() if _component(pod) == component}

    def ready_pods(self, component):
        return {name: pod for name, pod in self.pods(component).items() if _is_ready(pod)}

    @property
    def url(self):
        service = self._api.get(f"/api/v1/namespaces/{NAMESPACE}/services/{NAME}-pdserve-router")["spec"]
        return f"http://{service['clusterIP']}:{service['ports'][0]['port']}"

    def chat(self, content):
        """The tokens and the text of an answer through the Service."""
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 8, "temperature": 0}
        body |= {"return_token_ids": True, "ignore_eos": True}
        with contextlib.closing(post(self.url, body, "/v1/chat/completions")) as connection:
            response = connection.getresponse()
            assert response.status == 200, response.read()
            (choice,) = json.load(response)["choices"]
        return choice["token_ids"], choice["message"]["content"]

    def respond(self, router, **fields):
        """The answer of one router pod to a request for /v1/responses."""
        body = {"input": "t20 t30", "max_output_tokens": 16} | fields
        with contextlib.closing(post(f"http://{router['status']['podIP']}:8000", body, "/v1/responses")) as connection:
            response = connection.getresponse()
            assert response.status == 200, response.read()
            return json.load(response)

    def has_rolled_out(self):
        """Whether every pod is of its workload's present template, and ready."""
        for plural in ("deployments", "statefulsets"):
            for workload in self._api.get(f"/apis/apps/v1/namespaces/{NAMESPACE}/{plural}")["items"]:
                status = workload["status"]
                counts = {status.get(field) for field in ("replicas", "updatedReplicas", "readyReplicas")}
                is_current = status.get("observedGeneration") == workload["metadata"]["generation"]
                if not is_current or counts != {workload["spec"]["replicas"]}:
                    return False
        return not any("deletionTimestamp" in pod["metadata"] for pod in self._pods.all())

    def wait_for(self, condition, what):
        _note(f"waiting for {what}")
        deadline = time.monotonic() + PATIENCE_S
        while not (result := condition()):
            assert not self._api.errors, "the stand-in for the kubelet failed"
            assert not self.restarted(), "a container ended by itself"
            assert time.monotonic() < deadline, f"timed out waiting for {what}"
            time.sleep(0.3)
        return result

    def settle(self, pods, model="first", **roles):
        """Waits until there are just this many node pods, and their nodes serve the model in these roles."""

        def has_settled():
            commands = [pod["spec"]["containers"][0]["command"] for pod in self.ready_pods("node").values()]
            current = sum(f"--model=/models/{model}" in command for command in commands)
            if (current, len(self.pods("node")), len(self.ready_pods("router"))) != (pods, pods, 2):
                return False
            nodes = Counter((node["role"], node["state"], node["model"]) for node in self.status()["nodes"])
            return nodes == {(role, "ready", f"/models/{model}"): count for role, count in roles.items()}

        self.wait_for(has_settled, f"{pods} pods of {model} with {roles}")

    def restarted(self):
        return [
            pod["metadata"]["name"]
            for pod in list(self.last_seen.values())
            if any(status["restartCount"] for status in pod["status"].get("containerStatuses", []))
        ]

    @contextlib.contextmanager
    def scaling_forbidden(self):
        """Holds a scale at the point where the leader asks Kubernetes for another number of pods."""
        rule = {"apiGroups": ["apps"], "apiVersions": ["v1"], "operations": ["UPDATE"]}
        policy = {
            "matchConstraints": {"resourceRules": [rule | {"resources": ["statefulsets/scale"]}]},
            "validations": [{"expression": "false", "message": "scaling is on hold"}],
        }
        binding = {"policyName": "hold", "validationActions": ["Deny"]}
        for plural, spec in (("validatingadmissionpolicies", policy), ("validatingadmissionpolicybindings", binding)):
            self._api.create(
                f"/apis/admissionregistration.k8s.io/v1/{plural}", {"metadata": {"name": "hold"}, "spec": spec}
            )
        self.wait_for(self._is_scaling_refused, "the admission policy to apply")
        yield
        self.kubectl("delete", "validatingadmissionpolicybinding,validatingadmissionpolicy", "hold")

    def _is_scaling_refused(self):
        try:
            self.kubectl("scale", "statefulset", self._nodes, "--replicas=0", "--dry-run=server")
        except CommandError as error:
            return "scaling is on hold" in str(error)
        return False

    def _record(self, pod, deleted):
        metadata = pod["metadata"]
        if _component(pod) == "node":
            if metadata["uid"] not in self.last_seen:
                self.added.append(metadata["name"])
            if deleted:
                self.removed.append(metadata["name"])
            self.most_node_pods = max(self.most_node_pods, len(self.added) - len(self.removed))
        self.last_seen[metadata["uid"]] = pod


def finish(process, fails=False):
    """Returns what a pdctl command has printed, and that was not read yet."""
    output = process.stdout.read()
    assert (process.wait() != 0) == fails, output
    return output


def read_until(process, text):
    lines = []
    for line in process.stdout:
        lines.append(line)
        if text in line:
            return line
    raise AssertionError(f"pdctl ended without printing {text!r}:\n{''.join(lines)}")


def _note(step):
    """With the time as the pods log it, so that a failure can be placed."""
    print(time.strftime("%H:%M:%S"), step, flush=True)


def _component(pod):
    return pod["metadata"]["labels"]["app.kubernetes.io/component"]


def _is_ready(pod):
    conditions = {condition["type"]: condition["status"] for condition in pod["status"].get("conditions", [])}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]
