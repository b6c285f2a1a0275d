"""Lets pdctl find the routers that the same user runs on this machine, with their admin tokens.

A router offers them on an abstract Unix socket, and each side checks the other's user. Unlike a file, the socket is
gone however the router ends.
"""

import json
import os
import re
import socket
import struct
from dataclasses import dataclass
from pathlib import Path

_PEER_CREDENTIALS = struct.Struct("iII")  # the kernel's struct ucred
# This is part of the socket's name, because pdctl 0.1.0 fails on an offer that has a third field.
_DUAL_STACK_SUFFIX = "_dual_stack"


@dataclass(frozen=True)
class LocalRouter:
    url: str
    token: str
    is_dual_stack: bool = False  # The URL has [::1], and the router answers at 127.0.0.1 too.


def _is_same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
    _pid, user_id, _group_id = _PEER_CREDENTIALS.unpack(credentials)
    return bool(user_id == os.geteuid())


async def offer(router: LocalRouter) -> None:
    """Gives the router's URL and token to each process of the same user that connects, until it is cancelled."""
    import asyncio  # Commands that only call `find_routers` start faster without it.

    suffix = _DUAL_STACK_SUFFIX if router.is_dual_stack else ""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0pdserve-router-{os.geteuid()}-{os.urandom(8).hex()}{suffix}")
        listener.listen()
        listener.setblocking(False)
        while True:
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            with connection:
                if _is_same_user(connection):
                    try:
                        connection.send(json.dumps({"url": router.url, "token": router.token}).encode())
                    except OSError:
                        continue


def find_routers() -> list[LocalRouter]:
    sockets = Path("/proc/net/unix").read_text(errors="replace")
    routers = []
    for name in sorted(set(re.findall(rf"@(pdserve-router-{os.geteuid()}-\w+)", sockets))):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(2)
            try:
                connection.connect("\0" + name)
                if _is_same_user(connection):
                    offered = json.loads(connection.recv(1 << 16))
                    is_dual_stack = name.endswith(_DUAL_STACK_SUFFIX)
                    routers.append(LocalRouter(offered["url"], offered["token"], is_dual_stack=is_dual_stack))
            except (OSError, ValueError):
                continue  # That router has just ended, or is frozen.
    return routers
