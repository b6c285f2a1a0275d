"""Lays out one response to a completion or a chat completion, whole or in chunks."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Generic, Literal, TypeVar

import msgspec
from msgspec import UNSET, UnsetType

from pdserve.router.api.answering.answer import Answer
from pdserve.router.api.answering.choice import Choice, Prompt, Usage
from pdserve.router.api.answering.messages import template_messages
from pdserve.router.api.parsing.schema import ChatRequest, CompletionRequest
from pdserve.router.api.protocols.openai import schema as reply
from pdserve.router.api.protocols.openai.logprobs import Scores
from pdserve.router.api.sending.lazy_json import lazy_array
from pdserve.router.api.threads import off_loop
from pdserve.router.text.output.delta import CallPiece, Delta
from pdserve.router.text.output.detokenizer import spell_prompt

R = TypeVar("R", CompletionRequest, ChatRequest)
_BYTES_PER_ECHOED_TOKEN = 4  # in units of text to tokenize, which takes about as long


class Shape(ABC, Generic[R]):
    def __init__(self, request: R, answer: Answer, response_id: str) -> None:
        self.answer = answer
        self.ends_with_usage = bool(request.stream_options.include_usage)
        self._request: R = request
        self._running_usage = self.ends_with_usage and bool(request.stream_options.continuous_usage_stats)
        self._id = response_id
        self._created = int(time.time())
        self._model = answer.model.name
        self._scores = Scores(answer.model.spelling, as_token_ids=request.return_tokens_as_token_ids)

    async def prepare(self) -> None:
        """Comes before any other call, for work that grows with the prompts."""

    @abstractmethod
    def whole(self, outputs: Iterable[Delta]) -> object:
        """For `router.api.pieces`, which takes each output as it comes to it."""

    @abstractmethod
    def chunk(self, choice: Choice, delta: Delta, *, first: bool) -> object: ...

    @abstractmethod
    def usage_chunk(self) -> object: ...

    def text_frame(self, choice: Choice) -> tuple[bytes, bytes] | None:
        """The JSON before and after the text of a later chunk that has only text, if it is the same in all of them."""
        if choice.has_logprobs or self._request.return_token_ids or self._running_usage:
            return None
        chunk = msgspec.json.encode(self.chunk(choice, Delta("\0", [], None), first=False))
        before, _, after = chunk.rpartition(b'"\\u0000"')
        return before, after

    def _usage(self, choices: list[Choice]) -> reply.TokenUsage:
        usage = Usage.of(choices)
        details = UNSET if self.answer.is_plain else reply.CompletionDetails(usage.reasoning_tokens)
        cached = reply.PromptDetails(usage.cached_tokens)
        return reply.TokenUsage(usage.prompt_tokens, usage.completion_tokens, usage.total_tokens, cached, details)

    def _chunk_usage(self, choice: Choice) -> reply.TokenUsage | UnsetType | None:
        if not self.ends_with_usage:
            return UNSET
        return self._usage([choice]) if self._running_usage else None

    def _stop(self, choice: Choice, delta: Delta) -> reply.StopReason:
        if delta.finish_reason is None:
            return UNSET
        last = delta.token_ids[-1] if delta.token_ids else None
        return choice.output.stop_string or (last if last in self._request.stop_token_ids else None)

    def _describe_prompt(self, holder: reply.CompletionChoice | reply.ChatCompletion, prompt: Prompt) -> None:
        if self._request.return_token_ids:
            holder.prompt_token_ids = list(prompt.tokens)
        if self._request.prompt_logprobs is not None:
            holder.prompt_logprobs = self._scores.for_prompt(prompt, self._request.prompt_logprobs)


class CompletionShape(Shape[CompletionRequest]):
    def __init__(self, request: CompletionRequest, answer: Answer, response_id: str) -> None:
        super().__init__(request, answer, response_id)
        self._echoes: dict[int, tuple[str, Sequence[int]]] = {}  # by the prompt's index

    async def prepare(self) -> None:
        if self._request.echo:
            await off_loop(self._spell_prompts, self.answer.usage.prompt_tokens * _BYTES_PER_ECHOED_TOKEN)

    def whole(self, outputs: Iterable[Delta]) -> reply.Completion:
        choices = self.answer.choices
        pairs = zip(choices, outputs, strict=True)
        entries = lazy_array(self._entry(choice, output, first=True) for choice, output in pairs)
        return reply.Completion(self._id, "text_completion", self._created, self._model, entries, self._usage(choices))

    def chunk(self, choice: Choice, delta: Delta, *, first: bool) -> reply.Completion:
        entries = [self._entry(choice, delta, first=first)]
        usage = self._chunk_usage(choice)
        return reply.Completion(self._id, "text_completion", self._created, self._model, entries, usage)

    def usage_chunk(self) -> reply.Completion:
        usage = self._usage(self.answer.choices)
        return reply.Completion(self._id, "text_completion", self._created, self._model, [], usage)

    def _entry(self, choice: Choice, delta: Delta, *, first: bool) -> reply.CompletionChoice:
        request = self._request
        entry = reply.CompletionChoice(choice.index, delta.text, None, delta.finish_reason, self._stop(choice, delta))
        if request.return_token_ids:
            entry.token_ids = delta.token_ids
        echo, echo_offsets = self._echo(choice.prompt)
        if choice.has_logprobs:
            shown = choice.prompt if first and request.echo else None
            count = request.num_logprobs or 0
            entry.logprobs = self._scores.for_completion(shown, delta, len(echo), echo_offsets, count)
        if first:
            self._describe_prompt(entry, choice.prompt)
            entry.text = echo + entry.text
        return entry

    def _echo(self, prompt: Prompt) -> tuple[str, Sequence[int]]:
        return self._echoes.get(prompt.index, ("", []))

    def _spell_prompts(self) -> None:
        given = self._request.prompt
        for index, prompt in {choice.prompt.index: choice.prompt for choice in self.answer.choices}.items():
            text = given if isinstance(given, str) else given[index]
            known = text if isinstance(text, str) else None
            self._echoes[index] = spell_prompt(self.answer.model, prompt.tokens, known)


class ChatShape(Shape[ChatRequest]):
    def whole(self, outputs: Iterable[Delta]) -> reply.ChatCompletion:
        choices = self.answer.choices
        entries = lazy_array(self._whole_entry(choice, output) for choice, output in zip(choices, outputs, strict=True))
        response = self._response("chat.completion", entries, self._usage(choices))
        self._describe_prompt(response, choices[0].prompt)
        return response

    def chunk(self, choice: Choice, delta: Delta, *, first: bool) -> reply.ChatCompletion:
        entry = self._entry(choice, delta)
        text = self._echo + delta.text if first else delta.text
        # The role waits for the first token, because benchmarks take the first chunk's time for that token's.
        entry.delta = message = reply.ChatMessage("assistant" if first else UNSET, text)
        if not self.answer.is_plain:
            message.content = text or UNSET
            self._show_reasoning(message, delta)
            message.tool_calls = [_call(piece, piece.index) for piece in delta.calls] or UNSET
        chunk = self._response("chat.completion.chunk", [entry], self._chunk_usage(choice))
        if first:
            self._describe_prompt(chunk, choice.prompt)
        return chunk

    def usage_chunk(self) -> reply.ChatCompletion:
        return self._response("chat.completion.chunk", [], self._usage(self.answer.choices))

    def _response(
        self,
        kind: Literal["chat.completion", "chat.completion.chunk"],
        entries: list[reply.ChatChoice],
        usage: reply.TokenUsage | UnsetType | None,
    ) -> reply.ChatCompletion:
        return reply.ChatCompletion(self._id, kind, self._created, self._model, entries, usage)

    def _entry(self, choice: Choice, delta: Delta) -> reply.ChatChoice:
        logprobs = self._scores.for_chat(delta) if choice.has_logprobs else None
        token_ids = delta.token_ids if self._request.return_token_ids else UNSET
        return reply.ChatChoice(
            index=choice.index,
            logprobs=logprobs,
            finish_reason=delta.finish_reason,
            stop_reason=self._stop(choice, delta),
            token_ids=token_ids,
        )

    def _whole_entry(self, choice: Choice, output: Delta) -> reply.ChatChoice:
        text = self._echo + output.text
        message = reply.ChatMessage("assistant", text or (None if output.calls or output.reasoning else ""), None)
        self._show_reasoning(message, output)
        message.tool_calls = [_call(call, UNSET) for call in output.calls] or UNSET
        entry = self._entry(choice, output)
        entry.message = message
        return entry

    def _show_reasoning(self, message: reply.ChatMessage, delta: Delta) -> None:
        if delta.reasoning and self._request.include_reasoning:
            message.reasoning_content = message.reasoning = delta.reasoning

    @cached_property
    def _echo(self) -> str:
        last = self._request.messages[-1]
        text: str = template_messages([last])[0]["content"] if self._request.echo and last.role == "assistant" else ""
        return text


def _call(piece: CallPiece, index: int | UnsetType) -> reply.Call:
    if piece.id is None or piece.name is None:
        return reply.Call(index=index, function=reply.CalledFunction(piece.arguments))
    function = reply.CalledFunction(piece.arguments, piece.name)
    return reply.Call(index=index, id=piece.id, type="function", function=function)
