"""Translates a request to /v1/responses, and the conversation before it, into a chat request."""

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
from pdserve.router.api.protocols.responses.schema import (
    ConversationItem,
    FunctionChoice,
    FunctionTool,
    ResponseRequest,
)

# Maps a field of the chat request to the field of /v1/responses that it was made from.
_RESPONSES_FIELD_NAMES = {
    "messages": "input",
    "max_completion_tokens": "max_output_tokens",
    "response_format": "text.format",
}


def input_items(request: ResponseRequest) -> list[ConversationItem]:
    if isinstance(request.input, str):
        return [ConversationItem(role="user", content=request.input)]
    return request.input


def chat_request(request: ResponseRequest, history: list[ConversationItem]) -> ChatRequest:
    _refuse_unsupported(request)
    messages = [Message(role="system", content=request.instructions)] if request.instructions else []
    for index, item in enumerate(history):
        _append_item(messages, item, f"previous_response_id[{index}]")
    for index, item in enumerate(input_items(request)):
        _append_item(messages, item, f"input[{index}]")
    if not messages:
        raise invalid("input", "this field is required")
    shared_fields = {name: getattr(request, name) for name in GenerationFields.__struct_fields__}
    shared_fields["max_completion_tokens"] = request.max_output_tokens or request.max_completion_tokens
    shared_fields["response_format"] = _response_format(request) or request.response_format
    choice = request.tool_choice
    return ChatRequest(
        **shared_fields,
        messages=messages,
        tools=tuple(_chat_tool(tool, f"tools[{index}]") for index, tool in enumerate(request.tools)),
        tool_choice=choice if isinstance(choice, str) else _chat_tool(choice, "tool_choice"),
        parallel_tool_calls=request.parallel_tool_calls,
        reasoning_effort=request.reasoning.effort,
        reasoning_max_tokens=request.reasoning_max_tokens,
        thinking_token_budget=request.thinking_token_budget,
        chat_template_kwargs=request.chat_template_kwargs,
    )


def rename_field_in_error(error: ApiError) -> None:
    """Makes an error about a field of the chat request name the field that the client sent."""
    if error.param in _RESPONSES_FIELD_NAMES:
        name = _RESPONSES_FIELD_NAMES[error.param]
        error.message = error.message.replace(error.param, name, 1)
        error.param = name


def _refuse_unsupported(request: ResponseRequest) -> None:
    requested = {
        "background": request.background,
        "conversation": request.conversation,
        "prompt": request.prompt,
        "context_management": request.context_management,
        "echo": request.echo,
        "return_token_ids": request.return_token_ids,
        "n": request.n > 1,
        "truncation": request.truncation != "disabled",
        "include": "message.output_text.logprobs" in request.include,
        "prompt_logprobs": request.prompt_logprobs is not None,
    }
    for name, is_requested in requested.items():
        if is_requested:
            raise unsupported(name)


def _append_item(messages: list[Message], item: ConversationItem, path: str) -> None:
    match item.type:
        case "message" if item.role != "assistant":
            if item.role is None:
                raise invalid(f"{path}.role", "this field is required")
            messages.append(Message(role=item.role, content=_required_text(item.content, f"{path}.content")))
        case "message":
            message = _open_assistant_message(messages)
            # Two texts in a row are two turns. Text after a call still belongs to the call's turn.
            if message.content and not message.tool_calls:
                message = Message(role="assistant")
                messages.append(message)
            if not isinstance(message.content, list):
                message.content = []
            message.content.append(_required_text(item.content, f"{path}.content"))
        case "reasoning":
            message = _open_assistant_message(messages)
            message.reasoning_content = _required_text(item.content or "", f"{path}.content")
        case "function_call":
            function = FunctionCall(name=_required_text(item.name, f"{path}.name"), arguments=item.arguments)
            call_id = _required_text(item.call_id, f"{path}.call_id")
            message = _open_assistant_message(messages)
            message.tool_calls = message.tool_calls or []
            message.tool_calls.append(ToolCall(function=function, id=call_id))
        case "function_call_output":
            call_id = _required_text(item.call_id, f"{path}.call_id")
            output = _required_text(item.output, f"{path}.output")
            messages.append(Message(role="tool", content=output, tool_call_id=call_id))
        case _:
            raise unsupported(f"{path}.type", f"items of type {item.type!r} are not supported")


def _open_assistant_message(messages: list[Message]) -> Message:
    """Returns the assistant's message at the end, adding one if needed.

    An assistant's reasoning, text and calls are separate items, but templates take them as one message.
    """
    if not messages or messages[-1].role != "assistant":
        messages.append(Message(role="assistant"))
    return messages[-1]


def _required_text(content: str | list[ContentPart] | None, path: str) -> str:
    if content is None:
        raise invalid(path, "this field is required")
    return content if isinstance(content, str) else joined_text(content, path)


def _chat_tool(tool: FunctionTool | FunctionChoice, path: str) -> Tool:
    if tool.type != "function":
        raise unsupported(f"{path}.type", f"only function tools are supported, not {tool.type!r}")
    if not tool.name:
        raise invalid(f"{path}.name", "this field is required, beside type and not inside a function object")
    if isinstance(tool, FunctionChoice):
        return Tool(function=Function(name=tool.name))
    function = Function(name=tool.name, description=tool.description, parameters=tool.parameters, strict=tool.strict)
    return Tool(function=function)


def _response_format(request: ResponseRequest) -> ResponseFormat | None:
    text_format = request.text.format
    if text_format is None:
        return None
    if text_format.type != "json_schema":
        return ResponseFormat(type=text_format.type)
    if text_format.schema is None:
        raise invalid("text.format.schema", "this field is required")
    return ResponseFormat(type=text_format.type, json_schema=NamedSchema(schema=text_format.schema))
