"""The transports, best first. A new one is a file in this folder and an entry in `TRANSPORTS`."""

from collections.abc import Sequence
from contextlib import ExitStack

from kvtransfer.errors import TransferError, explain
from kvtransfer.transports.base import Transport, TransportContext
from kvtransfer.transports.cuda_ipc import CudaIpcTransport
from kvtransfer.transports.shm import ShmTransport
from kvtransfer.transports.tcp import TcpTransport
from kvtransfer.transports.ucx import RdmaTransport, UcxTransport

TRANSPORTS: list[type[Transport]] = [CudaIpcTransport, ShmTransport, RdmaTransport, UcxTransport, TcpTransport]


def describe_environment() -> dict[str, str]:
    """Says for each path what it has or lacks on this machine."""
    return {transport_type.path: transport_type.describe() for transport_type in TRANSPORTS}


def known_protocols() -> list[str]:
    return list(dict.fromkeys(transport_type.protocol for transport_type in TRANSPORTS))


def start_transports(
    context: TransportContext, protocols: Sequence[str] | None, resources: ExitStack
) -> tuple[dict[str, Transport], dict[str, str | None]]:
    """Starts the transports of these protocols, and has `resources` close them.

    Returns those that started. Also returns every path that was asked for, best first, with the reason why it could
    not start, or None.
    """
    known = known_protocols()
    if protocols is None:
        protocols = [transport_type.protocol for transport_type in TRANSPORTS if transport_type.by_default]
    if not protocols or not set(protocols) <= set(known):
        raise TransferError(f"protocols must be some of {', '.join(known)}, not {protocols!r}")
    started: dict[str, Transport] = {}
    obstacles: dict[str, str | None] = {}
    for transport_type in TRANSPORTS:
        if transport_type.protocol in protocols:
            try:
                started[transport_type.path] = transport_type(context)
            except Exception as error:  # Drivers and native libraries raise errors of their own.
                obstacles[transport_type.path] = explain(error)
            else:
                resources.callback(started[transport_type.path].close)
                obstacles[transport_type.path] = None
    if not started:
        reasons = "; ".join(f"{path}: {obstacle}" for path, obstacle in obstacles.items())
        raise TransferError(f"no usable protocol among {', '.join(protocols)} ({reasons})")
    return started, obstacles
