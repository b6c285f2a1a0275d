"""Reads a message to its end and sends it to the client, at once or as events."""

from starlette.types import Send

from pdserve.router.api.answering.answer import Answer
from pdserve.router.api.protocols.anthropic.content import ContentEvents, whole_content
from pdserve.router.api.protocols.anthropic.schema import (
    MessageObject,
    MessagesRequest,
    MessageUsage,
    StopReason,
    ThinkingDetails,
)
from pdserve.router.api.sending.connection import task_group
from pdserve.router.api.sending.sse import EventStream, abandon_stream
from pdserve.router.api.sending.whole import read_whole, send_json
from pdserve.router.text.grammars.json_schema import Json
from pdserve.router.text.output.delta import Delta


class MessageReply:
    def __init__(self, request: MessagesRequest, answer: Answer, *, message_id: str) -> None:
        self._request = request
        self._answer = answer
        self._message_id = message_id
        (self._choice,) = answer.choices

    async def send_whole(self, send: Send) -> None:
        (transcript,) = await read_whole(self._answer)
        output = transcript.whole()
        message = self._message(content=whole_content(output))
        message.stop_reason, message.stop_sequence = self._ending(output)
        await send_json(send, message, self._answer)

    async def send_stream(self, send: Send) -> None:
        events = EventStream(send, keep_alive_s=self._answer.pacing.keep_alive_s)
        await events.open()
        try:
            async with task_group() as group:
                keep_alive = group.create_task(events.keep_alive())
                # The relay gets its own task. In this task, each event would resume every middleware above it.
                await group.create_task(self._relay(events))
                keep_alive.cancel()
        except Exception as error:
            await events.write_named("error", abandon_stream(self._answer, error).anthropic_body())
        await events.close()

    async def _relay(self, events: EventStream) -> None:
        async def write(event: Json) -> None:
            await events.write_named(event["type"], event)

        choice = self._choice
        eager_tools = {tool.name for tool in self._request.tools if tool.eager_input_streaming}
        content = ContentEvents(eager_tools=eager_tools, memory=self._answer.memory)
        # The first event has the prompt's usage, and the cached tokens are known only with the first token.
        tokens, finish_reason = await choice.read_tokens()
        await write({"type": "message_start", "message": self._message(content=[])})
        while True:
            delta = choice.to_delta(tokens, finish_reason)
            for event in content.add(delta):
                await write(event)
            if choice.finished:
                break
            tokens, finish_reason = await choice.read_tokens()
        stop_reason, stop_sequence = self._ending(delta)
        ending = {"stop_reason": stop_reason, "stop_sequence": stop_sequence}
        await write({"type": "message_delta", "delta": ending, "usage": self._usage()})
        await write({"type": "message_stop"})

    def _message(self, *, content: list[Json]) -> MessageObject:
        return MessageObject(id=self._message_id, model=self._answer.model.name, content=content, usage=self._usage())

    def _usage(self) -> MessageUsage:
        usage = self._answer.usage
        return MessageUsage(
            input_tokens=usage.prompt_tokens - usage.cached_tokens,
            cache_read_input_tokens=usage.cached_tokens,
            output_tokens=usage.completion_tokens,
            output_tokens_details=ThinkingDetails(thinking_tokens=usage.reasoning_tokens),
        )

    def _ending(self, last_delta: Delta) -> tuple[StopReason, str | None]:
        """Returns the reason why the answer ended, and the stop sequence if that was the reason."""
        output = self._choice.output
        # A stop sequence may have cut a call short, and `tool_use` would have the client run it with no input.
        if output.stop_string:
            return "stop_sequence", output.stop_string
        if last_delta.finish_reason == "tool_calls":
            return "tool_use", None
        if last_delta.finish_reason == "length":
            reached_cap = output.num_tokens >= self._request.max_tokens
            return ("max_tokens" if reached_cap else "model_context_window_exceeded"), None
        return "end_turn", None
