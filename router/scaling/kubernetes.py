"""Starts and stops nodes on Kubernetes, by scaling the StatefulSet that holds them."""

import asyncio
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import httpx2
from lightkube import ApiError, AsyncClient, ConfigError, KubeConfig
from lightkube.config.kubeconfig import DEFAULT_KUBECONFIG, SERVICE_ACCOUNT
from lightkube.resources.apps_v1 import StatefulSet
from lightkube.resources.core_v1 import Event, Pod, ResourceQuota
from lightkube.types import PatchType

from pdserve.common.errors import UserError
from pdserve.common.registry.records import Bounds, Member
from pdserve.router.scaling.pods import Manifest, is_being_set_up, is_ready, why_absent, why_unready
from pdserve.router.scaling.provisioner import PoolStatus, ProvisionError
from pdserve.router.scaling.quotas import quota_objection

_TIMEOUT_S = 5.0
_FIRST_COUNTS = "pdserve.io/first-counts"
_NODES_PER_POD = "pdserve.io/nodes-per-pod"
_MAX_NODES = "pdserve.io/max-nodes"
_TENSOR_PARALLEL_SIZE = "pdserve.io/tensor-parallel-size"
_AUTOSCALE_MIN = "pdserve.io/autoscale-min"
_AUTOSCALE_MAX = "pdserve.io/autoscale-max"


class KubernetesProvisioner:
    def __init__(self, statefulset: str, *, timeout_s: float = _TIMEOUT_S) -> None:
        self.name = statefulset.rpartition("-")[2]  # The chart puts the pool's name after the release's.
        self._statefulset_name = statefulset
        self._timeout_s = timeout_s
        self._client = _connect()
        self._nodes_per_pod = 1

    def owns(self, member: Member) -> bool:
        return self._ordinal(member) >= 0

    async def inspect(self) -> PoolStatus:
        async with self._trying("read"):
            statefulset = await self._read()
            replicas = statefulset["spec"]["replicas"]
            all_ready = statefulset["status"].get("readyReplicas", 0) >= replicas
            pending = [] if all_ready else await self._explain_pending(statefulset)
        return PoolStatus(
            size=replicas * self._nodes_per_pod,
            first_counts=_annotation(statefulset, _FIRST_COUNTS),
            step=self._nodes_per_pod,
            pending=pending,
            max_nodes=_optional_count(statefulset, _MAX_NODES),
            tensor_parallel_size=_optional_count(statefulset, _TENSOR_PARALLEL_SIZE) or 1,
            first_autoscale=_autoscale(statefulset),
        )

    async def objection(self, size: int) -> str | None:
        async with self._trying("check the room for"):
            statefulset = await self._read()
            max_nodes = _optional_count(statefulset, _MAX_NODES)
            if max_nodes and size > max_nodes:
                return f"{size} nodes are more than the {max_nodes} that this release allows"
            # A quota counts the pods that exist, which may be fewer than those asked for.
            new_pods = size // self._nodes_per_pod - statefulset["status"].get("replicas", 0)
            if new_pods <= 0:
                return None
            quotas = [quota.to_dict() async for quota in self._client.list(ResourceQuota)]
        pod_spec = statefulset["spec"]["template"]["spec"]
        for quota in quotas:
            if objection := quota_objection(quota, pod_spec, new_pods):
                return objection
        return None

    def leaving(self, members: list[Member], size: int) -> set[str]:
        return {member.id for member in members if self._ordinal(member) >= size // self._nodes_per_pod}

    async def resize(self, size: int, leaving: list[Member]) -> None:
        async with self._trying("scale"):
            await self._read()
            if size % self._nodes_per_pod:
                raise ProvisionError(f"{size} nodes do not fill whole pods of {self._nodes_per_pod}")
            patch = {"spec": {"replicas": size // self._nodes_per_pod}}
            await self._client.patch(StatefulSet.Scale, self._statefulset_name, patch, patch_type=PatchType.MERGE)

    async def close(self) -> None:
        await self._client.close()

    @asynccontextmanager
    async def _trying(self, verb: str) -> AsyncIterator[None]:
        """Bounds the time of the calls inside, and turns their failures into a `ProvisionError`."""
        what = f"cannot {verb} StatefulSet {self._statefulset_name} in namespace {self._client.namespace}"
        server = f"the Kubernetes API server at {self._client.config.cluster.server}"
        try:
            async with asyncio.timeout(self._timeout_s):
                yield
        except ApiError as error:
            raise ProvisionError(f"{what}: {error.status.message}") from error
        except (TimeoutError, httpx2.TimeoutException) as error:
            raise ProvisionError(f"{what}: {server} did not answer within {self._timeout_s:g} s") from error
        except (httpx2.HTTPError, ConfigError, OSError, ValueError, KeyError, TypeError) as error:
            raise ProvisionError(f"{what}: asking {server} failed: {str(error) or type(error).__name__}") from error

    def _ordinal(self, member: Member) -> int:
        """The ordinal of the member's pod, or -1 if that pod is not in this StatefulSet."""
        found = re.fullmatch(rf"{re.escape(self._statefulset_name)}-(\d+)", member.pod or "")
        return int(found[1]) if found else -1

    async def _read(self) -> Manifest:
        statefulset: Manifest = (await self._client.get(StatefulSet, self._statefulset_name)).to_dict()
        self._nodes_per_pod = _count(statefulset, _NODES_PER_POD, minimum=1)
        return statefulset

    async def _explain_pending(self, statefulset: Manifest) -> list[str]:
        """Returns a line for each pod that is not ready."""
        listed = self._client.list(Pod, labels=statefulset["spec"]["selector"].get("matchLabels"))
        pods = {pod["metadata"]["name"]: pod for pod in [found.to_dict() async for found in listed]}
        names = [f"{self._statefulset_name}-{ordinal}" for ordinal in range(statefulset["spec"]["replicas"])]
        unready = [name for name in names if name not in pods or not is_ready(pods[name])]
        refusals = []
        failed_mounts = []
        if any(name not in pods for name in unready):
            refusals = await self._events(
                {"reason": "FailedCreate", "involvedObject.uid": statefulset["metadata"]["uid"]}
            )
        if any(name in pods and is_being_set_up(pods[name]) for name in unready):
            failed_mounts = await self._events({"reason": "FailedMount"})
        lines = []
        for name in unready:
            cause = why_unready(pods[name], failed_mounts) if name in pods else why_absent(name, refusals)
            lines.append(" ".join(f"pod {name} {cause}".split()))  # Kubernetes' messages may span several lines.
        return lines

    async def _events(self, fields: dict[str, Any]) -> list[Manifest]:
        """Returns the events that have these fields, the newest first."""
        events = [event.to_dict() async for event in self._client.list(Event, fields=fields)]
        return sorted(events, key=lambda event: str(event.get("lastTimestamp", "")), reverse=True)


def _connect() -> AsyncClient:
    in_pod = "KUBERNETES_SERVICE_HOST" in os.environ and Path(SERVICE_ACCOUNT, "token").exists()
    try:
        # For a service account, lightkube reads the token's file again when the API server refuses the old one.
        if in_pod:
            config = KubeConfig.from_service_account(SERVICE_ACCOUNT)
        else:
            config = KubeConfig.from_file(os.environ.get("KUBECONFIG") or DEFAULT_KUBECONFIG)
        # A pod's HTTPS_PROXY is there for the model hub, and would not reach the cluster's own API server.
        return AsyncClient(config, field_manager="pdserve", trust_env=not in_pod)
    except Exception as error:  # lightkube lets the errors of YAML, TLS and its own look-ups through.
        raise UserError(
            f"scaling a StatefulSet needs the pod's service account token, or a kubeconfig: {error}"
        ) from error


def _annotation(statefulset: Manifest, key: str) -> str:
    metadata = statefulset["metadata"]
    if key not in metadata.get("annotations", {}):
        raise ProvisionError(f"StatefulSet {metadata['name']} lacks the annotation {key}, which the chart sets")
    return str(metadata["annotations"][key])


def _count(statefulset: Manifest, key: str, minimum: int) -> int:
    text = _annotation(statefulset, key)
    if not text.isdecimal() or int(text) < minimum:
        name = statefulset["metadata"]["name"]
        raise ProvisionError(f"{key} of StatefulSet {name} is {text!r}, not a whole number from {minimum} up")
    return int(text)


def _optional_count(statefulset: Manifest, key: str) -> int | None:
    return _count(statefulset, key, minimum=1) if key in statefulset["metadata"].get("annotations", {}) else None


def _autoscale(statefulset: Manifest) -> Bounds | None:
    min_nodes = _optional_count(statefulset, _AUTOSCALE_MIN)
    if min_nodes is None:
        return None
    return Bounds(min_nodes, _count(statefulset, _AUTOSCALE_MAX, minimum=min_nodes))
