"""Works out what a request's `tools` and `tool_choice` require of its answer."""

from pdserve.router.api.errors import invalid, unsupported
from pdserve.router.api.parsing.schema import ChatRequest, Function, Tool
from pdserve.router.text.grammars.builder import AllowedCalls, json_part
from pdserve.router.text.grammars.json_schema import Json, arguments_schema
from pdserve.router.text.model import ServedModel
from pdserve.router.text.parsers import hermes
from pdserve.router.text.parsers.answer_parser import AnswerMarkup


def tool_markup(request: ChatRequest, model: ServedModel) -> AnswerMarkup:
    """Checks `tool_choice`, and returns the markup of the tool calls to look for in the answer."""
    schemas = {tool.function.name: tool.function.parameters for tool in request.tools}
    choice = request.tool_choice
    if isinstance(choice, Tool) and choice.function.name not in schemas:
        raise invalid("tool_choice", f"tools has no function named {choice.function.name!r}")
    if choice == "required" and not schemas:
        raise invalid("tool_choice", "a call cannot be required when there are no tools")
    if choice == "none" or not schemas:
        return AnswerMarkup()
    if choice == "auto" and model.tool_format is None:
        problem = "this model's format of calls is unknown; ask for 'required' or a function, or set --tool-call-parser"
        raise unsupported("tool_choice", problem)
    # A forced call is written under a grammar, and so a model of unknown format can write it in the Hermes format.
    tool_format = model.tool_format or hermes.TOOLS
    return AnswerMarkup(tools=tool_format, tool_schemas=schemas, parallel=request.parallel_tool_calls)


def enforced_calls(request: ChatRequest, model: ServedModel, *, text_is_constrained: bool) -> AllowedCalls | None:
    """Returns the calls that a grammar must allow, or None if the calls need no grammar."""
    functions = [tool.function for tool in request.tools]
    choice = request.tool_choice
    if isinstance(choice, Tool):
        chosen = next(function for function in functions if function.name == choice.function.name)
        return AllowedCalls(functions=[(chosen.name, _arguments_part(chosen))], required=True, parallel=False)
    if choice == "none" or not functions:
        return None
    required = choice == "required"
    has_strict_tool = any(function.strict for function in functions)
    if not (required or text_is_constrained or has_strict_tool):
        return None
    allowed = []
    for function in functions:
        arguments = _arguments_part(function) if required or function.strict else json_part({"type": "object"})
        allowed.append((function.name, arguments))
    # A model that was not trained on tools tends to repeat its call for as long as the grammar lets it.
    was_trained = model.tool_template is not None and model.tool_template.takes_tools
    return AllowedCalls(functions=allowed, required=required, parallel=request.parallel_tool_calls and was_trained)


def _arguments_part(function: Function) -> Json:
    # Only `strict` promises that the whole schema is enforced. Otherwise a keyword that cannot be enforced is ignored,
    # because an agent's tools come from many authors.
    return json_part(arguments_schema(function.parameters), lenient=not function.strict)
