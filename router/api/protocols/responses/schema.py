"""The fields of a request to /v1/responses, and of its answer."""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from pdserve.router.api import limits
from pdserve.router.api.parsing.schema import ContentPart, GenerationFields, NumLogprobs, TokenBudget, TokenCount
from pdserve.router.text.grammars.json_schema import Json

Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]
ToolName = Annotated[str, Meta(max_length=limits.MAX_TOOL_NAME_CHARS)]


class ConversationItem(Struct, omit_defaults=True):
    """A message, reasoning, a tool's call or output, or an `item_reference`. A message need not give its type."""

    type: str | None = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: str | list[ContentPart] | None = None

    @property
    def is_reference(self) -> bool:
        # A reference need not give its type either.
        has_only_an_id = self.id is not None and self.role is None and self.content is None
        return self.type == "item_reference" or (self.type in ("message", None) and has_only_an_id)


class CustomFormat(Struct, omit_defaults=True):
    """What the input of a custom tool looks like."""

    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class CallableTool(Struct):
    """A `function`, which takes `parameters`, or a `custom` tool, which takes a text in its `format`."""

    type: str
    name: ToolName = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: CustomFormat | UnsetType | None = UNSET


class ResponseTool(CallableTool):
    """A function, a custom tool, a `namespace` of such `tools`, or a hosted tool, which is passed over."""

    tools: Annotated[tuple[CallableTool, ...], Meta(max_length=limits.MAX_TOOLS)] | UnsetType = UNSET


class NamedTool(Struct, omit_defaults=True):
    type: str
    name: str = ""
    namespace: str | None = None


class ToolSelection(NamedTool, omit_defaults=True):
    """One tool that must be called, or `allowed_tools` with their `mode`."""

    mode: Literal["auto", "required"] | None = None
    tools: Annotated[tuple[NamedTool, ...], Meta(max_length=limits.MAX_TOOLS)] | None = None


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
    tools: Annotated[tuple[ResponseTool, ...], Meta(max_length=limits.MAX_TOOLS)] = ()
    tool_choice: Literal["auto", "none", "required"] | ToolSelection = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    reasoning_max_tokens: TokenCount | None = None
    thinking_token_budget: TokenBudget = -1
    chat_template_kwargs: Json | None = None
    mm_processor_kwargs: Json | None = None
    metadata: Metadata | None = None
    include: tuple[str, ...] = ()
    top_logprobs: NumLogprobs = 0
    truncation: Literal["disabled", "auto"] = "disabled"
    # These fields are declared only so that `chat_request` can refuse them.
    background: bool = False
    conversation: str | Json | None = None
    prompt: Json | None = None
    context_management: tuple[Json, ...] = ()


class InputDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int = 0
    image_tokens: int | UnsetType = UNSET
    video_tokens: int | UnsetType = UNSET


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
    tools: tuple[ResponseTool, ...]
    tool_choice: str | ToolSelection
    parallel_tool_calls: bool
    text: TextOptions
    reasoning: ReasoningOptions
    metadata: dict[str, str]
    top_logprobs: int
    truncation: Literal["disabled", "auto"]


class ResponseEvent(Struct):
    """An event of a streamed response. It also has the fields that OpenAI defines for its type."""

    type: str
    sequence_number: int


class DeletedResponse(Struct):
    id: str
    object: Literal["response"] = "response"
    deleted: bool = True
