"""A container's variables and command line, and the Secrets, ConfigMaps and fields that they come from."""

import base64
import re

from tests.kube.kubelet.api import path_of


def read_data(api, pod, plural, name, optional=False):
    found = api.get(path_of(pod["metadata"]["namespace"], plural, name))
    assert found or optional, f"{plural}/{name} does not exist"
    data = (found or {}).get("data", {})
    return {key: base64.b64decode(text).decode() if plural == "secrets" else text for key, text in data.items()}


def read_field(pod, path):
    if subscripted := re.fullmatch(r"metadata\.(labels|annotations)\['(.+)'\]", path):
        return pod["metadata"].get(subscripted[1], {}).get(subscripted[2], "")
    section, key = path.split(".")
    return pod[section][key]


def expand(text, variables):
    """`$(NAME)` stays as it is if there is no such variable, and `$$` is one `$`."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", text)


def environment(api, pod, container):
    assert "envFrom" not in container, "envFrom is not supported"
    variables = {}
    for entry in container.get("env", []):
        if "valueFrom" not in entry:
            variables[entry["name"]] = expand(entry.get("value", ""), variables)
        elif (value := _value_from(api, pod, entry["valueFrom"])) is not None:
            variables[entry["name"]] = value
    return variables


def _value_from(api, pod, source):
    ((kind, reference),) = source.items()
    if kind == "fieldRef":
        return read_field(pod, reference["fieldPath"])
    plural = {"secretKeyRef": "secrets", "configMapKeyRef": "configmaps"}[kind]
    data = read_data(api, pod, plural, reference["name"], reference.get("optional"))
    assert reference["key"] in data or reference.get("optional"), f"there is no key for {reference}"
    return data.get(reference["key"])
