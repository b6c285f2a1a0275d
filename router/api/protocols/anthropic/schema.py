"""The fields of a request to /v1/messages, and of its answer.

Fields that cannot change the answer, such as `cache_control` and `metadata`, are not declared, and so are passed over.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from pdserve.router.api import limits
from pdserve.router.api.parsing.schema import GenerationFields, StopString, TokenBudget, TokenCount
from pdserve.router.text.grammars.json_schema import Json

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"]
ToolName = Annotated[str, Meta(max_length=limits.MAX_TOOL_NAME_CHARS)]


class ReadableBlock(Struct):
    """A block of type `text` or `image`, or a `document` whose source is plain text."""

    type: str
    text: str | None = None
    source: Json | str | None = None
    title: str | None = None
    context: str | None = None
    citations: Json | list[Json] | None = None


class TurnBlock(ReadableBlock):
    """A block of type `text`, `image`, `document`, `thinking`, `redacted_thinking`, `tool_use` or `tool_result`."""

    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    # The results of server tools have an object here. It is declared so that they can be refused by their type.
    content: str | list[ReadableBlock] | Json | None = None
    is_error: bool | None = None


class InputTurn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[TurnBlock]


class ToolDefinition(Struct):
    """A tool of the client's own has no `type`, or the type `custom`."""

    type: str | None = None
    name: ToolName = ""
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] | None = None
    strict: bool | None = None
    eager_input_streaming: bool | None = None


class ToolSelection(Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName = ""
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(Struct, frozen=True):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: TokenCount | None = None


class AnswerFormat(Struct, frozen=True):
    type: Literal["json_schema"]
    schema: Json


class OutputOptions(Struct, frozen=True):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: AnswerFormat | None = None
    task_budget: Json | None = None  # Declared only so that it can be refused.


class ContextManagement(Struct, frozen=True):
    edits: tuple[Json, ...] = ()


class CountTokensRequest(GenerationFields, kw_only=True):
    messages: Annotated[list[InputTurn], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    system: str | tuple[ReadableBlock, ...] = ""
    tools: Annotated[tuple[ToolDefinition, ...], Meta(max_length=limits.MAX_TOOLS)] = ()
    tool_choice: ToolSelection = ToolSelection(type="auto")
    stop_sequences: Annotated[tuple[StopString, ...], Meta(max_length=limits.MAX_STOP_STRINGS)] = ()
    output_config: OutputOptions = OutputOptions()
    output_format: AnswerFormat | None = None  # The older name of `output_config.format`.
    context_management: ContextManagement = ContextManagement()
    # The parser's aliases copy the members of `thinking` into the two fields after it.
    thinking: ThinkingOptions | None = None
    thinking_token_budget: TokenBudget = -1
    chat_template_kwargs: Json | None = None
    mm_processor_kwargs: Json | None = None
    # These fields are declared only so that they can be refused.
    mcp_servers: tuple[Json, ...] = ()
    container: Json | str | None = None
    compaction: Json | None = None
    thread: Json | None = None
    resumption: Json | None = None


class MessagesRequest(CountTokensRequest, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=1, le=2**63 - 1)]


class TokenCountReply(Struct):
    input_tokens: int


class ThinkingDetails(Struct):
    thinking_tokens: int


class MessageUsage(Struct, kw_only=True):
    """The prompt's tokens are the sum of `input_tokens` and `cache_read_input_tokens`."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int = 0
    output_tokens: int
    output_tokens_details: ThinkingDetails


class MessageObject(Struct, kw_only=True):
    id: str
    type: Literal["message"] = "message"
    role: Literal["assistant"] = "assistant"
    model: str
    content: list[Json]
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None
    usage: MessageUsage


class MessageEvent(Struct):
    """An event of a streamed message. It also has the fields that Anthropic defines for its type."""

    type: str
