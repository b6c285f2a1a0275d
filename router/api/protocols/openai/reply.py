"""Reads a request's choices to their end, and sends them to the client whole or as a stream."""

from typing import Any

from starlette.types import Send

from pdserve.router.api.answering.choice import Choice
from pdserve.router.api.protocols.openai.layout import Layout
from pdserve.router.api.sending.connection import task_group
from pdserve.router.api.sending.pacing import TimeSlicer
from pdserve.router.api.sending.sse import EventStream, TextFrame, abandon_stream
from pdserve.router.api.sending.whole import read_whole, send_json
from pdserve.router.text.output.delta import Delta


async def send_whole(send: Send, layout: Layout[Any]) -> None:
    await layout.prepare()
    transcripts = await read_whole(layout.answer)
    response = layout.whole(transcript.whole() for transcript in transcripts)
    await send_json(send, response, layout.answer)


async def send_stream(send: Send, layout: Layout[Any]) -> None:
    answer = layout.answer
    choices = answer.choices
    events = EventStream(send, keep_alive_s=answer.pacing.keep_alive_s)
    await layout.prepare()
    await events.open()
    try:
        async with task_group() as group:
            keep_alive = group.create_task(events.keep_alive())
            if len(choices) == 1 and not choices[0].has_logprobs and not choices[0].prompt.logprobs_ready:
                # Even one choice gets its own task. In this task, each chunk would resume every middleware above it.
                relays = [group.create_task(_relay_single(choices[0], layout, events))]
            else:
                slicer = TimeSlicer(answer.pacing.time_slice_s)
                relays = [group.create_task(_relay_time_sliced(choice, layout, events, slicer)) for choice in choices]
            for relay in relays:
                await relay
            keep_alive.cancel()
    except Exception as error:
        await events.write(abandon_stream(answer, error).body())
    else:
        if layout.ends_with_usage:
            await events.write(layout.usage_chunk())
    await events.close(b"data: [DONE]\n\n")


async def _relay_single(choice: Choice, layout: Layout[Any], events: EventStream) -> None:
    """The fast path for the usual stream, which has one choice and no logprobs. Its chunks are small."""
    tokens, finish_reason = await choice.generation.read()
    await events.write(layout.chunk(choice, choice.to_delta(tokens, finish_reason), first=True))
    frame = None if choice.finished else layout.text_frame(choice)
    while not choice.finished:
        # Nothing is read while a write waits, so a slow client's tokens stay in the cluster's bounded buffer.
        tokens, finish_reason = await choice.generation.read()
        delta = choice.to_delta(tokens, finish_reason)
        if frame and _has_only_text(delta):
            await events.write_text(frame, delta.text)
        else:
            await events.write(layout.chunk(choice, delta, first=False))


async def _relay_time_sliced(choice: Choice, layout: Layout[Any], events: EventStream, slicer: TimeSlicer) -> None:
    """Relays one of several choices, or a choice whose logprobs may make its chunks large."""
    is_first = True
    frame: TextFrame | None = None
    while not choice.finished:
        try:
            tokens, finish_reason = await choice.read_tokens()
        except Exception:
            # This failure cancels the other choices, and none of them may be in the middle of an event then.
            await slicer.close()
            raise
        async with slicer:
            delta = choice.to_delta(tokens, finish_reason)
            if frame and _has_only_text(delta):
                await events.write_text(frame, delta.text)
            else:
                await events.write_in_blocks(layout.chunk(choice, delta, first=is_first))
            if is_first and not choice.finished:
                frame = layout.text_frame(choice)
        is_first = False


def _has_only_text(delta: Delta) -> bool:
    return bool(delta.text) and not (delta.finish_reason or delta.reasoning or delta.calls)
