"""Translates a request to /v1/messages into a chat request."""

from typing import ClassVar

import msgspec

from pdserve.router.api.errors import invalid, unsupported
from pdserve.router.api.limits import MAX_STOP_STRINGS
from pdserve.router.api.parsing.schema import (
    ChatRequest,
    Function,
    GenerationFields,
    Message,
    NamedSchema,
    ResponseFormat,
    Tool,
    ToolChoice,
)
from pdserve.router.api.protocols.anthropic.schema import CountTokensRequest, ToolDefinition
from pdserve.router.api.protocols.anthropic.turns import chat_messages
from pdserve.router.text.model import ServedModel

# Maps a field of the chat request to the field of /v1/messages that it was made from.
CLIENT_FIELD_NAMES = {"response_format": "output_config.format", "continue_final_message": "messages"}

_CUSTOM_TOOL_TYPES = (None, "custom")
# The client runs these tools, but a request has no schema for them, because Anthropic's models were trained on them.
_BUILT_IN_CLIENT_TOOLS = ("bash_", "text_editor_", "computer_", "memory_", "browser_")
# Templates know no effort above "high".
_EFFORTS = {"low": "low", "medium": "medium", "high": "high", "xhigh": "high", "max": "high"}


class _CappedChatRequest(ChatRequest, kw_only=True):
    # `max_tokens` is required here, so clients send a large constant whatever the model's context is.
    token_limit_is_cap: ClassVar[bool] = True


def chat_request(request: CountTokensRequest, model: ServedModel) -> ChatRequest:
    _refuse_unsupported(request)
    messages = chat_messages(request)
    is_prefilled = _take_prefill(messages)
    shared_fields = {name: getattr(request, name) for name in GenerationFields.__struct_fields__}
    shared_fields["stop"] = _stop_strings(request)
    if answer_format := request.output_config.format or request.output_format:
        named_schema = NamedSchema(schema=answer_format.schema)
        shared_fields["response_format"] = ResponseFormat(type="json_schema", json_schema=named_schema)
    effort = request.output_config.effort
    return _CappedChatRequest(
        **shared_fields,
        messages=messages,
        add_generation_prompt=not is_prefilled,
        continue_final_message=is_prefilled,
        tools=_chat_tools(request),
        tool_choice=_tool_choice(request),
        parallel_tool_calls=not request.tool_choice.disable_parallel_tool_use,
        reasoning_effort=_EFFORTS[effort] if effort else None,
        # Agents send a budget to every model, and a model that does not reason keeps any budget.
        thinking_token_budget=request.thinking_token_budget if model.reasoning_format else -1,
        # Anthropic's clients expect no thinking unless they ask for it.
        chat_template_kwargs={"enable_thinking": False, **(request.chat_template_kwargs or {})},
        mm_processor_kwargs=request.mm_processor_kwargs,
    )


def _refuse_unsupported(request: CountTokensRequest) -> None:
    requested = {
        "mcp_servers": request.mcp_servers,
        "container": request.container,
        "compaction": request.compaction is not None,
        "thread": request.thread is not None,
        "resumption": request.resumption is not None,
        "output_config.task_budget": request.output_config.task_budget,
        "n": request.n > 1,
        "echo": request.echo,
        "return_token_ids": request.return_token_ids,
        "prompt_logprobs": request.prompt_logprobs is not None,
        "truncate_prompt_tokens": request.truncate_prompt_tokens is not None,
        "max_completion_tokens": request.max_completion_tokens is not None,
    }
    for name, is_requested in requested.items():
        if is_requested:
            raise unsupported(name)
    for index, edit in enumerate(request.context_management.edits):
        # Claude Code sends this edit with every request, and it removes nothing.
        keeps_all = edit.get("keep") in ("all", {"type": "all"})
        if not (keeps_all and str(edit.get("type")).startswith("clear_thinking_")):
            raise unsupported(f"context_management.edits[{index}]", "the server does not edit a conversation")


def _take_prefill(messages: list[Message]) -> bool:
    """Returns whether the answer continues the last message. Removes an assistant's last turn that has no text."""
    last = messages[-1]
    if last.role != "assistant":
        return False
    if last.tool_calls:
        raise invalid("messages", "a turn with tool_use blocks must be followed by a turn with their results")
    if last.content:
        return True
    messages.pop()
    if not messages:
        raise invalid("messages", "the only turn is empty")
    return False


def _stop_strings(request: CountTokensRequest) -> tuple[str, ...]:
    stops = (*request.stop_sequences, *request.stop_strings)
    if len(stops) > MAX_STOP_STRINGS:
        raise invalid("stop_sequences", f"together with stop, there may be at most {MAX_STOP_STRINGS}")
    return stops


def _chat_tools(request: CountTokensRequest) -> tuple[Tool, ...]:
    """Leaves out server tools, such as web search. A model may always answer without them."""
    tools = []
    for index, tool in enumerate(request.tools):
        if tool.type in _CUSTOM_TOOL_TYPES:
            tools.append(_chat_tool(tool, f"tools[{index}]"))
        elif str(tool.type).startswith(_BUILT_IN_CLIENT_TOOLS):
            problem = f"this model does not know {tool.type!r}; describe it as a custom tool with an input_schema"
            raise unsupported(f"tools[{index}].type", problem)
        elif tool.type == "function":
            raise invalid(f"tools[{index}].type", "this is OpenAI's form of a tool; give a name and an input_schema")
    return tuple(tools)


def _chat_tool(tool: ToolDefinition, path: str) -> Tool:
    if not tool.name:
        raise invalid(f"{path}.name", "this field is required")
    description = tool.description
    if tool.input_examples:
        examples = msgspec.json.encode(tool.input_examples).decode()
        description = f"{description or ''}\nExamples of input: {examples}".lstrip()
    function = Function(name=tool.name, description=description, parameters=tool.input_schema, strict=tool.strict)
    return Tool(function=function)


def _tool_choice(request: CountTokensRequest) -> ToolChoice:
    choice = request.tool_choice
    if choice.type == "auto" or choice.type == "none":
        return choice.type
    if choice.type == "tool" and not choice.name:
        raise invalid("tool_choice.name", "this field is required")
    candidates = [tool for tool in request.tools if choice.type == "any" or tool.name == choice.name]
    if candidates and not any(tool.type in _CUSTOM_TOOL_TYPES for tool in candidates):
        raise unsupported("tool_choice", f"this chooses the server tool {candidates[0].type!r}, and none is run here")
    return "required" if choice.type == "any" else Tool(function=Function(name=choice.name))
