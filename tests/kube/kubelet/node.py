"""One Kubernetes Node, which runs every Pod that the scheduler binds to it."""

from tests.kube.kubelet import volumes
from tests.kube.kubelet.api import Api, Mirror
from tests.kube.kubelet.container import timestamp
from tests.kube.kubelet.dns import serve_names
from tests.kube.kubelet.pod import PodRunner
from tests.kube.kubelet.services import Services
from tests.support.network import HUB

# The PID namespace ends every process when the test does, however that ends.
ISOLATE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
NAME = "worker"
_CAPACITY = {"cpu": "256", "memory": "1Ti", "ephemeral-storage": "1Ti", "pods": "110"}
_HEARTBEAT_S = 10


class Node:
    """`image_env` is in every container. `claimed` has the folders of those claims that do not start empty."""

    def __init__(self, plane, folder, image_env, claimed):
        self.api = Api(plane)
        self._folder, self._claimed = folder, claimed
        self._image_env = image_env | {
            "KUBERNETES_SERVICE_HOST": plane.host,
            "KUBERNETES_SERVICE_PORT": str(plane.port),
        }
        self._runners = {}
        self._provisioned = set()

    def __enter__(self):
        labels = {"kubernetes.io/hostname": NAME, "kubernetes.io/os": "linux"}
        node = self.api.create("/api/v1/nodes", {"metadata": {"name": NAME, "labels": labels}})
        self.api.in_background(self._beat, node["metadata"]["uid"])
        self.api.in_background(serve_names, Services(self.api))
        Mirror(self.api, "/api/v1/persistentvolumeclaims", self._provision)
        Mirror(self.api, "/api/v1/pods", self._sync)
        return self

    def __exit__(self, *exception):
        self.api.close()

    def _beat(self, uid):
        while True:
            ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": timestamp()}
            addresses = [{"type": "InternalIP", "address": HUB}]
            status = {"capacity": _CAPACITY, "allocatable": _CAPACITY, "conditions": [ready], "addresses": addresses}
            self.api.report(f"/api/v1/nodes/{NAME}", uid, status)
            if not self.api.pause(_HEARTBEAT_S):
                return

    def _provision(self, claim, deleted):
        name, uid = claim["metadata"]["name"], claim["metadata"]["uid"]
        if uid not in self._provisioned:
            self._provisioned.add(uid)
            volumes.provision(self.api, claim, self._claimed.get(name, self._folder / "claims" / uid))

    def _sync(self, pod, deleted):
        metadata = pod["metadata"]
        if pod["spec"].get("nodeName") != NAME:
            return
        if metadata["uid"] not in self._runners:
            number = len(self._runners)
            folder = self._folder / metadata["namespace"] / f"{number:02}-{metadata['name']}"
            self._runners[metadata["uid"]] = PodRunner(self.api, pod, number, folder, self._image_env)
            self.api.in_background(self._runners[metadata["uid"]].run)
        if deleted or "deletionTimestamp" in metadata:
            self._runners[metadata["uid"]].terminate(0 if deleted else metadata["deletionGracePeriodSeconds"])
