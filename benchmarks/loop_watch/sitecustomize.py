"""With this folder on PYTHONPATH, a router writes the longest hold on its event loop into the file LOOP_WATCH names.

A hold is the CPU time of the whole process between two beats of the loop, so a thread that keeps the interpreter's
lock counts too. It is never more than the time that passed, since tokenizers also work on other cores without the lock.
"""

import os

if "PDSERVE_PARENT_PID" not in os.environ and (path := os.environ.get("LOOP_WATCH")):
    import asyncio
    import mmap
    import time

    import uvloop

    with open(path, "r+b") as file:  # noqa: PTH123
        longest_s = memoryview(mmap.mmap(file.fileno(), 8)).cast("d")

    def beat(cpu_before_s: float, wall_before_s: float) -> None:
        cpu_s = time.process_time()
        wall_s = time.perf_counter()
        longest_s[0] = max(longest_s[0], min(cpu_s - cpu_before_s, wall_s - wall_before_s))
        asyncio.get_running_loop().call_later(0.002, beat, cpu_s, wall_s)

    def run_watched(main, run=uvloop.run):
        async def watched():
            beat(time.process_time(), time.perf_counter())
            return await main

        return run(watched())

    uvloop.run = run_watched
