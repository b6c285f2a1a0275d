"""Says whether a Kubernetes ResourceQuota has room for more pods."""

from collections import Counter
from collections.abc import Iterable

from lightkube.utils.quantity import parse_quantity

from pdserve.router.scaling.pods import Manifest


def quota_objection(quota: Manifest, pod_spec: Manifest, new_pods: int) -> str | None:
    """Says why the quota has no room for this many more pods, or returns None if it has."""
    usage = _pod_usage(pod_spec)
    if not _in_scope(quota["spec"], pod_spec, usage):
        return None
    for resource, hard in quota["spec"].get("hard", {}).items():
        per_pod = usage[resource] or usage[f"requests.{resource}"]  # A bare "cpu" means "requests.cpu".
        used = quota.get("status", {}).get("used", {}).get(resource, "0")
        left = max(_thousandths(hard) - _thousandths(used), 0)
        if per_pod * new_pods > left:
            return (
                f"ResourceQuota {quota['metadata']['name']} has room for {left // per_pod} of the {new_pods} more "
                f"pods needed: {used} of {hard} {resource} are in use"
            )
    return None


def _pod_usage(pod_spec: Manifest) -> Counter[str]:
    """What one pod takes of a quota, in thousandths. A LimitRange's defaults are not known, so it may take more."""
    running = Counter[str]()
    peak = Counter[str]()
    for container in pod_spec.get("initContainers", []):
        if container.get("restartPolicy") == "Always":  # This one is a sidecar, which keeps running.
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
    simple_scopes = {"NotTerminating": True, "BestEffort": best_effort, "NotBestEffort": not best_effort}

    def matches(term: Manifest) -> bool:
        if term["scopeName"] != "PriorityClass":
            return simple_scopes.get(term["scopeName"], False)
        match term["operator"]:
            case "In":
                return priority in term.get("values", [])
            case "NotIn":
                return priority not in term.get("values", [])
            case "Exists":
                return bool(priority)
            case _:  # DoesNotExist
                return not priority

    terms = [{"scopeName": scope, "operator": "Exists"} for scope in quota_spec.get("scopes", [])]
    return all(map(matches, terms + quota_spec.get("scopeSelector", {}).get("matchExpressions", [])))


def _thousandths(quantity: str) -> int:
    return int((parse_quantity(quantity) or 0) * 1000)
