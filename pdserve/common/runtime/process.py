"""The life of a long-running process: how it is started, logs, takes signals and ends, alone or with its parent."""

import asyncio
import ctypes
import logging
import os
import resource
import signal
import sys
import traceback
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import msgspec
import uvloop

from pdserve.common.errors import UserError
from pdserve.common.hub.download import drop_partial_downloads
from pdserve.common.runtime import tracing
from pdserve.common.runtime.tasks import first_of

_PR_SET_PDEATHSIG = 1
_PARENT_VARIABLE = "PDSERVE_PARENT_PID"
_ERROR_FD_VARIABLE = "PDSERVE_ERROR_FD"

Config = TypeVar("Config")


def configure_logging(level: str, name: str) -> None:
    logging.basicConfig(format=f"%(asctime)s %(levelname)s {name}: %(message)s", datefmt="%H:%M:%S", force=True)
    for package in ("pdserve", "kvtransfer"):
        logging.getLogger(package).setLevel(level.upper())


def on_stop_signal() -> asyncio.Event:
    """The first SIGTERM, SIGINT or SIGHUP sets the event. A second Ctrl-C ends the process at once."""
    stop = asyncio.Event()

    def handle(number: int) -> None:
        if stop.is_set() and number == signal.SIGINT:
            _exit_now(128 + number)
        stop.set()

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not is_under_nohup:
            asyncio.get_running_loop().add_signal_handler(number, handle, number)
    return stop


async def unless_stopped(job: Coroutine[Any, Any, object]) -> None:
    """Runs a job that has an end. To be stopped is a failure, so that no script goes on without its result."""
    stop = on_stop_signal()
    await first_of(job, stop.wait())
    if stop.is_set():
        raise UserError("stopped before the end")


def raise_open_file_limit() -> None:
    """The usual limit of 1,024 open files is too few for a router's streams."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def run_to_exit(main: Coroutine[Any, Any, None]) -> NoReturn:
    """Runs a server. The process ends with it, without waiting for threads such as a download's."""

    async def run() -> None:
        status = 1
        try:
            await main
            status = 0
        except UserError as error:
            if error_fd := os.environ.get(_ERROR_FD_VARIABLE):
                os.write(int(error_fd), str(error).encode(errors="backslashreplace"))
            else:
                print(f"error: {error}", file=sys.stderr)
        except BaseException:
            traceback.print_exc()
        tracing.flush()
        sys.stdout.flush()
        _exit_now(status)

    raise_open_file_limit()
    uvloop.run(run())
    raise AssertionError("unreachable")


def _exit_now(status: int) -> NoReturn:
    """Little needs cleaning up: children die with their parent, and nothing but a download is on disk."""
    try:
        drop_partial_downloads()
    finally:
        os._exit(status)


async def spawn(
    module: str, config: object, *, pass_fds: tuple[int, ...] = (), error_fd: int | None = None
) -> asyncio.subprocess.Process:
    """Runs a module that calls `read_parent_config`. The config has secrets, so it goes through standard input.

    A `UserError` that ends the child's `run_to_exit` is written to `error_fd`, for the parent to report.
    """
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-P",  # The working directory must not shadow our packages.
        "-m",
        module,
        stdin=asyncio.subprocess.PIPE,
        pass_fds=pass_fds if error_fd is None else (*pass_fds, error_fd),
        env={**os.environ, _PARENT_VARIABLE: str(os.getpid()), _ERROR_FD_VARIABLE: str(error_fd or "")},
        start_new_session=True,  # Ctrl-C is for the parent, which stops its children in order.
    )
    assert process.stdin is not None
    process.stdin.write(msgspec.json.encode(config, enc_hook=os.fspath))
    process.stdin.close()
    return process


def read_parent_config(kind: type[Config]) -> Config:
    """Returns what `spawn` passed. From here on, the kernel kills this process when its parent ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(os.environ[_PARENT_VARIABLE]):  # The parent ended before the call above.
        sys.exit(1)
    return msgspec.json.decode(sys.stdin.buffer.read(), type=kind, dec_hook=lambda _, text: Path(text))


def describe_exit(status: int) -> str:
    """Says how a child ended, in words that follow its name in a sentence."""
    if status == -signal.SIGKILL:
        return "was killed (SIGKILL, which is also what running out of memory looks like)"
    if status < 0:
        return f"was ended by {signal.Signals(-status).name}"
    return f"crashed with status {status}" if status else "stopped"
