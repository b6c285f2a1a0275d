"""What an image and a container runtime provide: files, programs, and a process in namespaces of its own."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

from tests.kube.kubelet.dns import resolv_conf
from tests.kube.kubelet.sources import expand
from tests.support.cluster import ROOT
from tests.support.etcd import BIN
from tests.support.network import HUB, Host, ip
from tests.support.processes import start_child

_SYSTEM = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache", "/etc/ssl"]
# A worktree may take its tools and packages from another checkout.
_TOOLS = BIN.resolve().parent
_PACKAGES = Path(psutil.__file__).parents[1]
_PROGRAMS = [sys.base_prefix, sys.prefix, str(ROOT), str(_TOOLS), str(_PACKAGES)]
_IMAGE = [path for path in (*_SYSTEM, *_PROGRAMS) if Path(path).exists()]
_PATH = os.pathsep.join([str(Path(sys.executable).parent), str(_TOOLS / "bin"), os.defpath])
_NAMESPACES = ["unshare", "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child"]


class Sandbox:
    """What the containers of a Pod share: an address, a host name and /dev/shm."""

    def __init__(self, pod, number, folder, image_env):
        self._pod, self._folder, self._image_env = pod, folder, image_env
        self._hostname = pod["spec"].get("hostname", pod["metadata"]["name"])
        self.host = Host(number)
        ip("route", "add", "default", "via", HUB, prefix=self.host.prefix)
        (folder / "root").mkdir(parents=True)
        (folder / "shm").mkdir()
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{self.host.address} {self._hostname}\n")
        (folder / "resolv.conf").write_text(resolv_conf(pod["metadata"]["namespace"]))

    def run(self, container, variables, volumes):
        """`volumes` has (folder, whether it is read-only) by name."""
        security = self._pod["spec"].get("securityContext", {}) | container.get("securityContext", {})
        spec = {
            "command": _command(container, variables),
            "env": {"PATH": _PATH, "HOSTNAME": self._hostname} | self._image_env | variables,
            "hostname": self._hostname,
            "root": str(self._folder / "root"),
            "mounts": self._mounts(container, volumes),
            "read_only": security.get("readOnlyRootFilesystem", False),
            "user": security.get("runAsUser", 0),
            "group": security.get("runAsGroup", 0),
            "working_dir": container.get("workingDir", "/"),
        }
        file = self._folder / f"{container['name']}.json"
        file.write_text(json.dumps(spec))
        command = [*self.host.prefix, *_NAMESPACES, sys.executable, "-IS", Path(__file__).with_name("enter.py"), file]
        with (self._folder / f"{container['name']}.log").open("ab") as log:
            return start_child(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def _mounts(self, container, volumes):
        mounts = {path: (path, True) for path in _IMAGE} | {path: (path, False) for path in ("/dev", "/sys")}
        mounts |= {f"/etc/{name}": (str(self._folder / name), True) for name in ("hosts", "resolv.conf")}
        mounts["/dev/shm"] = (str(self._folder / "shm"), False)
        for mount in container.get("volumeMounts", []):
            folder, read_only = volumes[mount["name"]]
            source = folder / mount.get("subPath", "")
            if not source.exists():
                source.mkdir(parents=True)
            mounts[mount["mountPath"]] = (str(source), read_only or mount.get("readOnly", False))
        return mounts


def send_signal(process, number):
    """To the container's first process alone. If that ends, the kernel ends the others."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for first in psutil.Process(process.pid).children() if process.poll() is None else []:
            first.send_signal(number)


def _command(container, variables):
    entrypoint = ["etcd"] if "etcd" in container["image"] else ["pdctl"]
    program, *arguments = [*container.get("command", entrypoint), *container.get("args", [])]
    return [Path(program).name, *(expand(argument, variables) for argument in arguments)]
