"""Offers the tools of a request to /v1/responses as a chat's functions, and tells which tool a call is for."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from pdserve.router.api.errors import ApiError, invalid, unsupported
from pdserve.router.api.limits import MAX_TOOL_NAME_CHARS, MAX_TOOLS
from pdserve.router.api.parsing.schema import Function, Tool, ToolChoice
from pdserve.router.api.protocols.responses.schema import (
    CallableTool,
    NamedTool,
    ResponseRequest,
    ResponseTool,
    ToolSelection,
)
from pdserve.router.text.grammars.json_schema import Json

# The tools that OpenAI runs itself, or has built into its models. A request has no schema to offer them with.
_HOSTED_TYPE = re.compile(
    r"(web_search|file_search|tool_search|code_interpreter|image_generation|mcp|computer|computer_use|shell"
    r"|local_shell|apply_patch|programmatic_tool_calling|clock|video_read)(_preview)?(_\d{4}_\d\d_\d\d)?"
)
_CUSTOM_ARGUMENT = "input"


@dataclass(frozen=True, slots=True)
class _OfferedTool:
    identity: NamedTool  # What the client calls the tool.
    function: Function  # What the model is shown.


class Toolset:
    """Raises a 400 if the request's `tools` or `tool_choice` cannot be used."""

    def __init__(self, request: ResponseRequest) -> None:
        self.accepted = tuple(tool for tool in request.tools if not _is_hosted(tool.type))
        self._offered: dict[str, _OfferedTool] = {}  # By the function's name.
        for index, tool in enumerate(request.tools):
            for offered in _offered_tools(tool, f"tools[{index}]"):
                self._add(offered, f"tools[{index}]")

        names = set(self._offered)
        self._allowed: set[str] | None = None
        choice = request.tool_choice
        self.chat_choice: ToolChoice
        if isinstance(choice, str):
            self.chat_choice = choice
        elif choice.type == "allowed_tools":
            names = self._allowed_names(choice)
            self._allowed = names
            self.chat_choice = choice.mode or "auto"
        else:
            self.chat_choice = Tool(function=Function(name=self._chosen_name(choice)))
        if self.chat_choice == "required" and request.tools and not names:
            raise unsupported("tool_choice", "a required call needs a function or a custom tool; no hosted tool is run")
        self.chat_tools = tuple(Tool(function=tool.function) for name, tool in self._offered.items() if name in names)

    def allows(self, name: str) -> bool:
        """A model can call a tool that `allowed_tools` hides from it, if it has seen a call in an earlier turn."""
        return self._allowed is None or name in self._allowed

    def called(self, name: str) -> NamedTool:
        """Returns the client's tool for the name of a function that the model has called."""
        offered = self._offered.get(name)
        return offered.identity if offered else NamedTool(type="function", name=name)

    def _add(self, tool: _OfferedTool, path: str) -> None:
        name = tool.function.name
        if len(name) > MAX_TOOL_NAME_CHARS:
            raise invalid(path, f"a tool's name may have {MAX_TOOL_NAME_CHARS} characters, with its namespace")
        if self._offered.setdefault(name, tool).identity != tool.identity:
            raise invalid(path, f"the model would know both this tool and an earlier one as {name!r}")
        if len(self._offered) > MAX_TOOLS:
            raise invalid("tools", f"a request takes at most {MAX_TOOLS} tools, with those in namespaces")

    def _allowed_names(self, choice: ToolSelection) -> set[str]:
        if choice.tools is None:
            raise invalid("tool_choice.tools", "this field is required")
        names: set[str] = set()
        for index, allowed in enumerate(choice.tools):
            if not _is_hosted(allowed.type):
                names.update(self._find(allowed, f"tool_choice.tools[{index}]"))
        return names

    def _chosen_name(self, choice: NamedTool) -> str:
        if choice.type not in ("function", "custom"):
            problem = f"only a function or a custom tool can be chosen, not {choice.type!r}; no hosted tool is run"
            raise unsupported("tool_choice.type", problem)
        (name,) = self._find(choice, "tool_choice")
        return name

    def _find(self, wanted: NamedTool, path: str) -> list[str]:
        """Returns the name of the function that stands for a tool, or the names for all tools of a namespace."""
        if not wanted.name:
            raise _missing_name(path)
        identities = {name: tool.identity for name, tool in self._offered.items()}
        exact_name = function_name(wanted.namespace, wanted.name)
        if wanted.type == "namespace":
            names = [name for name, tool in identities.items() if tool.namespace == wanted.name]
        elif exact_name in identities:
            names = [exact_name]
        elif wanted.namespace:
            names = []
        else:
            # OpenAI's types give a choice no `namespace`, so clients send a tool's bare name, or `namespace.name`.
            names = [
                name for name, tool in identities.items() if wanted.name in (tool.name, f"{tool.namespace}.{tool.name}")
            ]
            if len(names) > 1:
                raise invalid(path, f"several namespaces have a tool named {wanted.name!r}; give its namespace too")
        if not names:
            raise invalid(path, f"tools has no {wanted.type} named {wanted.name!r}")
        return names


def function_name(namespace: str | None, name: str) -> str:
    """Returns the name by which the model knows a tool."""
    return f"{namespace}__{name}" if namespace else name


def custom_arguments(text: str) -> Json:
    """Returns the arguments of the function call that stands for a custom tool's call."""
    return {_CUSTOM_ARGUMENT: text}


def custom_input(arguments: str) -> str:
    """The reverse of `custom_arguments`. Arguments that are broken or cut off are returned as the model wrote them."""
    try:
        values = msgspec.json.decode(arguments, type=dict[str, object])
    except (msgspec.DecodeError, RecursionError):
        return arguments
    # A model may give the one argument a name of its own, such as `patch`.
    text = next(iter(values.values())) if len(values) == 1 else values.get(_CUSTOM_ARGUMENT)
    return text if isinstance(text, str) else arguments


def _is_hosted(tool_type: str) -> bool:
    return _HOSTED_TYPE.fullmatch(tool_type) is not None


def _offered_tools(tool: ResponseTool, path: str) -> Iterator[_OfferedTool]:
    if _is_hosted(tool.type):
        return
    if tool.type != "namespace":
        yield _offered_tool(tool, path, namespace=None)
        return
    if not tool.name:
        raise _missing_name(path)
    if tool.tools is msgspec.UNSET:
        raise invalid(f"{path}.tools", "this field is required")
    for index, member in enumerate(tool.tools):
        offered = _offered_tool(member, f"{path}.tools[{index}]", namespace=tool.name)
        # Templates have no place for a namespace's description. It may be long, so only the first tool carries it.
        if index == 0 and tool.description:
            about_namespace = f"About all {tool.name} tools: {tool.description}"
            offered.function.description = _paragraphs(offered.function.description, about_namespace)
        yield offered


def _offered_tool(tool: CallableTool, path: str, *, namespace: str | None) -> _OfferedTool:
    if tool.type not in ("function", "custom"):
        raise unsupported(f"{path}.type", f"tools of type {tool.type!r} are not supported here")
    if not tool.name:
        raise _missing_name(path)
    name = function_name(namespace, tool.name)
    if tool.type == "custom":
        function = _custom_function(tool, name, path)
    else:
        function = Function(name=name, description=tool.description, parameters=tool.parameters, strict=tool.strict)
    return _OfferedTool(identity=NamedTool(type=tool.type, name=tool.name, namespace=namespace), function=function)


def _custom_function(tool: CallableTool, name: str, path: str) -> Function:
    """Models are trained to call functions, so a custom tool becomes a function of one string."""
    argument: Json = {"type": "string"}
    parameters = {"type": "object", "properties": {_CUSTOM_ARGUMENT: argument}, "required": [_CUSTOM_ARGUMENT]}
    function = Function(name=name, description=tool.description, parameters=parameters)
    grammar = tool.format
    if not grammar or grammar.type == "text":
        return function
    if grammar.syntax is None or grammar.definition is None:
        raise invalid(f"{path}.format", "a grammar needs a syntax and a definition")
    if grammar.syntax == "regex":
        argument["pattern"] = f"^(?:{grammar.definition})$"
        function.strict = True
    else:
        # llguidance cannot apply a Lark grammar to the escaped text inside a JSON string, so the model is only told.
        rule = f"The {_CUSTOM_ARGUMENT} must follow this Lark grammar:\n{grammar.definition}"
        function.description = _paragraphs(tool.description, rule)
    return function


def _paragraphs(first: str | None, second: str) -> str:
    return f"{first}\n\n{second}" if first else second


def _missing_name(path: str) -> ApiError:
    return invalid(f"{path}.name", "this field is required, beside type and not inside a function object")
