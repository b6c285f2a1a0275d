"""Translates a request to /v1/responses, and the conversation before it, into a chat request."""

from itertools import takewhile

from pdserve.router.api.answering.messages import joined_text, read_part
from pdserve.router.api.errors import invalid, unsupported
from pdserve.router.api.media.parts import translated_content
from pdserve.router.api.parsing.schema import (
    ChatRequest,
    ContentPart,
    FunctionCall,
    GenerationFields,
    Message,
    NamedSchema,
    ResponseFormat,
    ToolCall,
)
from pdserve.router.api.protocols.responses.schema import ConversationItem, ResponseRequest
from pdserve.router.api.protocols.responses.tools import Toolset, custom_arguments, function_name

# Maps a field of the chat request to the field of /v1/responses that it was made from.
RESPONSES_FIELD_NAMES = {
    "messages": "input",
    "max_completion_tokens": "max_output_tokens",
    "response_format": "text.format",
    "logprobs": "top_logprobs",
}


def chat_request(
    request: ResponseRequest, toolset: Toolset, *, history: list[ConversationItem], inputs: list[ConversationItem]
) -> ChatRequest:
    """`inputs` are the request's own items, with each reference replaced by its item."""
    _refuse_unsupported(request)
    messages = [Message(role="system", content=request.instructions)] if request.instructions else []
    for index, item in enumerate(history):
        _append_item(messages, item, f"previous_response_id[{index}]")
    for index, item in enumerate(inputs):
        _append_item(messages, item, f"input[{index}]")
    if not messages:
        raise invalid("input", "this field is required")
    shared_fields = {name: getattr(request, name) for name in GenerationFields.__struct_fields__}
    shared_fields["max_completion_tokens"] = request.max_output_tokens or request.max_completion_tokens
    shared_fields["response_format"] = _response_format(request) or request.response_format
    return ChatRequest(
        **shared_fields,
        messages=_with_one_system_turn(messages),
        tools=toolset.chat_tools,
        tool_choice=toolset.chat_choice,
        parallel_tool_calls=request.parallel_tool_calls,
        reasoning_effort=request.reasoning.effort,
        reasoning_max_tokens=request.reasoning_max_tokens,
        thinking_token_budget=request.thinking_token_budget,
        chat_template_kwargs=request.chat_template_kwargs,
        mm_processor_kwargs=request.mm_processor_kwargs,
        logprobs="message.output_text.logprobs" in request.include or request.top_logprobs > 0,
        top_logprobs=request.top_logprobs,
    )


def _refuse_unsupported(request: ResponseRequest) -> None:
    requested = {
        "background": request.background,
        "conversation": request.conversation,
        "prompt": request.prompt,
        "context_management": request.context_management,
        "echo": request.echo,
        "return_token_ids": request.return_token_ids,
        "n": request.n > 1,
        "prompt_logprobs": request.prompt_logprobs is not None,
    }
    for name, is_requested in requested.items():
        if is_requested:
            raise unsupported(name)


def _with_one_system_turn(messages: list[Message]) -> list[Message]:
    """Merges the system and developer turns at the start, because many templates refuse or drop all but the first."""
    leading = list(takewhile(lambda message: message.role in ("system", "developer"), messages))
    if len(leading) < 2 or any(isinstance(message.content, list) for message in leading):
        return messages
    texts = [message.content for message in leading if isinstance(message.content, str) and message.content]
    return [Message(role=leading[0].role, content="\n\n".join(texts)), *messages[len(leading) :]]


def _append_item(messages: list[Message], item: ConversationItem, path: str) -> None:
    match item.type or "message":
        case "message" if item.role != "assistant":
            if item.role is None:
                raise invalid(f"{path}.role", "this field is required")
            messages.append(Message(role=item.role, content=_required_content(item.content, f"{path}.content")))
        case "message":
            message = _open_assistant_message(messages)
            # Two texts in a row are two turns. Text after a call still belongs to the call's turn.
            if message.content and not message.tool_calls:
                message = Message(role="assistant")
                messages.append(message)
            if not isinstance(message.content, list):
                message.content = []
            content = _required_content(item.content, f"{path}.content")
            message.content += [content] if isinstance(content, str) else content
        case "reasoning":
            message = _open_assistant_message(messages)
            message.reasoning_content = _required_text(item.content or "", f"{path}.content")
        case "function_call" | "custom_tool_call":
            name = function_name(item.namespace, _required_text(item.name, f"{path}.name"))
            arguments = item.arguments if item.type == "function_call" else custom_arguments(item.input or "")
            function = FunctionCall(name=name, arguments=arguments)
            call_id = _required_text(item.call_id, f"{path}.call_id")
            message = _open_assistant_message(messages)
            message.tool_calls = message.tool_calls or []
            message.tool_calls.append(ToolCall(function=function, id=call_id))
        case "function_call_output" | "custom_tool_call_output":
            call_id = _required_text(item.call_id, f"{path}.call_id")
            output = _required_content(item.output, f"{path}.output")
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


def _required_content(content: str | list[ContentPart] | None, path: str) -> str | list[ContentPart | str]:
    if not isinstance(content, list):
        return _required_text(content, path)
    return translated_content([read_part(part, f"{path}[{index}]") for index, part in enumerate(content)])


def _response_format(request: ResponseRequest) -> ResponseFormat | None:
    text_format = request.text.format
    if text_format is None:
        return None
    if text_format.type != "json_schema":
        return ResponseFormat(type=text_format.type)
    if text_format.schema is None:
        raise invalid("text.format.schema", "this field is required")
    return ResponseFormat(type=text_format.type, json_schema=NamedSchema(schema=text_format.schema))
