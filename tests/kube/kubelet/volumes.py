"""A folder for each of a Pod's volumes, and for each claim."""

from pathlib import Path

from tests.kube.kubelet.api import path_of
from tests.kube.kubelet.sources import read_data, read_field


def provision(api, claim, folder):
    """Offers a claim the folder. The real controller then binds the two."""
    folder.mkdir(parents=True, exist_ok=True)
    metadata, wanted = claim["metadata"], claim["spec"]
    spec = {
        "hostPath": {"path": str(folder)},
        "capacity": wanted["resources"]["requests"],
        "accessModes": wanted["accessModes"],
        "storageClassName": wanted.get("storageClassName", ""),
        "claimRef": {key: metadata[key] for key in ("namespace", "name", "uid")},
    }
    api.create("/api/v1/persistentvolumes", {"metadata": {"name": f"pvc-{metadata['uid']}"}, "spec": spec})


def prepare(api, pod, volume, folder):
    """Returns the volume's folder, which is `folder` unless it outlasts the Pod, and whether it is read-only."""
    ((kind, source),) = ((key, value) for key, value in volume.items() if key != "name")
    if kind == "hostPath":
        return Path(source["path"]), False
    if kind == "persistentVolumeClaim":
        claim = api.get(path_of(pod["metadata"]["namespace"], "persistentvolumeclaims", source["claimName"]))
        bound = api.get(f"/api/v1/persistentvolumes/{claim['spec']['volumeName']}")
        return Path(bound["spec"]["hostPath"]["path"]), source.get("readOnly", False)
    folder.mkdir(parents=True, exist_ok=True)
    if kind == "emptyDir":
        return folder, False
    for part in source["sources"] if kind == "projected" else [{kind: source}]:
        for name, text in _files(api, pod, part).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    return folder, True


def _files(api, pod, part):
    ((kind, source),) = part.items()
    if kind == "serviceAccountToken":
        return {source["path"]: _token(api, pod, source["expirationSeconds"])}
    if kind == "downwardAPI":
        return {item["path"]: read_field(pod, item["fieldRef"]["fieldPath"]) for item in source["items"]}
    plural = {"secret": "secrets", "configMap": "configmaps"}[kind]
    data = read_data(api, pod, plural, source.get("secretName") or source["name"], source.get("optional"))
    return {item["path"]: data[item["key"]] for item in source["items"]} if "items" in source else data


def _token(api, pod, lifetime_s):
    metadata = pod["metadata"]
    account = path_of(metadata["namespace"], "serviceaccounts", pod["spec"]["serviceAccountName"])
    holder = {"apiVersion": "v1", "kind": "Pod", "name": metadata["name"], "uid": metadata["uid"]}
    request = {"spec": {"expirationSeconds": lifetime_s, "boundObjectRef": holder}}
    return api.create(f"{account}/token", request)["status"]["token"]
