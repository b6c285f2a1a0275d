"""The JSON of completions and chat completions, whole and in chunks. vLLM's extra fields are where vLLM puts them."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from pdserve.router.text.output.delta import ClientFinishReason

# The request's own stop string or stop token that ended a choice. It is present only together with `finish_reason`.
StopReason = str | int | UnsetType | None


class PromptDetails(Struct):
    cached_tokens: int
    image_tokens: int | UnsetType = UNSET
    video_tokens: int | UnsetType = UNSET


class CompletionDetails(Struct):
    reasoning_tokens: int


class TokenUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails | UnsetType = UNSET


class RankedToken(Struct):
    logprob: float
    rank: int
    decoded_token: str


# For each prompt token, the logprobs by token id. The first token has none.
PromptLogprobs = list[dict[int, RankedToken] | None]


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Struct):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: ClientFinishReason | None
    stop_reason: StopReason = UNSET
    token_ids: list[int] | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


class Completion(Struct):
    """A completion, or one chunk of a streamed completion."""

    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: TokenUsage | UnsetType | None = UNSET


class LikelyToken(Struct):
    token: str
    logprob: float
    bytes: list[int]


class ChosenToken(LikelyToken):
    top_logprobs: list[LikelyToken]


class ChatLogprobs(Struct):
    content: list[ChosenToken]
    refusal: None = None


class CalledFunction(Struct):
    arguments: str
    name: str | UnsetType = UNSET


class Call(Struct, kw_only=True):
    """In a stream, only a call's first piece has `id`, `type` and the name. A whole call has no `index`."""

    index: int | UnsetType = UNSET
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET
    function: CalledFunction


class ChatMessage(Struct):
    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    refusal: UnsetType | None = UNSET
    reasoning_content: str | UnsetType = UNSET
    reasoning: str | UnsetType = UNSET  # vLLM's newer name for `reasoning_content`.
    tool_calls: list[Call] | UnsetType = UNSET


class ChatChoice(Struct, kw_only=True):
    """A choice has `delta` in a stream, and `message` otherwise."""

    index: int
    message: ChatMessage | UnsetType = UNSET
    delta: ChatMessage | UnsetType = UNSET
    logprobs: ChatLogprobs | None
    finish_reason: ClientFinishReason | None
    stop_reason: StopReason = UNSET
    token_ids: list[int] | UnsetType = UNSET


class ChatCompletion(Struct):
    """A chat completion, or one chunk of a streamed chat completion."""

    id: str
    object: Literal["chat.completion", "chat.completion.chunk"]
    created: int
    model: str
    choices: list[ChatChoice]
    usage: TokenUsage | UnsetType | None = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET
