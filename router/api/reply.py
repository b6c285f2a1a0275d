"""Reads a request's choices to their end and sends them to the client, at once or as a stream."""

import logging
from typing import Any

import msgspec
from starlette.types import Send

from router.api.choice import Choice
from router.api.connection import task_group
from router.api.errors import ApiError, as_api_error
from router.api.shapes import Shape
from router.api.sse import EventStream
from router.api.threads import off_loop
from router.generation import ClusterError

log = logging.getLogger(__name__)


async def send_whole(send: Send, shape: Shape[Any]) -> None:
    choices = shape.answer.choices
    async with task_group() as group:
        reads = [group.create_task(choice.read_all()) for choice in choices]
    outputs = [read.result() for read in reads]
    body = await off_loop(
        lambda: msgspec.json.encode(shape.whole(outputs)), sum(map(shape.work_bytes, choices, outputs))
    )
    await send_json(send, body)


async def send_json(send: Send, body: bytes) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def send_stream(send: Send, shape: Shape[Any]) -> None:
    choices, events = shape.answer.choices, EventStream(send)
    await events.open()
    try:
        async with task_group() as group:
            keep_alive = group.create_task(events.keep_alive())
            for relay in [group.create_task(_relay(choice, shape, events)) for choice in choices]:
                await relay
            keep_alive.cancel()
    except Exception as error:
        await events.write(abandon_stream(choices, error).body())
    else:
        if shape.ends_with_usage:
            await events.write(shape.usage_chunk())
    await events.close()


def abandon_stream(choices: list[Choice], error: Exception) -> ApiError:
    """The status has gone out, so an event is the only way left to tell the client. Returns what it should say."""
    if not isinstance(error, ClusterError):
        log.error("a stream failed", exc_info=error)
    # Before the write, which a slow client can hold up. The end of a first choice would start those that wait for it.
    for choice in reversed(choices):
        choice.generation.close()
    return as_api_error(error)


async def _relay(choice: Choice, shape: Shape[Any], events: EventStream) -> None:
    delta = await choice.read()
    await events.write(await off_loop(lambda: shape.chunk(choice, delta, first=True), shape.work_bytes(choice, delta)))
    frame = None if choice.finished else shape.text_frame(choice)
    while not choice.finished:
        # Nothing is read while the write waits, so a slow client's tokens stay in the cluster's bounded buffer.
        delta = await choice.read()
        if frame and delta.text and not (delta.finish_reason or delta.reasoning or delta.calls):
            await events.write_between(frame, delta.text)
        else:
            await events.write(shape.chunk(choice, delta, first=False))
