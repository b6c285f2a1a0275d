"""Starts and stops nodes on Kubernetes, by scaling the StatefulSet that holds them."""

import asyncio
import os
import re
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import httpx2
from lightkube import ApiError, AsyncClient, ConfigError, KubeConfig
from lightkube.config.kubeconfig import DEFAULT_KUBECONFIG, SERVICE_ACCOUNT
from lightkube.resources.apps_v1 import StatefulSet
from lightkube.resources.core_v1 import Event, Pod, ResourceQuota
from lightkube.types import PatchType
from lightkube.utils.quantity import parse_quantity

from pdcluster.errors import UserError
from pdcluster.registry.records import Bounds, Member
from router.scaling.provisioner import Pool, ProvisionError

_TIMEOUT_S = 5.0
_FIRST_COUNTS = "pdserve.io/first-counts"
_NODES_PER_POD = "pdserve.io/nodes-per-pod"
_MAX_NODES = "pdserve.io/max-nodes"
_TENSOR_PARALLEL_SIZE = "pdserve.io/tensor-parallel-size"
_AUTOSCALE_MIN = "pdserve.io/autoscale-min"
_AUTOSCALE_MAX = "pdserve.io/autoscale-max"
_PULL_FAILURES = {"ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"}

# An API object as its JSON. In lightkube's models every field is optional, even those that the server always sets.
Manifest = dict[str, Any]


