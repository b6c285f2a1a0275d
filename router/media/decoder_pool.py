"""Runs the decoders in child processes, which start when they are first needed and end with the router.

Threads would not be enough. A codec can crash on a damaged file, and only a process can have its time and memory
limited. Each job takes a thread that waits for its process, so the threads bound the number of processes.
"""

import asyncio
import fcntl
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec

from pdserve.common.runtime.process import describe_exit
from pdserve.router.media import decoder
from pdserve.router.media.limits import MAX_DECODE_S
from pdserve.router.media.medium import DecoderError, Kind, MediaError, Plan
from pdserve.router.media.recipes import Recipe, VideoRecipe
from pdserve.router.text.threads import FairThreadPool

Process = subprocess.Popen[bytes]

# No image waits for a video, and a node that needs pixels again does not wait for the files of new requests.
_NEW_FILE_THREADS = {
    "image": FairThreadPool("image", threads=3, per_tenant=2),
    "video": FairThreadPool("video", threads=3, per_tenant=2),
}
_AGAIN_THREADS = FairThreadPool("media-again", threads=3, per_tenant=2)
# A photo's decoder takes about 150 MiB. The images of both pools take turns in these threads, which bounds the sum.
# Neither pool can fill them.
_IMAGE_TURNS = ThreadPoolExecutor(4, thread_name_prefix="image-turn")
_idle_processes: list[Process] = []  # The last to finish is used first, so a light load keeps to one process.

# A process that parses strangers' files gets none of the router's secrets.
_INHERITED_VARIABLES = ("PATH", "HOME", "PYTHON", "LD_")
_VARIABLES = {
    "OPENBLAS_NUM_THREADS": "1",  # PyAV loads NumPy, which would start a thread for each core.
    # With these, glibc keeps an ordinary image's buffers for the next one. Fresh pages cost as much as the decoding.
    "MALLOC_MMAP_THRESHOLD_": str(8 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(32 << 20),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # A photo's buffers get transparent huge pages.
}
_F_SETPIPE_SZ = 1031
_PIPE_BYTES = 1 << 20
_CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)


async def decode_in_child(
    data: bytes, recipe: Recipe, *, item: int = 0, is_again: bool = False
) -> tuple[Plan, list[bytes]]:
    """Does what `decoder.decode` does. Raises `MediaError` or `DecoderError`."""
    kind: Kind = "video" if isinstance(recipe, VideoRecipe) else "image"
    run = _Run(data, decoder.Job(recipe=recipe, item=item, time_limit_s=MAX_DECODE_S[kind]))
    threads = _AGAIN_THREADS if is_again else _NEW_FILE_THREADS[kind]
    try:
        if kind == "image":
            return await threads.run(lambda: _IMAGE_TURNS.submit(run.wait).result())
        return await threads.run(run.wait)
    except asyncio.CancelledError:
        # An image is done in less time than a new process takes to start.
        if kind == "video":
            run.abort()
        raise


class _Run:
    def __init__(self, data: bytes, job: decoder.Job) -> None:
        self._data = data
        self._job = job
        self._lock = threading.Lock()  # With it, `abort` never kills a process that has gone on to another job.
        self._process: Process | None = None
        self._is_aborted = False

    def abort(self) -> None:
        with self._lock:
            self._is_aborted = True
            if self._process:
                self._process.kill()

    def wait(self) -> tuple[Plan, list[bytes]]:
        try:
            return self._try_once()
        except DecoderError:  # The process may have been killed from outside, such as for lack of memory.
            return self._try_once()

    def _try_once(self) -> tuple[Plan, list[bytes]]:
        if self._is_aborted:
            raise DecoderError("the request has ended")
        process = _take_process()
        self._process = process
        try:
            reply, items = self._exchange(process)
        except (EOFError, BrokenPipeError):
            raise self._explain(_reap(process)) from None
        except BaseException:
            process.kill()
            _reap(process)
            raise
        with self._lock:
            self._process = None
            may_be_killed = self._is_aborted
        if may_be_killed:
            _reap(process)
        else:
            _idle_processes.append(process)
        if reply.plan is None:
            raise MediaError(reply.problem)
        return reply.plan, items

    def _exchange(self, process: Process) -> tuple[decoder.Reply, list[bytes]]:
        assert process.stdin and process.stdout
        decoder.send(process.stdin, msgspec.msgpack.encode(self._job), self._data)
        reply = msgspec.msgpack.decode(decoder.receive(process.stdout), type=decoder.Reply)
        batch = reply.plan.batch_of(self._job.item) if reply.plan else ()
        return reply, [decoder.receive(process.stdout) for _ in batch]

    def _explain(self, status: int) -> Exception:
        if status == -signal.SIGALRM:
            return MediaError(f"it takes over {self._job.time_limit_s:g} s to decode")
        if -status in _CRASH_SIGNALS:
            return MediaError("the file is damaged in a way that crashed its decoder")
        return DecoderError(f"the process that decodes media {describe_exit(status)}")


def _take_process() -> Process:
    with suppress(IndexError):
        while (process := _idle_processes.pop()).poll() is not None:
            _reap(process)
        return process
    return _start_process()


def _start_process() -> Process:
    environment = {name: value for name, value in os.environ.items() if name.startswith(_INHERITED_VARIABLES)}
    try:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", decoder.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment | _VARIABLES,
            start_new_session=True,  # Ctrl-C is for the router, which lets its requests finish.
        )
    except OSError as error:
        raise DecoderError(f"cannot start a process that decodes media: {error}") from error
    assert process.stdin and process.stdout
    for pipe in (process.stdin, process.stdout):
        with suppress(OSError):  # The kernel may refuse, which only makes it slower.
            fcntl.fcntl(pipe, _F_SETPIPE_SZ, _PIPE_BYTES)
    return process


def _reap(process: Process) -> int:
    """Closes the pipes, which ends an idle process, and returns the exit status."""
    assert process.stdin and process.stdout
    with suppress(BrokenPipeError):
        process.stdin.close()
    process.stdout.close()
    return process.wait()
