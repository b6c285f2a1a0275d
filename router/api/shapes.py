"""The JSON of completions and chat completions, whole and in chunks. Token ids sit where vLLM puts them."""

import time
import uuid
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from router.api.choice import Choice
from router.api.schema import GenerationFields
from router.text.output import Delta

Json = dict[str, Any]


class Shape(ABC):
    """Lays out one response."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: GenerationFields, model_name: str) -> None:
        self._with_token_ids = request.return_token_ids
        self.ends_with_usage = bool(request.stream_options.include_usage)
        self._running_usage = self.ends_with_usage and bool(request.stream_options.continuous_usage_stats)
        self.id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._head: Json = {
            "id": self.id,
            "object": self.chunk_object if request.stream else self.whole_object,
            "created": int(time.time()),
            "model": model_name,
        }

    def whole(self, choices: list[Choice], outputs: list[Delta]) -> Json:
        entries = [
            self._entry(choice, output, self._whole_content(output))
            for choice, output in zip(choices, outputs, strict=True)
        ]
        response = {**self._head, "choices": entries, "usage": _usage(choices)}
        if self._with_token_ids:
            for choice, entry in zip(choices, entries, strict=True):
                self._prompt_holder(response, entry)["prompt_token_ids"] = choice.prompt
        return response

    def chunk(self, choice: Choice, delta: Delta, *, first: bool) -> Json:
        entry = self._entry(choice, delta, self._chunk_content(delta, first=first))
        chunk = {**self._head, "choices": [entry]}
        if self.ends_with_usage:
            chunk["usage"] = _usage([choice]) if self._running_usage else None
        if first and self._with_token_ids:
            self._prompt_holder(chunk, entry)["prompt_token_ids"] = choice.prompt
        return chunk

    def usage_chunk(self, choices: list[Choice]) -> Json:
        return {**self._head, "choices": [], "usage": _usage(choices)}

    def _entry(self, choice: Choice, delta: Delta, content: Json) -> Json:
        entry = {"index": choice.index, **content, "logprobs": None, "finish_reason": delta.finish_reason}
        if self._with_token_ids:
            entry["token_ids"] = delta.token_ids
        return entry

    @abstractmethod
    def _whole_content(self, output: Delta) -> Json: ...

    @abstractmethod
    def _chunk_content(self, delta: Delta, *, first: bool) -> Json: ...

    @abstractmethod
    def _prompt_holder(self, response: Json, entry: Json) -> Json:
        """Which of the two carries `prompt_token_ids`."""


class CompletionShape(Shape):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _whole_content(self, output: Delta) -> Json:
        return {"text": output.text}

    def _chunk_content(self, delta: Delta, *, first: bool) -> Json:
        return {"text": delta.text}

    def _prompt_holder(self, response: Json, entry: Json) -> Json:
        return entry


class ChatShape(Shape):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _whole_content(self, output: Delta) -> Json:
        return {"message": {"role": "assistant", "content": output.text, "refusal": None}}

    def _chunk_content(self, delta: Delta, *, first: bool) -> Json:
        # The role waits for the first token, because benchmarks take the first chunk's time for that token's.
        return {"delta": {"role": "assistant", "content": delta.text} if first else {"content": delta.text}}

    def _prompt_holder(self, response: Json, entry: Json) -> Json:
        return response


def _usage(choices: list[Choice]) -> Json:
    # The choices of one prompt share its list, and it counts once.
    prompt = sum({id(choice.prompt): len(choice.prompt) for choice in choices}.values())
    completion = sum(choice.completion_tokens for choice in choices)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
