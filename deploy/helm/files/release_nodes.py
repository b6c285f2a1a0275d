"""Waits until no router of an earlier protocol runs, and then releases the node pods that were held for them."""

import sys
import time

from lightkube import Client, KubeConfig
from lightkube.config.kubeconfig import SERVICE_ACCOUNT
from lightkube.operators import not_equal
from lightkube.resources.apps_v1 import StatefulSet
from lightkube.resources.core_v1 import Pod
from lightkube.types import PatchType

POLL_S = 1.0


def earlier_routers_run(client: Client, release: str, protocol: str) -> bool:
    pods = client.list(
        Pod,
        labels={
            "app.kubernetes.io/name": "pdserve",
            "app.kubernetes.io/instance": release,
            "app.kubernetes.io/component": "router",
            "pdserve.io/protocol": not_equal(protocol),
        },
        fields={"status.phase": "Running"},
    )
    return bool(list(pods))


def clear_partition(client: Client, name: str) -> None:
    nothing = {"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": name}}
    no_partition = {**nothing, "spec": {"updateStrategy": {"rollingUpdate": {"partition": 0}}}}
    client.patch(StatefulSet, name, no_partition, patch_type=PatchType.APPLY, force=True)
    # This gives up the ownership of the field, on which a rollback would otherwise conflict.
    client.patch(StatefulSet, name, nothing, patch_type=PatchType.APPLY)


def main(release: str, protocol: str, statefulsets: str) -> None:
    client = Client(KubeConfig.from_service_account(SERVICE_ACCOUNT), field_manager="pdserve-upgrade", trust_env=False)
    while earlier_routers_run(client, release, protocol):
        time.sleep(POLL_S)
    for name in statefulsets.split(","):
        clear_partition(client, name)
        print(f"every pod of {name} may now be replaced")


if __name__ == "__main__":
    main(*sys.argv[1:])
