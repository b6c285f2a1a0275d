"""Lays out the answer to /v1/chat/completions."""

from collections.abc import Iterable
from functools import cached_property
from typing import Literal

from msgspec import UNSET, UnsetType

from pdserve.router.api.answering.choice import Choice
from pdserve.router.api.answering.messages import template_messages
from pdserve.router.api.parsing.schema import ChatRequest
from pdserve.router.api.protocols.openai import schema
from pdserve.router.api.protocols.openai.layout import Layout
from pdserve.router.api.sending.lazy_json import lazy_array
from pdserve.router.text.output.delta import Delta, ToolCallDelta
from pdserve.router.text.templates.media_marks import without_media


class ChatLayout(Layout[ChatRequest]):
    def whole(self, outputs: Iterable[Delta]) -> schema.ChatCompletion:
        choices = self.answer.choices
        entries = lazy_array(self._whole_entry(choice, output) for choice, output in zip(choices, outputs, strict=True))
        response = self._completion("chat.completion", entries, self._usage(choices))
        self._add_prompt_fields(response, choices[0].prompt)
        return response

    def chunk(self, choice: Choice, delta: Delta, *, first: bool) -> schema.ChatCompletion:
        text = self._echo_text + delta.text if first else delta.text
        # The role is sent with the first token and not before it, because benchmarks take TTFT from the first chunk.
        message = schema.ChatMessage(role="assistant" if first else UNSET, content=text)
        if not self.answer.is_plain:
            message.content = text or UNSET
            self._add_reasoning(message, delta)
            message.tool_calls = [_tool_call(call, index=call.index) for call in delta.calls] or UNSET
        entry = self._entry(choice, delta)
        entry.delta = message
        chunk = self._completion("chat.completion.chunk", [entry], self._chunk_usage(choice))
        if first:
            self._add_prompt_fields(chunk, choice.prompt)
        return chunk

    def usage_chunk(self) -> schema.ChatCompletion:
        return self._completion("chat.completion.chunk", [], self._usage(self.answer.choices))

    def _completion(
        self,
        kind: Literal["chat.completion", "chat.completion.chunk"],
        entries: list[schema.ChatChoice],
        usage: schema.TokenUsage | UnsetType | None,
    ) -> schema.ChatCompletion:
        return schema.ChatCompletion(
            id=self._id, object=kind, created=self._created, model=self._model_name, choices=entries, usage=usage
        )

    def _entry(self, choice: Choice, delta: Delta) -> schema.ChatChoice:
        return schema.ChatChoice(
            index=choice.index,
            logprobs=self._logprobs.for_chat(delta) if choice.has_logprobs else None,
            finish_reason=delta.finish_reason,
            stop_reason=self._stop_reason(choice, delta),
            token_ids=delta.token_ids if self._request.return_token_ids else UNSET,
        )

    def _whole_entry(self, choice: Choice, output: Delta) -> schema.ChatChoice:
        content: str | None = self._echo_text + output.text
        if not content and (output.calls or output.reasoning):
            content = None
        message = schema.ChatMessage(role="assistant", content=content, refusal=None)
        self._add_reasoning(message, output)
        message.tool_calls = [_tool_call(call, index=UNSET) for call in output.calls] or UNSET
        entry = self._entry(choice, output)
        entry.message = message
        return entry

    def _add_reasoning(self, message: schema.ChatMessage, delta: Delta) -> None:
        if delta.reasoning and self._request.include_reasoning:
            message.reasoning_content = delta.reasoning
            message.reasoning = delta.reasoning

    @cached_property
    def _echo_text(self) -> str:
        """With `echo`, the answer begins with the last message if that is the assistant's."""
        request = self._request
        if not request.echo or request.prompt_token_ids or request.messages[-1].role != "assistant":
            return ""
        (turn,), _ = template_messages(request.messages[-1:])
        return without_media(turn["content"])


def _tool_call(call: ToolCallDelta, *, index: int | UnsetType) -> schema.Call:
    if call.id is None or call.name is None:
        return schema.Call(index=index, function=schema.CalledFunction(arguments=call.arguments))
    function = schema.CalledFunction(arguments=call.arguments, name=call.name)
    return schema.Call(index=index, id=call.id, type="function", function=function)
