"""Ports for servers that must be told theirs."""

import os
import secrets
import socket

_given = set()


def free_port(host="127.0.0.1"):
    """Below the ephemeral range, so that no outgoing connection takes it while its server is down."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    ours = range(20_000 + worker, 32_000, workers)
    for _ in range(100):
        port = secrets.choice(ours)
        with socket.socket() as probe:
            try:
                probe.bind((host, port))
            except OSError:
                continue
        if port not in _given:
            _given.add(port)
            return port
    raise RuntimeError(f"found no port to listen on at {host}")
