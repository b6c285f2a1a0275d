"""Reads a response to its end and sends it to the client, at once or as events."""

import itertools
import time
from collections.abc import Awaitable, Callable, Sequence

from msgspec import UNSET
from starlette.types import Send

from pdserve.router.api.answering.answer import Answer
from pdserve.router.api.protocols.responses.logprobs import TextLogprobs
from pdserve.router.api.protocols.responses.output import OutputBuilder
from pdserve.router.api.protocols.responses.schema import (
    InputDetails,
    OutputDetails,
    ResponseObject,
    ResponseRequest,
    ResponseUsage,
    TextFormat,
    TextOptions,
)
from pdserve.router.api.protocols.responses.tools import Toolset
from pdserve.router.api.sending.connection import task_group
from pdserve.router.api.sending.pacing import TimeSlicer
from pdserve.router.api.sending.sse import EventStream, abandon_stream
from pdserve.router.api.sending.whole import Transcript, send_json
from pdserve.router.streams.generation import FinishReason
from pdserve.router.text.grammars.json_schema import Json
from pdserve.router.text.output.delta import Delta

SaveResponse = Callable[[ResponseObject], Awaitable[None]]


class Reply:
    """`save` gets the finished response before the client does, so that the client's next request finds it."""

    def __init__(
        self, request: ResponseRequest, answer: Answer, *, toolset: Toolset, response_id: str, save: SaveResponse
    ) -> None:
        self._answer = answer
        self._save = save
        (self._choice,) = answer.choices
        self._logprobs: TextLogprobs | None = None
        if self._choice.has_logprobs:
            self._logprobs = TextLogprobs(answer, as_token_ids=request.return_tokens_as_token_ids)
        self._output = OutputBuilder(response_id, toolset)
        self._response = ResponseObject(
            id=response_id,
            created_at=int(time.time()),
            model=answer.model.name,
            output=self._output.items,
            instructions=request.instructions,
            previous_response_id=request.previous_response_id,
            store=request.store,
            max_output_tokens=request.max_output_tokens,
            temperature=request.temperature,
            top_p=request.top_p,
            tools=toolset.accepted,
            tool_choice=request.tool_choice,
            parallel_tool_calls=request.parallel_tool_calls,
            text=TextOptions(format=request.text.format or TextFormat(type="text")),
            reasoning=request.reasoning,
            metadata=request.metadata or {},
            top_logprobs=request.top_logprobs,
            truncation=request.truncation,
        )

    async def send_whole(self, send: Send) -> None:
        transcript = Transcript(self._answer.memory)
        text_logprobs: list[bytes] = []
        slicer = TimeSlicer(self._answer.pacing.time_slice_s)
        while not self._choice.finished:
            tokens, finish_reason = await self._choice.read_tokens()
            async with slicer:
                for delta, logprobs in self._to_deltas(tokens, finish_reason):
                    transcript.add(delta)
                    text_logprobs += logprobs
        delta = transcript.whole()
        for _ in self._output.add(delta, text_logprobs):
            pass  # Only a stream needs the events.
        await self._finish(delta)
        await send_json(send, self._response, self._answer)

    async def send_stream(self, send: Send) -> None:
        events = EventStream(send, keep_alive_s=self._answer.pacing.keep_alive_s)
        sequence_numbers = itertools.count()
        response = self._response

        def write(name: str, fields: Json) -> Awaitable[None]:
            event_type = f"response.{name}"
            event = {"type": event_type, "sequence_number": next(sequence_numbers), **fields}
            return events.write_named(event_type, event)

        await events.open()
        try:
            async with task_group() as group:
                keep_alive = group.create_task(events.keep_alive())
                await write("created", {"response": response})
                await write("in_progress", {"response": response})
                while not self._choice.finished:
                    tokens, finish_reason = await self._choice.read_tokens()
                    for delta, logprobs in self._to_deltas(tokens, finish_reason):
                        for name, fields in self._output.add(delta, logprobs):
                            await write(name, fields)
                await self._finish(delta)
                keep_alive.cancel()
        except Exception as error:
            failure = abandon_stream(self._answer, error)
            # Clients retry after a `server_error`, which would not help with a fault of the request.
            code = "invalid_prompt" if failure.status == 400 else "server_error"
            response.status = "failed"
            response.error = {"code": code, "message": failure.message}
        await write(response.status, {"response": response})
        await events.close()

    def _to_deltas(self, tokens: list[int], finish_reason: FinishReason | None) -> Sequence[tuple[Delta, list[bytes]]]:
        """Turns the result of one read into deltas, each with the logprobs of its text."""
        if self._logprobs:
            return self._logprobs.to_deltas(tokens, finish_reason)
        return [(self._choice.to_delta(tokens, finish_reason), [])]

    async def _finish(self, last_delta: Delta) -> None:
        response = self._response
        if last_delta.finish_reason == "length":
            response.status = "incomplete"
            response.incomplete_details = {"reason": "max_output_tokens"}
        else:
            response.status = "completed"
        usage = self._answer.usage
        response.usage = ResponseUsage(
            input_tokens=usage.prompt_tokens,
            input_tokens_details=InputDetails(
                cached_tokens=usage.cached_tokens,
                image_tokens=usage.image_tokens or UNSET,
                video_tokens=usage.video_tokens or UNSET,
            ),
            output_tokens=usage.completion_tokens,
            output_tokens_details=OutputDetails(reasoning_tokens=usage.reasoning_tokens),
            total_tokens=usage.total_tokens,
        )
        await self._save(response)
