"""Starts, watches and kills the engine's processes, one for each rank. When one ends, the node kills the others."""

import asyncio
import contextlib
from collections.abc import Sequence

import msgspec

from pdserve.common.runtime.process import describe_exit, spawn
from pdserve.engine.distributed.layout import shard_of
from pdserve.engine.distributed.rank_info import make_rank_infos
from pdserve.engine.messages import Launch

_WAIT_FOR_CAUSE_S = 0.1


class Processes:
    def __init__(self) -> None:
        self._processes: list[asyncio.subprocess.Process] = []

    async def start(self, launch: Launch, rdma_devices: Sequence[str]) -> None:
        with make_rank_infos(shard_of(launch.settings).size) as rank_infos:
            for rank_info in rank_infos:
                if rdma_devices:
                    rank_info = msgspec.structs.replace(rank_info, rdma_device=rdma_devices[rank_info.rank])
                process = await spawn(
                    "pdserve.engine", (launch, rank_info), pass_fds=(launch.vitals_fd, *rank_info.fds)
                )
                self._processes.append(process)

    async def wait_for_end(self) -> tuple[int, str]:
        """Returns the exit status of the first rank to end, and a description of how the engine ended."""
        rank_by_task = {asyncio.create_task(process.wait()): rank for rank, process in enumerate(self._processes)}
        ended, _ = await asyncio.wait(rank_by_task, return_when=asyncio.FIRST_COMPLETED)
        first = next(iter(ended))
        if len(rank_by_task) == 1:
            return first.result(), f"the engine {describe_exit(first.result())}"
        if first.result() > 0:
            # When a signal ends one rank, another rank's collective can fail and end that rank before we see the first.
            # So if a rank turns out to have been ended by a signal, it is reported as the cause.
            ended, _ = await asyncio.wait(rank_by_task, timeout=_WAIT_FOR_CAUSE_S)
            first = next((task for task in ended if task.result() < 0), first)
        return first.result(), f"rank {rank_by_task[first]} of the engine {describe_exit(first.result())}"

    async def kill(self) -> None:
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
        for process in self._processes:
            await process.wait()
