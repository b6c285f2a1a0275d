"""Rewrites a request for a response, and the conversation before it, as a chat request."""

from pdserve.router.api.answering.messages import joined_text
from pdserve.router.api.errors import ApiError, invalid, unsupported
from pdserve.router.api.parsing.schema import (
    ChatRequest,
    ContentPart,
    Function,
    FunctionCall,
    GenerationFields,
    Message,
    NamedSchema,
    ResponseFormat,
    Tool,
    ToolCall,
)
from pdserve.router.api.protocols.responses.schema import FunctionChoice, FunctionTool, Item, ResponseRequest

_OWN_NAMES = {"messages": "input", "max_completion_tokens": "max_output_tokens", "response_format": "text.format"}


def input_items(request: ResponseRequest) -> list[Item]:
    return [Item(role="user", content=request.input)] if isinstance(request.input, str) else request.input


def chat_request(request: ResponseRequest, earlier: list[Item]) -> ChatRequest:
    _refuse_unsupported(request)
    messages = [Message("system", request.instructions)] if request.instructions else []
    for items, path in ((earlier, "previous_response_id"), (input_items(request), "input")):
        for index, item in enumerate(items):
            _add(messages, item, f"{path}[{index}]")
    if not messages:
        raise invalid("input", "this field is required")
    shared = {name: getattr(request, name) for name in GenerationFields.__struct_fields__}
    shared["max_completion_tokens"] = request.max_output_tokens or request.max_completion_tokens
    shared["response_format"] = _response_format(request) or request.response_format
    choice = request.tool_choice
    return ChatRequest(
        **shared,
        messages=messages,
        tools=tuple(_tool(tool, f"tools[{index}]") for index, tool in enumerate(request.tools)),
        tool_choice=choice if isinstance(choice, str) else _tool(choice, "tool_choice"),
        parallel_tool_calls=request.parallel_tool_calls,
        reasoning_effort=request.reasoning.effort,
        reasoning_max_tokens=request.reasoning_max_tokens,
        thinking_token_budget=request.thinking_token_budget,
        chat_template_kwargs=request.chat_template_kwargs,
    )


def name_own_field(error: ApiError) -> None:
    """Makes an error about a field of the chat request name the field that the client sent."""
    if error.param and (name := _OWN_NAMES.get(error.param)):
        error.message = error.message.replace(error.param, name, 1)
        error.param = name


def _refuse_unsupported(request: ResponseRequest) -> None:
    names = ("background", "conversation", "prompt", "context_management", "echo", "return_token_ids")
    asked = {name: bool(getattr(request, name)) for name in names} | {
        "n": request.n > 1,
        "truncation": request.truncation != "disabled",
        "include": "message.output_text.logprobs" in request.include,
        "prompt_logprobs": request.prompt_logprobs is not None,
    }
    for name in filter(asked.get, asked):
        raise unsupported(name)


def _add(messages: list[Message], item: Item, path: str) -> None:
    match item.type:
        case "message" if item.role != "assistant":
            if item.role is None:
                raise invalid(f"{path}.role", "this field is required")
            messages.append(Message(item.role, _text(item.content, f"{path}.content")))
        case "message":
            turn = _turn(messages)
            if turn.content and not turn.tool_calls:
                messages.append(turn := Message("assistant"))
            turn.content = turn.content if isinstance(turn.content, list) else []
            turn.content.append(_text(item.content, f"{path}.content"))
        case "reasoning":
            _turn(messages).reasoning_content = _text(item.content or "", f"{path}.content")
        case "function_call":
            call = FunctionCall(_text(item.name, f"{path}.name"), item.arguments)
            turn = _turn(messages)
            turn.tool_calls = turn.tool_calls or []
            turn.tool_calls.append(ToolCall(call, _text(item.call_id, f"{path}.call_id")))
        case "function_call_output":
            call_id = _text(item.call_id, f"{path}.call_id")
            messages.append(Message("tool", _text(item.output, f"{path}.output"), tool_call_id=call_id))
        case _:
            raise unsupported(f"{path}.type", f"items of type {item.type!r} are not supported")


def _turn(messages: list[Message]) -> Message:
    """Templates take an assistant's reasoning, text and calls as one message."""
    if not messages or messages[-1].role != "assistant":
        messages.append(Message("assistant"))
    return messages[-1]


def _text(content: str | list[ContentPart] | None, path: str) -> str:
    if content is None:
        raise invalid(path, "this field is required")
    return content if isinstance(content, str) else joined_text(content, path)


def _tool(tool: FunctionTool | FunctionChoice, path: str) -> Tool:
    if tool.type != "function":
        raise unsupported(f"{path}.type", f"only function tools are supported, not {tool.type!r}")
    if not tool.name:
        raise invalid(f"{path}.name", "this field is required, beside type and not inside a function object")
    if isinstance(tool, FunctionChoice):
        return Tool(function=Function(tool.name))
    return Tool(function=Function(tool.name, tool.description, tool.parameters, tool.strict))


def _response_format(request: ResponseRequest) -> ResponseFormat | None:
    if (asked := request.text.format) is None:
        return None
    if asked.type != "json_schema":
        return ResponseFormat(asked.type)
    if asked.schema is None:
        raise invalid("text.format.schema", "this field is required")
    return ResponseFormat(asked.type, NamedSchema(asked.schema))
