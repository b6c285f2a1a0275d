"""Runs a chat template within limits. It is code that came with a download, and a client chooses its variables."""

import time
from collections.abc import Callable, Iterable, Sized
from contextvars import ContextVar
from typing import Any

from jinja2 import Template, TemplateError, nodes, pass_context
from jinja2.filters import do_indent, do_replace, sync_do_join
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_TEXT_CHARS = 2**24  # twice the largest body
MAX_CPU_S = 2.0
_MAX_WRITTEN_CHARS = 2 * MAX_TEXT_CHARS  # A macro's text counts again where its caller writes it.
_CHECK_INTERVAL_S = 0.01
_MAX_INDENT = 64
_MAX_POWER_BITS = 4096
_TOO_LONG = f"it would write more than {MAX_TEXT_CHARS} characters"
_DICT_ATTRIBUTES = frozenset(dir(dict))


class _Budget:
    """What one rendering has left."""

    def __init__(self) -> None:
        self.chars = _MAX_WRITTEN_CHARS
        # Reading the thread's own clock is a system call, so only a rendering that has run for a while does it.
        self.next_check = time.monotonic() + _CHECK_INTERVAL_S
        self.cpu_deadline: float | None = None


_budget: ContextVar[_Budget] = ContextVar("budget")


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def compile_limited(self, tree: nodes.Template) -> Template:
        self.filters.update(_written=_written, _kept=_kept, _in_time=_in_time)
        self.filters.update(indent=_indent, join=_join, replace=_replace, center=_center)
        _Checks().visit(tree)
        tree.set_lineno(1).set_environment(self)  # The nodes that were put in have neither.
        return self.from_string(tree)

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja gets to a key only through an AttributeError, which is most of the time that a template takes.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(text := getattr(function, "__self__", None), str):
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


def render_limited(template: Template, variables: dict[str, Any]) -> str:
    _budget.set(_Budget())
    # Unlike `render`, this does not copy the globals, which Jinja keeps in a slow ChainMap, for each conversation.
    context = template.new_context({**template.environment.globals, **variables}, shared=True)
    return Sandbox.concat(template.root_render_func(context))


def check_indent(indent: int | str | None) -> None:
    if (len(indent) if isinstance(indent, str) else indent or 0) > _MAX_INDENT:
        raise TemplateError(f"it would indent by more than {_MAX_INDENT} characters")


class _Checks(NodeTransformer):
    """Puts a check of size on all that a template writes or keeps, and a check of time in each loop and macro."""

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        literals = (nodes.TemplateData, nodes.Const)
        node.nodes = [each if isinstance(each, literals) else _filtered(each, "_written") for each in node.nodes]
        return node

    def visit_Assign(self, node: nodes.Assign) -> nodes.Node:
        if isinstance(node.node, nodes.Add | nodes.Concat):
            node.node = _filtered(node.node, "_kept")
        return node

    def visit_For(self, node: nodes.For | nodes.Macro) -> nodes.Node:
        self.generic_visit(node)
        node.body.insert(0, nodes.ExprStmt(_filtered(nodes.Const(None), "_in_time")))
        if isinstance(node, nodes.For) and node.test:
            node.test = _filtered(node.test, "_in_time")
        return node

    visit_Macro = visit_For


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None)


# Taking the context keeps Jinja from running a filter once, when it compiles.
@pass_context
def _written(_: Context, value: object) -> str:
    text = str(value)
    budget = _budget.get()
    budget.chars -= len(text)
    if budget.chars < 0:
        raise TemplateError(_TOO_LONG)
    return text


@pass_context
def _in_time(_: Context, value: object) -> object:
    budget = _budget.get()
    if time.monotonic() > budget.next_check:
        if budget.cpu_deadline is None:
            budget.cpu_deadline = time.thread_time() + MAX_CPU_S
        elif time.thread_time() > budget.cpu_deadline:
            raise TemplateError(f"it took more than {MAX_CPU_S:g} s of processor time")
        budget.next_check = time.monotonic() + _CHECK_INTERVAL_S
    return value


def _kept(value: object) -> object:
    if isinstance(value, str | list):
        _check_length(len(value))
    return value


def _indent(text: str, width: int | str = 4, first: bool = False, blank: bool = False) -> str:
    check_indent(width)
    _check_length(len(text) + text.count("\n") * (len(width) if isinstance(width, str) else width))
    return do_indent(text, width, first, blank)


@pass_context
def _join(context: Context, items: Iterable[Any], d: str = "", attribute: str | int | None = None) -> str:
    return sync_do_join(context.eval_ctx, _checked_items(items, d), d, attribute)  # `d` is Jinja's name.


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
