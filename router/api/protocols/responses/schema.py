"""The fields of a request to /v1/responses, and of its answer."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from pdserve.router.api import limits
from pdserve.router.api.parsing.schema import ContentPart, GenerationFields, TokenBudget, TokenCount
from pdserve.router.text.grammars.json_schema import Json

Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]


class ConversationItem(Struct, omit_defaults=True):
    """A message, a `function_call`, a `function_call_output` or `reasoning`. A message need not give its type."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[ContentPart] | None = None


class FunctionTool(Struct):
    type: str
    name: Annotated[str, Meta(max_length=limits.MAX_TOOL_NAME_CHARS)] = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class FunctionChoice(Struct):
    type: str
    name: str = ""


class TextFormat(Struct, frozen=True, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class TextOptions(Struct, frozen=True):
    format: TextFormat | None = None


class ReasoningOptions(Struct, frozen=True):
    effort: str | None = None


class ResponseRequest(GenerationFields, kw_only=True):
    # msgspec copies an empty default for each request.
    input: str | Annotated[list[ConversationItem], Meta(max_length=limits.MAX_MESSAGES)] = []  # noqa: RUF012
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Annotated[int, Meta(ge=1, le=2**63 - 1)] | None = None
    tools: Annotated[tuple[FunctionTool, ...], Meta(max_length=limits.MAX_TOOLS)] = ()
    tool_choice: Literal["auto", "none", "required"] | FunctionChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    reasoning_max_tokens: TokenCount | None = None
    thinking_token_budget: TokenBudget = -1
    chat_template_kwargs: Json | None = None
    metadata: Metadata | None = None
    # These fields are declared only so that `chat_request` can refuse them.
    include: tuple[str, ...] = ()
    truncation: Literal["disabled", "auto"] = "disabled"
    background: bool = False
    conversation: str | Json | None = None
    prompt: Json | None = None
    context_management: tuple[Json, ...] = ()


class InputDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int = 0


class OutputDetails(Struct):
    reasoning_tokens: int


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: InputDetails
    output_tokens: int
    output_tokens_details: OutputDetails
    total_tokens: int


class ResponseObject(Struct, kw_only=True):
    id: str
    object: Literal["response"] = "response"
    created_at: int
    status: Literal["in_progress", "completed", "incomplete", "failed"] = "in_progress"
    error: dict[str, str] | None = None
    incomplete_details: dict[str, str] | None = None
    model: str
    output: list[Json]
    usage: ResponseUsage | None = None
    instructions: str | None
    previous_response_id: str | None
    store: bool
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    tools: tuple[FunctionTool, ...]
    tool_choice: str | FunctionChoice
    parallel_tool_calls: bool
    text: TextOptions
    reasoning: ReasoningOptions
    metadata: dict[str, str]
    truncation: Literal["disabled"] = "disabled"


class ResponseEvent(Struct):
    """An event of a streamed response. It also has the fields that OpenAI defines for its type."""

    type: str
    sequence_number: int


class DeletedResponse(Struct):
    id: str
    object: Literal["response"] = "response"
    deleted: bool = True