class KubernetesProvisioner:
    def __init__(self, statefulset: str) -> None:
        self.name = statefulset.rpartition("-")[2]  # The chart puts the pool's name after the release's.
        self._name = statefulset
        self._client = _connect()
        self._step = 1

    def owns(self, member: Member) -> bool:
        return self._ordinal(member) >= 0

    async def inspect(self) -> Pool:
        async with self._trying("read"):
            statefulset = await self._read()
            replicas = statefulset["spec"]["replicas"]
            all_ready = statefulset["status"].get("readyReplicas", 0) >= replicas
            pending = [] if all_ready else await self._explain_pending(statefulset)
        return Pool(
            replicas * self._step,
            _annotation(statefulset, _FIRST_COUNTS),
            self._step,
            pending,
            most=_optional_count(statefulset, _MAX_NODES),
            tensor_parallel_size=_optional_count(statefulset, _TENSOR_PARALLEL_SIZE) or 1,
            first_autoscale=_autoscale(statefulset),
        )

    async def objection(self, size: int) -> str | None:
        async with self._trying("check the room for"):
            statefulset = await self._read()
            if (most := _optional_count(statefulset, _MAX_NODES)) and size > most:
                return f"{size} nodes are more than the {most} that this release allows"
            # A quota counts the pods that exist, which may be fewer than those asked for.
            more = size // self._step - statefulset["status"].get("replicas", 0)
            if more <= 0:
                return None
            quotas = [quota.to_dict() async for quota in self._client.list(ResourceQuota)]
        pod_spec = statefulset["spec"]["template"]["spec"]
        return next(filter(None, (_exceeds(quota, pod_spec, more) for quota in quotas)), None)

    def leaving(self, members: list[Member], size: int) -> set[str]:
        return {member.id for member in members if self._ordinal(member) >= size // self._step}

    async def resize(self, size: int, leaving: list[Member]) -> None:
        async with self._trying("scale"):
            await self._read()
            if size % self._step:
                raise ProvisionError(f"{size} nodes do not fill whole pods of {self._step}")
            patch = {"spec": {"replicas": size // self._step}}
            await self._client.patch(StatefulSet.Scale, self._name, patch, patch_type=PatchType.MERGE)

    async def close(self) -> None:
        await self._client.close()

    @asynccontextmanager
    async def _trying(self, verb: str) -> AsyncIterator[None]:
        what = f"cannot {verb} StatefulSet {self._name} in namespace {self._client.namespace}"
        server = f"the Kubernetes API server at {self._client.config.cluster.server}"
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                yield
        except ApiError as error:
            raise ProvisionError(f"{what}: {error.status.message}") from error
        except (TimeoutError, httpx2.TimeoutException) as error:
            raise ProvisionError(f"{what}: {server} did not answer within {_TIMEOUT_S:g} s") from error
        except (httpx2.HTTPError, ConfigError, OSError, ValueError, KeyError, TypeError) as error:
            raise ProvisionError(f"{what}: asking {server} failed: {str(error) or type(error).__name__}") from error

    def _ordinal(self, member: Member) -> int:
        """Of its pod, or -1 if that is not one of ours."""
        found = re.fullmatch(rf"{re.escape(self._name)}-(\d+)", member.pod or "")
        return int(found[1]) if found else -1

    async def _read(self) -> Manifest:
        statefulset: Manifest = (await self._client.get(StatefulSet, self._name)).to_dict()
        self._step = _count(statefulset, _NODES_PER_POD, least=1)
        return statefulset

    async def _explain_pending(self, statefulset: Manifest) -> list[str]:
        listed = self._client.list(Pod, labels=statefulset["spec"]["selector"].get("matchLabels"))
        pods = {pod["metadata"]["name"]: pod for pod in [found.to_dict() async for found in listed]}
        names = [f"{self._name}-{ordinal}" for ordinal in range(statefulset["spec"]["replicas"])]
        unready = [
            name for name in names if name not in pods or _condition(pods[name], "Ready").get("status") != "True"
        ]
        refusals, mounts = [], []
        if any(name not in pods for name in unready):
            refusals = await self._events(
                {"reason": "FailedCreate", "involvedObject.uid": statefulset["metadata"]["uid"]}
            )
        if any(name in pods and _is_being_set_up(pods[name]) for name in unready):
            mounts = await self._events({"reason": "FailedMount"})
        causes = (_why_unready(pods[name], mounts) if name in pods else _why_absent(name, refusals) for name in unready)
        return [" ".join(f"pod {name} {cause}".split()) for name, cause in zip(unready, causes, strict=True)]

    async def _events(self, fields: dict[str, Any]) -> list[Manifest]:
        """Newest first."""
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
    except Exception as error:  # lightkube lets the errors of YAML, TLS and its own look-ups through
        raise UserError(
            f"scaling a StatefulSet needs the pod's service account token, or a kubeconfig: {error}"
        ) from error


def _annotation(statefulset: Manifest, key: str) -> str:
    metadata = statefulset["metadata"]
    if key not in metadata.get("annotations", {}):
        raise ProvisionError(f"StatefulSet {metadata['name']} lacks the annotation {key}, which the chart sets")
    return str(metadata["annotations"][key])


def _count(statefulset: Manifest, key: str, least: int) -> int:
    text = _annotation(statefulset, key)
    if not text.isdecimal() or int(text) < least:
        name = statefulset["metadata"]["name"]
        raise ProvisionError(f"{key} of StatefulSet {name} is {text!r}, not a whole number from {least} up")
    return int(text)


def _optional_count(statefulset: Manifest, key: str) -> int | None:
    return _count(statefulset, key, least=1) if key in statefulset["metadata"].get("annotations", {}) else None


def _autoscale(statefulset: Manifest) -> Bounds | None:
    least = _optional_count(statefulset, _AUTOSCALE_MIN)
    return Bounds(least, _count(statefulset, _AUTOSCALE_MAX, least)) if least else None


def _condition(pod: Manifest, kind: str) -> Manifest:
    return next((found for found in pod["status"].get("conditions", []) if found["type"] == kind), {})


def _containers(pod: Manifest) -> list[Manifest]:
    return [*pod["status"].get("initContainerStatuses", []), *pod["status"].get("containerStatuses", [])]


def _is_being_set_up(pod: Manifest) -> bool:
    return "nodeName" in pod["spec"] and all("waiting" in status.get("state", {}) for status in _containers(pod))


def _why_absent(name: str, refusals: list[Manifest]) -> str:
    for event in refusals:
        message = event.get("message", "")
        if name in message.split():
            return f"cannot be created: {message.partition(' failed error: ')[2] or message}"
    return "has not been created yet"


def _why_unready(pod: Manifest, failed_mounts: list[Manifest]) -> str:
    if "deletionTimestamp" in pod["metadata"]:
        return "is ending, and will be replaced"
    if pod["status"].get("phase") == "Failed":
        return f"has failed: {pod['status'].get('message') or pod['status'].get('reason', 'no reason was given')}"
    if "nodeName" not in pod["spec"]:
        message = _condition(pod, "PodScheduled").get("message")
        return f"cannot be scheduled: {message}" if message else "waits for the scheduler"
    if fault := next(filter(None, map(_container_fault, _containers(pod))), None):
        return fault
    if not _is_being_set_up(pod):
        return "is starting: it runs, but is not ready yet"
    for event in failed_mounts:
        if event["involvedObject"].get("uid") == pod["metadata"]["uid"]:
            return f"cannot mount a volume: {event.get('message', '')}"
    return f"is starting: {pod['spec']['nodeName']} is pulling its image or creating its containers"


def _container_fault(status: Manifest) -> str | None:
    state = status.get("state", {})
    reason = state.get("waiting", {}).get("reason")
    detail = state.get("waiting", {}).get("message") or reason
    if reason in _PULL_FAILURES:
        return f"cannot pull its image: {detail}"
    if reason == "CrashLoopBackOff" or state.get("terminated", {}).get("exitCode"):
        end = state.get("terminated") or status.get("lastState", {}).get("terminated", {})
        how = f"code {end.get('exitCode', 'unknown')}" + (", out of memory" if end.get("reason") == "OOMKilled" else "")
        last_words = "".join(f": {line}" for line in end.get("message", "").strip().splitlines()[-1:])
        return f"is crashing: {status['name']} ended with {how} (restarts: {status['restartCount']}){last_words}"
    if reason not in (None, "ContainerCreating", "PodInitializing"):
        return f"cannot start {status['name']}: {detail}"
    return None


def _exceeds(quota: Manifest, pod_spec: Manifest, more: int) -> str | None:
    usage = _pod_usage(pod_spec)
    if not _in_scope(quota["spec"], pod_spec, usage):
        return None
    for resource, hard in quota["spec"].get("hard", {}).items():
        each = usage[resource] or usage[f"requests.{resource}"]  # a bare "cpu" means "requests.cpu"
        used = quota.get("status", {}).get("used", {}).get(resource, "0")
        left = max(_thousandths(hard) - _thousandths(used), 0)
        if each * more > left:
            return (
                f"ResourceQuota {quota['metadata']['name']} has room for {left // each} of the {more} more pods "
                f"needed: {used} of {hard} {resource} are in use"
            )
    return None


def _pod_usage(pod_spec: Manifest) -> Counter[str]:
    """What one pod takes of a quota, in thousandths. A LimitRange's defaults are not known, so it may take more."""
    running, peak = Counter[str](), Counter[str]()
    for container in pod_spec.get("initContainers", []):
        if container.get("restartPolicy") == "Always":  # a sidecar, which stays
            running += _container_usage(container)
        else:
            peak |= running + _container_usage(container)
    for container in pod_spec["containers"]:
        running += _container_usage(container)
    return (running | peak) + Counter({"pods": 1000, "count/pods": 1000})


def _container_usage(container: Manifest) -> Counter[str]:
    limits = container.get("resources", {}).get("limits", {})
    requests = limits | container.get("resources", {}).get("requests", {})
    usage = Counter({f"requests.{name}": _thousandths(amount) for name, amount in requests.items()})
    # Quotas ignore the limits of extended resources, such as GPUs.
    return usage + Counter({f"limits.{name}": _thousandths(limits[name]) for name in limits if "/" not in name})


def _in_scope(quota_spec: Manifest, pod_spec: Manifest, usage: Iterable[str]) -> bool:
    """A scope that isn't known here counts as not matching, so that it never causes a wrong refusal."""
    best_effort = not any(resource.endswith((".cpu", ".memory")) for resource in usage)
    priority = pod_spec.get("priorityClassName")
    holds = {"NotTerminating": True, "BestEffort": best_effort, "NotBestEffort": not best_effort}

    def matches(term: Manifest) -> bool:
        if term["scopeName"] != "PriorityClass":
            return holds.get(term["scopeName"], False)
        listed = priority in term.get("values", [])
        return {"In": listed, "NotIn": not listed, "Exists": bool(priority)}.get(term["operator"], not priority)

    terms = [{"scopeName": scope, "operator": "Exists"} for scope in quota_spec.get("scopes", [])]
    return all(map(matches, terms + quota_spec.get("scopeSelector", {}).get("matchExpressions", [])))


def _thousandths(quantity: str) -> int:
    return int((parse_quantity(quantity) or 0) * 1000)
