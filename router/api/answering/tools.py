"""What a request's `tools` and `tool_choice` ask of its answer."""

from pdserve.router.api.errors import invalid, unsupported
from pdserve.router.api.parsing.schema import ChatRequest, Function, Tool
from pdserve.router.text.grammars.builder import Calls, json_part
from pdserve.router.text.grammars.json_schema import Json, arguments_schema
from pdserve.router.text.model import ServedModel
from pdserve.router.text.parsers import hermes
from pdserve.router.text.parsers.answer_parser import Markup


def tool_markup(request: ChatRequest, model: ServedModel) -> Markup:
    names = frozenset(tool.function.name for tool in request.tools)
    choice = request.tool_choice
    if isinstance(choice, Tool) and choice.function.name not in names:
        raise invalid("tool_choice", f"tools has no function named {choice.function.name!r}")
    if choice == "required" and not names:
        raise invalid("tool_choice", "a call cannot be required when there are no tools")
    if choice == "none" or not names:
        return Markup()
    if choice == "auto" and model.tool_format is None:
        problem = "this model's format of calls is unknown; ask for 'required' or a function, or set --tool-call-parser"
        raise unsupported("tool_choice", problem)
    # Under a grammar any model can write any format.
    return Markup(tools=model.tool_format or hermes.TOOLS, tool_names=names, parallel=request.parallel_tool_calls)


def enforced_calls(request: ChatRequest, model: ServedModel, *, text_is_constrained: bool) -> Calls | None:
    """The calls that a grammar must allow, or None if the model is left to itself."""
    functions = [tool.function for tool in request.tools]
    choice = request.tool_choice
    if isinstance(choice, Tool):
        named = next(function for function in functions if function.name == choice.function.name)
        return Calls([(named.name, _arguments(named))], required=True, several=False)
    required = choice == "required"
    if choice == "none" or not functions:
        return None
    if not (required or text_is_constrained or any(function.strict for function in functions)):
        return None
    schemas = [
        (function.name, _arguments(function) if required or function.strict else json_part({"type": "object"}))
        for function in functions
    ]
    # A model that was not trained on tools tends to repeat its call for as long as it may.
    trained = model.tool_template is not None and model.tool_template.takes_tools
    return Calls(schemas, required, several=request.parallel_tool_calls and trained)


def _arguments(function: Function) -> Json:
    # Only `strict` promises the whole schema, and an agent's tools come from many hands.
    return json_part(arguments_schema(function.parameters), lenient=not function.strict)
