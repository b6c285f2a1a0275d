"""The engine's processes, one for each rank, as their front sees them. They stand or fall together."""

import asyncio
import contextlib
from collections.abc import Sequence

import msgspec

from pdserve.common.runtime.process import describe_exit, spawn
from pdserve.engine.distributed.layout import shard_of
from pdserve.engine.distributed.rank_info import make_seats
from pdserve.engine.messages import Launch

_LAST_WORDS_S = 0.1


class Processes:
    def __init__(self) -> None:
        self._processes: list[asyncio.subprocess.Process] = []

    async def start(self, launch: Launch, rdma_devices: Sequence[str]) -> None:
        with make_seats(shard_of(launch.settings).size) as seats:
            for seat in seats:
                if rdma_devices:
                    seat = msgspec.structs.replace(seat, rdma_device=rdma_devices[seat.rank])
                self._processes.append(
                    await spawn("pdserve.engine", (launch, seat), pass_fds=(launch.vitals_fd, *seat.fds))
                )

    async def wait_for_end(self) -> tuple[int, str]:
        """Returns the exit status of the first rank to end, and what became of the engine in words."""
        ranks = {asyncio.create_task(process.wait()): rank for rank, process in enumerate(self._processes)}
        ended, _ = await asyncio.wait(ranks, return_when=asyncio.FIRST_COMPLETED)
        first = next(iter(ended))
        if len(ranks) == 1:
            return first.result(), f"the engine {describe_exit(first.result())}"
        if first.result() > 0:  # A collective can fail, and end its rank, before the signal that caused it shows.
            ended, _ = await asyncio.wait(ranks, timeout=_LAST_WORDS_S)
            first = next((each for each in ended if each.result() < 0), first)
        return first.result(), f"rank {ranks[first]} of the engine {describe_exit(first.result())}"

    async def kill(self) -> None:
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
        for process in self._processes:
            await process.wait()
