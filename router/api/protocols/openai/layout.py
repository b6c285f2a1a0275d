"""What the JSON of a completion and of a chat completion have in common."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Generic, TypeVar

import msgspec
from msgspec import UNSET, UnsetType

from pdserve.router.api.answering.answer import Answer
from pdserve.router.api.answering.choice import Choice, SharedPrompt, Usage
from pdserve.router.api.parsing.schema import ChatRequest, CompletionRequest
from pdserve.router.api.protocols.openai import schema
from pdserve.router.api.protocols.openai.logprobs import LogprobsFormatter
from pdserve.router.api.sending.sse import TextFrame
from pdserve.router.text.output.delta import Delta

RequestT = TypeVar("RequestT", CompletionRequest, ChatRequest)


class Layout(ABC, Generic[RequestT]):
    """Lays out one answer as JSON, whole or in chunks."""

    def __init__(self, request: RequestT, answer: Answer, response_id: str) -> None:
        self.answer = answer
        self.ends_with_usage = bool(request.stream_options.include_usage)
        self._request: RequestT = request
        self._has_continuous_usage = self.ends_with_usage and bool(request.stream_options.continuous_usage_stats)
        self._id = response_id
        self._created = int(time.time())
        self._model_name = answer.model.name
        self._logprobs = LogprobsFormatter(answer.model.spelling, as_token_ids=request.return_tokens_as_token_ids)

    async def prepare(self) -> None:
        """Does the work that grows with the prompts. It must be called before any other method."""

    @abstractmethod
    def whole(self, outputs: Iterable[Delta]) -> object:
        """Returns the response with a lazy array of choices, so each output is taken only when it is encoded."""

    @abstractmethod
    def chunk(self, choice: Choice, delta: Delta, *, first: bool) -> object: ...

    @abstractmethod
    def usage_chunk(self) -> object: ...

    def text_frame(self, choice: Choice) -> TextFrame | None:
        """Returns the frame for the choice's chunks of plain text after its first, or None if they differ in more."""
        if choice.has_logprobs or self._request.return_token_ids or self._has_continuous_usage:
            return None
        placeholder = Delta(text="\0", token_ids=[], finish_reason=None)
        encoded = msgspec.json.encode(self.chunk(choice, placeholder, first=False))
        before, _, after = encoded.rpartition(msgspec.json.encode(placeholder.text))
        return before, after

    def _usage(self, choices: list[Choice]) -> schema.TokenUsage:
        usage = Usage.of(choices)
        details = UNSET if self.answer.is_plain else schema.CompletionDetails(reasoning_tokens=usage.reasoning_tokens)
        return schema.TokenUsage(
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
            total_tokens=usage.total_tokens,
            prompt_tokens_details=schema.PromptDetails(
                cached_tokens=usage.cached_tokens,
                image_tokens=usage.image_tokens or UNSET,
                video_tokens=usage.video_tokens or UNSET,
            ),
            completion_tokens_details=details,
        )

    def _chunk_usage(self, choice: Choice) -> schema.TokenUsage | UnsetType | None:
        if not self.ends_with_usage:
            return UNSET
        return self._usage([choice]) if self._has_continuous_usage else None

    def _stop_reason(self, choice: Choice, delta: Delta) -> schema.StopReason:
        if delta.finish_reason is None:
            return UNSET
        if choice.output.stop_string:
            return choice.output.stop_string
        if delta.token_ids and delta.token_ids[-1] in self._request.stop_token_ids:
            return delta.token_ids[-1]
        return None

    def _add_prompt_fields(self, target: schema.CompletionChoice | schema.ChatCompletion, prompt: SharedPrompt) -> None:
        if self._request.return_token_ids:
            target.prompt_token_ids = list(prompt.tokens)
        if self._request.prompt_logprobs is not None:
            target.prompt_logprobs = self._logprobs.for_prompt(prompt, num_top=self._request.prompt_logprobs)
