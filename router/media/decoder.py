"""The program of a decoder process, and the messages that it exchanges with the router over its standard streams.

A job is two messages, the `Job` and the file. The answer is a `Reply`, and then the pixels of each item that it counts.
"""

import ctypes
import os
import resource
import signal
import struct
import sys
from contextlib import suppress
from typing import IO

import msgspec

from pdserve.router.media.medium import MediaError, Plan
from pdserve.router.media.recipes import Recipe, VideoRecipe

MAX_MEMORY_BYTES = 3 << 30  # Of address space, which the codecs' threads reserve far more of than they use.
_PR_SET_PDEATHSIG = 1
_LENGTH = struct.Struct("<I")


class Job(msgspec.Struct):
    recipe: Recipe
    item: int  # The reply has the batch that this item is in.
    time_limit_s: float


class Reply(msgspec.Struct):
    plan: Plan | None = None
    problem: str = ""


def send(stream: IO[bytes], *messages: bytes) -> None:
    for message in messages:
        stream.write(_LENGTH.pack(len(message)))
        stream.write(message)
    stream.flush()


def receive(stream: IO[bytes]) -> bytes:
    """Raises `EOFError` if the other process has ended. The bytes are read in place, without holding the GIL."""
    header = stream.read(_LENGTH.size)
    if len(header) < _LENGTH.size:
        raise EOFError
    (length,) = _LENGTH.unpack(header)
    message = stream.read(length)
    if len(message) < length:
        raise EOFError
    return message


def decode(data: bytes, recipe: Recipe, item: int) -> tuple[Plan, list[bytes]]:
    """Returns the plan, and the pixels of the batch that has the item. Raises `MediaError`."""
    # The router imports this module too, and must not load the decoders.
    if isinstance(recipe, VideoRecipe):
        from pdserve.router.media.videos import decode_video

        plan, items = decode_video(data, recipe, item)
    else:
        from pdserve.router.media.images import decode_image

        plan, items = decode_image(data, recipe, item)
    return plan, list(items)


def _serve_one(jobs: IO[bytes], replies: IO[bytes]) -> None:
    job = msgspec.msgpack.decode(receive(jobs), type=Job)
    data = receive(jobs)
    items: list[bytes] = []
    # The signal has no handler, so it ends the process even inside a codec.
    signal.setitimer(signal.ITIMER_REAL, job.time_limit_s)
    try:
        plan, items = decode(data, job.recipe, job.item)
        reply = Reply(plan=plan)
    except MediaError as error:
        reply = Reply(problem=str(error).encode(errors="replace").decode())
    except MemoryError:
        reply = Reply(problem=f"decoding it takes over {MAX_MEMORY_BYTES >> 30} GiB of memory")
    signal.setitimer(signal.ITIMER_REAL, 0)
    send(replies, msgspec.msgpack.encode(reply), *items)


def _main() -> None:
    # An idle process ends when its input closes. This ends a busy one with the router too.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for limit, max_value in ((resource.RLIMIT_AS, MAX_MEMORY_BYTES), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError):  # The hard limit is lower already.
            resource.setrlimit(limit, (max_value, max_value))
    os.nice(5)  # The router's streams have priority over this work.
    # What a codec prints must not get among the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with suppress(EOFError, BrokenPipeError):
        while True:
            _serve_one(sys.stdin.buffer, replies)


if __name__ == "__main__":
    _main()
