"""Runs one Pod until it is deleted, and reports its status."""

import functools

from tests.kube.kubelet import volumes
from tests.kube.kubelet.api import path_of
from tests.kube.kubelet.container import Container, timestamp
from tests.kube.kubelet.runtime import Sandbox
from tests.kube.kubelet.sources import environment
from tests.support.network import HUB

_STEP_S = 0.1


class PodRunner:
    def __init__(self, api, pod, number, folder, image_env):
        self._api, self._folder = api, folder
        self._sandbox = Sandbox(pod, number, folder, image_env)
        self._addresses = {"podIP": self._sandbox.host.address, "hostIP": HUB}
        self._pod = pod | {"status": self._addresses}
        self._path = path_of(pod["metadata"]["namespace"], "pods", pod["metadata"]["name"])
        self._grace_s = None
        self._reported = None
        self._began = timestamp()
        assert "initContainers" not in pod["spec"], "init containers are not supported"
        self._containers = [self._container(spec) for spec in pod["spec"]["containers"]]
        self._volumes = {}

    def terminate(self, grace_s):
        self._grace_s = grace_s

    def run(self):
        self._volumes = {
            volume["name"]: volumes.prepare(self._api, self._pod, volume, self._folder / "volumes" / volume["name"])
            for volume in self._pod["spec"].get("volumes", [])
        }
        while self._api.pause(_STEP_S):
            grace_s = self._grace_s
            for container in self._containers:
                if grace_s is not None:
                    container.stop(grace_s)
                container.step(may_start=grace_s is None and not self._has_ended(container))
            last_phase = "Failed" if any(container.exit_code for container in self._containers) else "Succeeded"
            if grace_s is not None and not any(container.is_running for container in self._containers):
                self._sandbox.host.cut()
                self._report(last_phase)
                self._api.remove(self._path, self._pod["metadata"]["uid"])
                return
            self._report(last_phase if all(map(self._has_ended, self._containers)) else "Running")

    def _has_ended(self, container):
        """Only the container of a Job's Pod is not started again."""
        return self._pod["spec"]["restartPolicy"] == "Never" and container.exit_code is not None

    def _container(self, spec):
        grace_s = self._pod["spec"]["terminationGracePeriodSeconds"]
        return Container(spec, self._sandbox.host.address, grace_s, functools.partial(self._launch, spec))

    def _launch(self, spec, probe_command=None):
        if probe_command:
            spec = spec | {"name": f"{spec['name']}-probe", "command": probe_command, "args": []}
        return self._sandbox.run(spec, environment(self._api, self._pod, spec), self._volumes)

    def _report(self, phase):
        status = {"phase": phase, "containerStatuses": [container.status() for container in self._containers]}
        if status == self._reported:
            return
        self._reported = status
        ready = all(container["ready"] for container in status["containerStatuses"])
        holds = {"Initialized": True, "ContainersReady": ready, "Ready": ready}
        conditions = [{"type": key, "status": str(holds[key]), "lastTransitionTime": timestamp()} for key in holds]
        status = status | self._addresses | {"conditions": conditions, "startTime": self._began}
        self._api.report(self._path, self._pod["metadata"]["uid"], status)
