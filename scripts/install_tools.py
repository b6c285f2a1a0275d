"""Installs the programs that the tests run into `.tools/`, from conda-forge. It needs neither root nor conda."""

import asyncio
import fcntl
import os
import sys
from pathlib import Path
from typing import NamedTuple


class Tool(NamedTuple):
    package: str
    version: str
    program: str


TOOLS = [
    Tool("etcd", "3.4.16", program="etcd"),
    Tool("kubernetes-client", "1.34.3", program="kubectl"),
    Tool("kubernetes-helm", "4.2.0", program="helm"),
    Tool("kubernetes-server", "1.34.3", program="kube-apiserver"),
    Tool("prometheus", "2.34.0", program="prometheus"),
    Tool("redis-server", "8.8.0", program="redis-server"),
]
CHANNEL = "conda-forge"
PREFIX = Path(__file__).resolve().parents[1] / ".tools"
TIMEOUT_S = 600


def is_installed(tool: Tool) -> bool:
    # The installer writes a package's record after its files, so an interrupted run leaves none.
    records = (PREFIX / "conda-meta").glob(f"{tool.package}-{tool.version}-*.json")
    return any(records) and (PREFIX / "bin" / tool.program).exists()


async def install(missing: list[Tool]) -> None:
    import rattler  # It is slow to import, and most runs have nothing to install.

    specs = [f"{tool.package} =={tool.version}" for tool in TOOLS]
    async with asyncio.timeout(TIMEOUT_S):
        records = await rattler.solve([CHANNEL], specs, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(
            records,
            PREFIX,
            reinstall_packages={tool.package for tool in missing},
            execute_link_scripts=False,
            show_progress=sys.stderr.isatty(),
        )


def main() -> int:
    missing = [tool for tool in TOOLS if not is_installed(tool)]
    if not missing:
        return 0
    names = ", ".join(f"{tool.package} {tool.version}" for tool in missing)
    print(f"Installing {names} into {PREFIX}", flush=True)
    try:
        PREFIX.mkdir(exist_ok=True)
        with (PREFIX / "install.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            asyncio.run(install(missing))
    except Exception as error:  # rattler's exceptions have no narrower base in common.
        cause = " ".join(str(error).split()) or type(error).__name__
        print(f"error: could not install {names} from {CHANNEL}: {cause}", file=sys.stderr, flush=True)
        return 1
    return 0


if __name__ == "__main__":
    os._exit(main())  # rattler's threads may still call into Python, and crash an interpreter that is shutting down.
