"""Says why a pod on Kubernetes is not ready, from its status and events."""

from typing import Any

_PULL_FAILURES = {"ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"}

# An API object as its JSON. In lightkube's models every field is optional, even those that the server always sets.
Manifest = dict[str, Any]


def is_ready(pod: Manifest) -> bool:
    return _condition(pod, "Ready").get("status") == "True"


def _condition(pod: Manifest, kind: str) -> Manifest:
    return next((found for found in pod["status"].get("conditions", []) if found["type"] == kind), {})


def _containers(pod: Manifest) -> list[Manifest]:
    return [*pod["status"].get("initContainerStatuses", []), *pod["status"].get("containerStatuses", [])]


def is_being_set_up(pod: Manifest) -> bool:
    """Whether the pod has a machine, but none of its containers has started."""
    return "nodeName" in pod["spec"] and all("waiting" in status.get("state", {}) for status in _containers(pod))


def why_absent(name: str, refusals: list[Manifest]) -> str:
    for event in refusals:
        message = event.get("message", "")
        if name in message.split():
            return f"cannot be created: {message.partition(' failed error: ')[2] or message}"
    return "has not been created yet"


def why_unready(pod: Manifest, failed_mounts: list[Manifest]) -> str:
    if "deletionTimestamp" in pod["metadata"]:
        return "is ending, and will be replaced"
    if pod["status"].get("phase") == "Failed":
        return f"has failed: {pod['status'].get('message') or pod['status'].get('reason', 'no reason was given')}"
    if "nodeName" not in pod["spec"]:
        message = _condition(pod, "PodScheduled").get("message")
        return f"cannot be scheduled: {message}" if message else "waits for the scheduler"
    for status in _containers(pod):
        if fault := _container_fault(status):
            return fault
    if not is_being_set_up(pod):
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
        return _describe_crash(status)
    if reason not in (None, "ContainerCreating", "PodInitializing"):
        return f"cannot start {status['name']}: {detail}"
    return None


def _describe_crash(status: Manifest) -> str:
    termination = status["state"].get("terminated") or status.get("lastState", {}).get("terminated", {})
    cause = f"code {termination.get('exitCode', 'unknown')}"
    if termination.get("reason") == "OOMKilled":
        cause += ", out of memory"
    lines = termination.get("message", "").strip().splitlines()
    last_line = f": {lines[-1]}" if lines else ""
    return f"is crashing: {status['name']} ended with {cause} (restarts: {status['restartCount']}){last_line}"
