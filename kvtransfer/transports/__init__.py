"""The transports, best first. A new one is a file in this folder and an entry in `TRANSPORTS`."""

from collections.abc import Sequence
from contextlib import ExitStack

from kvtransfer.errors import TransferError, explain
from kvtransfer.transports.base import Lending, Transport
from kvtransfer.transports.cuda_ipc import CudaIpcTransport
from kvtransfer.transports.shm import ShmTransport
from kvtransfer.transports.tcp import TcpTransport
from kvtransfer.transports.ucx import RdmaTransport, UcxTransport

TRANSPORTS: list[type[Transport]] = [CudaIpcTransport, ShmTransport, RdmaTransport, UcxTransport, TcpTransport]


def describe_environment() -> dict[str, str]:
    """What each path has or lacks on this machine."""
    return {kind.path: kind.describe() for kind in TRANSPORTS}


def known_protocols() -> list[str]:
    return list(dict.fromkeys(kind.protocol for kind in TRANSPORTS))


def start_transports(
    lending: Lending, protocols: Sequence[str] | None, resources: ExitStack
) -> tuple[dict[str, Transport], dict[str, str | None]]:
    """Returns the transports that started, and for every path asked for, best first, what it lacks (or None)."""
    known = known_protocols()
    if protocols is None:
        protocols = [kind.protocol for kind in TRANSPORTS if kind.by_default]
    if not protocols or not set(protocols) <= set(known):
        raise TransferError(f"protocols must be some of {', '.join(known)}, not {protocols!r}")
    started: dict[str, Transport] = {}
    lacking: dict[str, str | None] = {}
    for kind in TRANSPORTS:
        if kind.protocol in protocols:
            try:
                started[kind.path] = kind(lending)
            except Exception as error:  # drivers and native libraries fail in ways of their own
                lacking[kind.path] = explain(error)
            else:
                resources.callback(started[kind.path].close)
                lacking[kind.path] = None
    if not started:
        reasons = "; ".join(f"{path}: {lack}" for path, lack in lacking.items())
        raise TransferError(f"no usable protocol among {', '.join(protocols)} ({reasons})")
    return started, lacking
