"""A container's first process: builds its root, becomes its user, and turns into its command.

It is run as a script, in new mount, UTS, IPC and PID namespaces, with the JSON file that `runtime.py` writes.
"""

import ctypes
import json
import os
import platform
import socket
import sys
from pathlib import Path

MS_RDONLY, MS_REMOUNT, MS_BIND, MS_REC = 1, 32, 4096, 16384
MNT_DETACH = 2
CLONE_NEWUSER = 0x10000000
SYS_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41}
# A remount in a user namespace has to repeat these. `statvfs` gives them the same values as `mount` does.
LOCKED_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC

libc = ctypes.CDLL(None, use_errno=True)


def call(name, *arguments):
    if getattr(libc, name)(*(os.fsencode(each) if isinstance(each, str | Path) else each for each in arguments)):
        raise OSError(ctypes.get_errno(), f"{name}{arguments}: {os.strerror(ctypes.get_errno())}")


def bind(source, target):
    if source.is_dir():
        target.mkdir(parents=True, exist_ok=True)
    elif not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        target.touch()
    call("mount", source, target, None, MS_BIND | MS_REC, None)


def build_root(root, mounts, read_only):
    call("mount", "tmpfs", root, "tmpfs", 0, None)
    for folder in ("proc", "tmp"):
        (root / folder).mkdir()
    call("mount", "proc", root / "proc", "proc", 0, None)
    for target, (source, _) in sorted(mounts.items()):  # parents first
        bind(Path(source), root / target.lstrip("/"))
    for target, (_, frozen) in {**mounts, "/": (None, read_only)}.items():
        if frozen:
            place = root / target.lstrip("/")
            locked = os.statvfs(place).f_flag & LOCKED_FLAGS
            call("mount", None, place, None, MS_REMOUNT | MS_BIND | MS_RDONLY | locked, None)
    os.chdir(root)
    call("syscall", SYS_PIVOT_ROOT[platform.machine()], ".", ".")
    call("umount2", ".", MNT_DETACH)


def become(user, group):
    """Only one user is mapped here, so another user namespace gives it the new number. `exec` then drops its powers."""
    call("unshare", CLONE_NEWUSER)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} 0 1"), ("gid_map", f"{group} 0 1")):
        Path("/proc/self", name).write_text(text)


def main():
    spec = json.loads(Path(sys.argv[1]).read_text())
    socket.sethostname(spec["hostname"])
    build_root(Path(spec["root"]), spec["mounts"], spec["read_only"])
    become(spec["user"], spec["group"])
    os.chdir(spec["working_dir"])
    os.execvpe(spec["command"][0], spec["command"], spec["env"])


if __name__ == "__main__":
    main()
