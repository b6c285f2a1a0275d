"""UCX: one-sided reads, as the path "rdma" when it is restricted to RDMA devices, and as "ucx" when it is not.

UCX cannot cancel a read. Releasing one only forgets it, and its bytes still land when a frozen lender wakes.
So each link has a UCX worker of its own, and aborts by destroying it.
"""

import base64
import os
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from kvtransfer.card import Card
from kvtransfer.channel import STALL_S, Channel
from kvtransfer.errors import StalledError, TransferError, explain
from kvtransfer.heads import Span
from kvtransfer.pool import Region
from kvtransfer.transports.base import Link, Transport, TransportContext
from kvtransfer.transports.nixl import Worker, load_bindings

# UCX reports only reads that have finished, so a read is cut into slices in order to see its progress.
_SLICE_BYTES = 16 << 20
_SLICES_IN_FLIGHT = 4
_POLL_S = 0.0001  # NIXL has no call that blocks until a read is done.

_DEVICES = Path("/sys/class/infiniband")


class UcxTransport(Transport):
    path = "ucx"
    protocol = "ucx"
    by_default = False  # Without an RDMA device, the other transports are as fast or faster.

    def __init__(self, context: TransportContext) -> None:
        self._settings = self._choose_settings(context.host)
        if context.pool.region is None:
            raise TransferError("the pool is neither a HostPool nor a CudaPool")
        self._pool = context.pool
        self._region = context.pool.region
        self._worker = Worker(self._pool, self._region, self._settings, lends=True)
        self._offer = {
            "metadata": base64.b64encode(self._worker.metadata()).decode(),
            "address": self._region.address,
            "gpu": self._region.gpu,
        }

    @classmethod
    def describe(cls) -> str:
        try:
            load_bindings()
        except (TransferError, ImportError) as error:
            return f"unavailable: {explain(error)}"
        return "available: through NIXL, when asked for by name"

    def serve(self, channel: Channel) -> None:
        channel.send(self._offer)
        channel.wait()

    def open(self, channel: Channel, lender: Card) -> Link:
        offer = channel.receive()
        worker = Worker(self._pool, self._region, self._settings, lends=False)
        try:
            lender_region = Region(address=offer["address"], gpu=offer["gpu"])
            worker.add_lender(base64.b64decode(offer["metadata"]), lender_region, lender.block_bytes)
        except BaseException:
            worker.close()
            raise
        return _UcxLink(channel, worker)

    def close(self) -> None:
        self._worker.close()

    def _choose_settings(self, host: str) -> dict[str, str]:
        # By default UCX listens on every interface. Its own environment variables override this setting.
        is_loopback = host.startswith("127.") or host in ("localhost", "::1")
        return {"engine_config": "NET_DEVICES=lo"} if is_loopback else {}


class RdmaTransport(UcxTransport):
    """UCX does not report which of its transports it chose, so we allow it none but RDMA."""

    path = "rdma"
    protocol = "rdma"
    by_default = True

    @classmethod
    def describe(cls) -> str:
        try:
            devices = _rdma_devices()
            load_bindings()
        except (TransferError, ImportError) as error:
            return f"unavailable: {explain(error)}"
        return f"available: through NIXL, on {', '.join(devices)}"

    def _choose_settings(self, host: str) -> dict[str, str]:
        # Naming devices, unlike naming transports, holds whatever UCX_TLS says. Emulated reads are refused because
        # they are not RDMA, and because UCX aborts a lender whose borrower vanishes during one.
        return {"device_list": ", ".join(_rdma_devices()), "engine_config": "SHM_DEVICES=,PROTO_EMULATION_ENABLE=n"}


class _UcxLink(Link):
    def __init__(self, channel: Channel, worker: Worker) -> None:
        super().__init__(channel)
        self._worker = worker

    def read(self, key: bytes, source: Sequence[int], target: Sequence[int], span: Span) -> float:
        started = time.perf_counter()
        in_flight: deque[int] = deque()
        slice_blocks = max(1, _SLICE_BYTES // span.size_bytes)
        for start in range(0, len(source), slice_blocks):
            if len(in_flight) == _SLICES_IN_FLIGHT:
                self._wait_for(in_flight.popleft())
            part = slice(start, start + slice_blocks)
            in_flight.append(self._worker.start_read(source[part], target[part], span))
        for read in in_flight:
            self._wait_for(read)
        return time.perf_counter() - started

    def close(self) -> None:
        super().close()
        self._worker.close()

    def _wait_for(self, read: int) -> None:
        deadline = time.monotonic() + STALL_S
        while not self._worker.finish_read(read):
            if time.monotonic() > deadline:
                raise StalledError(f"no progress for {STALL_S:g} s")
            time.sleep(_POLL_S)
            if self.channel.wait(0):
                raise TransferError("the lender left during the read")


def _rdma_devices() -> list[str]:
    """Returns the devices that UCX_NET_DEVICES allows and whose first port, the one that NIXL uses, is up."""
    states = _DEVICES.glob("*/ports/1/state")
    active = sorted(state.parents[2].name for state in states if "ACTIVE" in state.read_text())
    if not active:
        raise TransferError("this machine has no active RDMA device")
    wanted = os.environ.get("UCX_NET_DEVICES") or "all"
    if wanted == "all":
        return active
    named = {name.split(":")[0] for name in wanted.removeprefix("^").split(",")}
    if wanted.startswith("^"):
        allowed = [name for name in active if name not in named]
    else:
        allowed = [name for name in active if name in named]
    if not allowed:
        raise TransferError(f"UCX_NET_DEVICES leaves out every active RDMA device ({', '.join(active)})")
    return allowed
