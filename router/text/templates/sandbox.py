"""Runs a chat template within limits on its time and output.

A template is code that came with a download, and a client chooses its variables.
"""

import time
from collections.abc import Callable, Iterable, Sized
from contextvars import ContextVar
from typing import Any

from jinja2 import Template, TemplateError, nodes, pass_context
from jinja2.filters import do_indent, do_replace, sync_do_join
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_TEXT_CHARS = 2**24  # This is twice the largest request body.
MAX_CPU_S = 2.0
_MAX_WRITTEN_CHARS = 2 * MAX_TEXT_CHARS  # A macro's text counts again where its caller writes it.
_CHECK_INTERVAL_S = 0.01
_MAX_INDENT = 64
_MAX_POWER_BITS = 4096
_TOO_LONG = f"it would write more than {MAX_TEXT_CHARS} characters"
_DICT_ATTRIBUTES = frozenset(dir(dict))


class _Budget:
    """The output and the CPU time that one rendering has left."""

    def __init__(self, max_cpu_s: float) -> None:
        self.max_cpu_s = max_cpu_s
        self.chars_left = _MAX_WRITTEN_CHARS
        # Reading the thread's CPU time is a system call, so only a rendering that has run for a while does it.
        self.next_check_at = time.monotonic() + _CHECK_INTERVAL_S
        self.cpu_deadline: float | None = None


_budget: ContextVar[_Budget] = ContextVar("budget")


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def compile_limited(self, tree: nodes.Template) -> Template:
        self.filters.update(_check_written=_check_written, _check_assigned=_check_assigned, _check_time=_check_time)
        self.filters.update(indent=_indent, join=_join, replace=_replace, center=_center)
        _CheckInserter().visit(tree)
        # The inserted nodes have neither a line number nor an environment yet.
        tree.set_lineno(1).set_environment(self)
        return self.from_string(tree)

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja looks for a key only after an AttributeError. Raising those would be most of a template's time.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        text = getattr(function, "__self__", None)
        if args and isinstance(text, str):
            match function.__name__:
                case "join":
                    args = (_checked_items(args[0], text), *args[1:])
                case "replace":
                    _check_replacement(text, *args[:2])
                case "center" | "ljust" | "rjust" | "zfill":
                    _check_length(args[0])
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" and isinstance(left, int) and abs(right) * left.bit_length() > _MAX_POWER_BITS:
            raise TemplateError(f"it would compute a number of more than {_MAX_POWER_BITS} bits")
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, Sized) and isinstance(times, int):
                _check_length(len(repeated) * times)
        return super().call_binop(context, operator, left, right)

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        pieces = list(pieces)
        _check_length(sum(map(len, pieces)))
        return "".join(pieces)


def render_limited(template: Template, variables: dict[str, Any], *, max_cpu_s: float) -> str:
    _budget.set(_Budget(max_cpu_s))
    # `Template.render` would copy the globals out of a slow ChainMap for each conversation.
    context = template.new_context({**template.environment.globals, **variables}, shared=True)
    return Sandbox.concat(template.root_render_func(context))


def check_indent(indent: int | str | None) -> None:
    width = len(indent) if isinstance(indent, str) else indent or 0
    if width > _MAX_INDENT:
        raise TemplateError(f"it would indent by more than {_MAX_INDENT} characters")


class _CheckInserter(NodeTransformer):
    """Adds a size check to all that a template writes or assigns, and a time check to each loop and macro."""

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        literals = (nodes.TemplateData, nodes.Const)
        node.nodes = [
            child if isinstance(child, literals) else apply_filter(child, "_check_written") for child in node.nodes
        ]
        return node

    def visit_Assign(self, node: nodes.Assign) -> nodes.Node:
        if isinstance(node.node, nodes.Add | nodes.Concat):
            node.node = apply_filter(node.node, "_check_assigned")
        return node

    def visit_For(self, node: nodes.For | nodes.Macro) -> nodes.Node:
        self.generic_visit(node)
        node.body.insert(0, nodes.ExprStmt(apply_filter(nodes.Const(None), "_check_time")))
        if isinstance(node, nodes.For) and node.test:
            node.test = apply_filter(node.test, "_check_time")
        return node

    visit_Macro = visit_For


def apply_filter(node: nodes.Node, name: str, *arguments: nodes.Expr) -> nodes.Filter:
    """Returns the syntax tree of `node | name(arguments)`."""
    return nodes.Filter(node, name, list(arguments), [], None, None)


# A filter that takes the context runs at each rendering. Jinja could run any other filter just once, when it compiles.
@pass_context
def _check_written(_: Context, value: object) -> str:
    text = str(value)
    budget = _budget.get()
    budget.chars_left -= len(text)
    if budget.chars_left < 0:
        raise TemplateError(_TOO_LONG)
    return text


@pass_context
def _check_time(_: Context, value: object) -> object:
    budget = _budget.get()
    if time.monotonic() > budget.next_check_at:
        if budget.cpu_deadline is None:
            budget.cpu_deadline = time.thread_time() + budget.max_cpu_s
        elif time.thread_time() > budget.cpu_deadline:
            raise TemplateError(f"it took more than {budget.max_cpu_s:g} s of processor time")
        budget.next_check_at = time.monotonic() + _CHECK_INTERVAL_S
    return value


def _check_assigned(value: object) -> object:
    if isinstance(value, str | list):
        _check_length(len(value))
    return value


def _indent(text: str, width: int | str = 4, first: bool = False, blank: bool = False) -> str:
    check_indent(width)
    chars_per_line = len(width) if isinstance(width, str) else width
    _check_length(len(text) + text.count("\n") * chars_per_line)
    return do_indent(text, width, first, blank)


@pass_context
def _join(context: Context, items: Iterable[Any], d: str = "", attribute: str | int | None = None) -> str:
    # A template may pass the separator by its name in Jinja, which is `d`.
    return sync_do_join(context.eval_ctx, _checked_items(items, d), d, attribute)


@pass_context
def _replace(context: Context, text: str, old: str, new: str, count: int | None = None) -> str:
    _check_replacement(str(text), str(old), str(new))
    return do_replace(context.eval_ctx, text, old, new, count)


def _center(text: object, width: int = 80) -> str:
    _check_length(width)
    return str(text).center(width)


def _checked_items(items: Iterable[Any], separator: object) -> list[Any]:
    listed = list(items)
    _check_length(len(listed) * len(str(separator)))
    return listed


def _check_replacement(text: str, old: str, new: str) -> None:
    _check_length(len(text) + text.count(old) * (len(new) - len(old)))


def _check_length(length: int) -> None:
    if length > MAX_TEXT_CHARS:
        raise TemplateError(_TOO_LONG)
