"""Reads a response to its end and sends it to the client, at once or as events."""

import itertools
import time
from collections.abc import Awaitable, Callable

from starlette.types import Send

from pdserve.router.api.answering.answer import Answer
from pdserve.router.api.protocols.openai.reply import abandon_stream, read_whole, send_json
from pdserve.router.api.protocols.responses.output import Output
from pdserve.router.api.protocols.responses.schema import (
    InputDetails,
    OutputDetails,
    ResponseObject,
    ResponseRequest,
    ResponseUsage,
    TextFormat,
    TextOptions,
)
from pdserve.router.api.sending.connection import task_group
from pdserve.router.api.sending.sse import EventStream
from pdserve.router.api.sending.time_slices import Turns
from pdserve.router.text.grammars.json_schema import Json
from pdserve.router.text.output.delta import Delta

Keep = Callable[[ResponseObject], Awaitable[None]]


class Reply:
    """`keep` gets the finished response before the client does, so that the client's next request finds it."""

    def __init__(self, request: ResponseRequest, answer: Answer, response_id: str, keep: Keep) -> None:
        self._answer = answer
        self._choice = answer.choices[0]
        self._keep = keep
        self._output = Output()
        echoed = (
            *("instructions", "previous_response_id", "store", "max_output_tokens", "temperature", "top_p"),
            *("tools", "tool_choice", "parallel_tool_calls", "reasoning"),
        )
        self._response = ResponseObject(
            id=response_id,
            created_at=int(time.time()),
            model=answer.model.name,
            output=self._output.items,
            text=TextOptions(request.text.format or TextFormat("text")),
            metadata=request.metadata or {},
            **{name: getattr(request, name) for name in echoed},
        )

    async def send_whole(self, send: Send) -> None:
        delta = (await read_whole(self._choice, self._answer.memory, Turns())).whole()
        list(self._output.add(delta))
        await self._finish(delta)
        await send_json(send, self._response, self._answer)

    async def send_stream(self, send: Send) -> None:
        stream = EventStream(send)
        numbers = itertools.count()
        response = self._response

        def write(name: str, fields: Json) -> Awaitable[None]:
            kind = f"response.{name}"
            return stream.write_named(kind, {"type": kind, "sequence_number": next(numbers), **fields})

        await stream.open()
        try:
            async with task_group() as group:
                keep_alive = group.create_task(stream.keep_alive())
                for name in ("created", "in_progress"):
                    await write(name, {"response": response})
                while not self._choice.finished:
                    delta = self._choice.take(*await self._choice.wait())
                    for event in self._output.add(delta):
                        await write(*event)
                await self._finish(delta)
                keep_alive.cancel()
        except Exception as error:
            failure = abandon_stream([self._choice], error)
            code = "invalid_prompt" if failure.status == 400 else "server_error"  # Clients retry the second.
            response.status = "failed"
            response.error = {"code": code, "message": failure.message}
        await write(response.status, {"response": response})
        await stream.close(done=False)

    async def _finish(self, last: Delta) -> None:
        response = self._response
        usage = self._answer.usage
        response.status = "completed"
        if last.finish_reason == "length":
            response.status = "incomplete"
            response.incomplete_details = {"reason": "max_output_tokens"}
        response.usage = ResponseUsage(
            usage.prompt_tokens,
            InputDetails(usage.cached_tokens),
            usage.completion_tokens,
            OutputDetails(usage.reasoning_tokens),
            usage.total_tokens,
        )
        await self._keep(response)
