"""Carries the registry's lasting records through a ConfigMap, from an etcd without TLS to the one that replaces it."""

import asyncio
import json
import sys
import time
from pathlib import Path

from lightkube import Client, KubeConfig
from lightkube.config.kubeconfig import SERVICE_ACCOUNT
from lightkube.resources.core_v1 import ConfigMap
from lightkube.types import PatchType

from pdserve.common.registry.etcd import EtcdStore
from pdserve.common.registry.store import RegistryError

FILE_NAME = "records.v1.json"
# The other records belong to running members, which write them again.
LASTING_RECORDS = ("wanted/", "events")
# A rollback to this revision runs the Job again, and must not bring back the counts of long ago.
MAX_AGE_S = 900
RETRY_DELAY_S = 0.2


async def save(endpoints: str, prefix: str, config_map: str) -> None:
    records: dict[str, str] = {}
    store = EtcdStore(endpoints)
    try:
        for name in LASTING_RECORDS:
            found = await store.list(prefix + name)
            records |= {key: value.decode() for key, value in found.items()}
    finally:
        await store.close()
    saved = json.dumps({"saved_at": time.time(), "records": records})
    client = Client(KubeConfig.from_service_account(SERVICE_ACCOUNT), trust_env=False)
    client.patch(ConfigMap, config_map, {"data": {FILE_NAME: saved}}, patch_type=PatchType.MERGE)
    print(f"saved {len(records)} records")


async def restore(endpoints: str, tls_folder: str, records_folder: str) -> None:
    file = Path(records_folder, FILE_NAME)
    if not file.exists():
        print("no records were saved")
        return
    saved = json.loads(file.read_text())
    store = EtcdStore(
        endpoints,
        ca_file=f"{tls_folder}/ca.crt",
        cert_file=f"{tls_folder}/tls.crt",
        key_file=f"{tls_folder}/tls.key",
    )
    try:
        while time.time() < saved["saved_at"] + MAX_AGE_S:
            try:
                for key, value in saved["records"].items():
                    await store.put(key, value.encode())
            except RegistryError as error:
                print(f"waiting for etcd: {error}", flush=True)
                await asyncio.sleep(RETRY_DELAY_S)
            else:
                print(f"restored {len(saved['records'])} records")
                return
        print(f"the records were saved over {MAX_AGE_S} s ago, and are not restored")
    finally:
        await store.close()


if __name__ == "__main__":
    action, *arguments = sys.argv[1:]
    asyncio.run(save(*arguments) if action == "save" else restore(*arguments))
