"""Reads a request's choices to their end and sends them to the client, at once or as a stream."""

import logging
from typing import Any

from starlette.types import Send

from pdserve.router.api.answering.answer import Answer
from pdserve.router.api.answering.choice import Choice
from pdserve.router.api.errors import ApiError, as_api_error
from pdserve.router.api.guards.memory import Lease
from pdserve.router.api.protocols.openai.layout import Shape
from pdserve.router.api.sending.connection import task_group
from pdserve.router.api.sending.lazy_json import blocks_of
from pdserve.router.api.sending.sse import EventStream
from pdserve.router.api.sending.time_slices import Turns
from pdserve.router.api.sending.whole import Transcript
from pdserve.router.streams.generation import ClusterError

log = logging.getLogger(__name__)

_JSON = (b"content-type", b"application/json")
_MAX_SIZED_BYTES = 2**20  # A longer body is sent in chunks as it is made, with no Content-Length.


async def send_whole(send: Send, shape: Shape[Any]) -> None:
    await shape.prepare()
    turns = Turns()
    async with task_group() as group:
        reads = [group.create_task(read_whole(choice, shape.answer.memory, turns)) for choice in shape.answer.choices]
    await send_json(send, shape.whole(read.result().whole() for read in reads), shape.answer)


async def read_whole(choice: Choice, memory: Lease, turns: Turns) -> Transcript:
    transcript = Transcript(memory)
    while not choice.finished:
        tokens, finish_reason = await choice.wait()
        async with turns:
            transcript.add(choice.take(tokens, finish_reason))
    return transcript


async def send_json(send: Send, value: object, answer: Answer) -> None:
    blocks = blocks_of(value)
    body = bytearray()
    async for block in blocks:
        answer.memory.take(len(block), is_running=True)
        body += block
        if len(body) > _MAX_SIZED_BYTES and answer.takes_chunks:
            break
    else:
        headers = [_JSON, (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})
        return
    await send({"type": "http.response.start", "status": 200, "headers": [_JSON]})
    await send({"type": "http.response.body", "body": body, "more_body": True})
    async for block in blocks:
        await send({"type": "http.response.body", "body": block, "more_body": True})
    await send({"type": "http.response.body", "body": b"", "more_body": False})


async def send_stream(send: Send, shape: Shape[Any]) -> None:
    choices = shape.answer.choices
    events = EventStream(send)
    await shape.prepare()
    await events.open()
    try:
        async with task_group() as group:
            keep_alive = group.create_task(events.keep_alive())
            if len(choices) == 1 and not choices[0].has_logprobs and not choices[0].prompt.scored:
                # In this task, each chunk would resume every layer of the application above it.
                await group.create_task(_relay_alone(choices[0], shape, events))
            else:
                turns = Turns()
                for relay in [group.create_task(_relay_in_turns(each, shape, events, turns)) for each in choices]:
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


async def _relay_alone(choice: Choice, shape: Shape[Any], events: EventStream) -> None:
    """The usual stream, with no scores, for which every microsecond of a chunk counts."""
    delta = choice.take(*await choice.generation.read())
    await events.write(shape.chunk(choice, delta, first=True))
    frame = None if choice.finished else shape.text_frame(choice)
    while not choice.finished:
        # Nothing is read while the write waits, so a slow client's tokens stay in the cluster's bounded buffer.
        tokens, finish_reason = await choice.generation.read()
        delta = choice.take(tokens, finish_reason)
        if frame and delta.text and not (delta.finish_reason or delta.reasoning or delta.calls):
            await events.write_between(frame, delta.text)
        else:
            await events.write(shape.chunk(choice, delta, first=False))


async def _relay_in_turns(choice: Choice, shape: Shape[Any], events: EventStream, turns: Turns) -> None:
    is_first = True
    while not choice.finished:
        try:
            tokens, finish_reason = await choice.wait()
        except Exception:
            await turns.end()  # The failure cancels the other choices, which must not be half through an event.
            raise
        async with turns:
            delta = choice.take(tokens, finish_reason)
            await events.write_in_pieces(shape.chunk(choice, delta, first=is_first))
        is_first = False
