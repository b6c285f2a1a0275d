"""Rewrites a parsed chat template so that it writes marks where its source has control tokens."""

import re
from functools import reduce

from jinja2 import Environment, nodes
from jinja2.visitor import NodeTransformer

from pdserve.router.text.templates.control_tokens import ControlTokens
from pdserve.router.text.templates.sandbox import apply_filter

_ROLE = re.compile("system|developer|user|assistant|tool|function|observation|ipython|model", re.IGNORECASE)
_ROLE_FILTER = "_role_token"


def mark_template(tree: nodes.Template, environment: Environment, controls: ControlTokens) -> None:
    def role_token(role: object, opening: str, closing: str) -> str:
        spelling = f"{opening}{role}{closing}"
        return controls.marks.get(spelling, spelling) if _ROLE.fullmatch(str(role)) else spelling

    environment.filters[_ROLE_FILTER] = role_token
    _RoleTokenFinder(controls).visit(tree)
    # Literals in conditions are marked too, so that `'</think>' in content` finds the token and not a user's text.
    for node in tree.find_all((nodes.Const, nodes.TemplateData)):
        if isinstance(node, nodes.TemplateData):
            node.data = controls.mark(node.data)
        elif isinstance(node, nodes.Const) and isinstance(node.value, str):
            node.value = controls.mark(node.value)


class _RoleTokenFinder(NodeTransformer):
    """Finds the tokens that a template builds around a role, as in `'<|' + message.role + '|>'`."""

    def __init__(self, controls: ControlTokens) -> None:
        # For each control token that contains a role, this has the text before the role and the text after it.
        self._brackets = sorted(
            {
                (spelling[: role.start()], spelling[role.end() :])
                for spelling in controls.marks
                for role in _ROLE.finditer(spelling)
            }
        )

    def visit_Output(self, node: nodes.Output | nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        self._join_role_tokens(node.nodes)
        return node

    visit_Concat = visit_Output

    def visit_Add(self, node: nodes.Add) -> nodes.Node:
        terms: list[nodes.Expr] = [self.visit(term) for term in _terms_of_sum(node)]
        self._join_role_tokens(terms)
        return reduce(lambda left, right: nodes.Add(left, right, lineno=node.lineno), terms)

    def _join_role_tokens(self, terms: list[nodes.Expr]) -> None:
        """Where a role stands between two halves of a control token, moves those halves into a filter on the role."""
        for index in range(1, len(terms) - 1):
            before = _literal_text(terms[index - 1])
            after = _literal_text(terms[index + 1])
            if before is None or after is None or not _reads_role(terms[index]):
                continue
            fitting = [
                (opening, closing)
                for opening, closing in self._brackets
                if before.endswith(opening) and after.startswith(closing)
            ]
            if not fitting:
                continue
            opening, closing = max(fitting, key=lambda brackets: len("".join(brackets)))
            terms[index - 1] = nodes.Const(before.removesuffix(opening))
            terms[index] = apply_filter(terms[index], _ROLE_FILTER, nodes.Const(opening), nodes.Const(closing))
            terms[index + 1] = nodes.Const(after.removeprefix(closing))


def _terms_of_sum(node: nodes.Expr) -> list[nodes.Expr]:
    return [*_terms_of_sum(node.left), node.right] if isinstance(node, nodes.Add) else [node]


def _literal_text(node: nodes.Node) -> str | None:
    if isinstance(node, nodes.TemplateData):
        return node.data
    return node.value if isinstance(node, nodes.Const) and isinstance(node.value, str) else None


def _reads_role(node: nodes.Node) -> bool:
    name = getattr(node, "name", None) or getattr(node, "attr", None) or _literal_text(node)
    return name == "role" or any(map(_reads_role, node.iter_child_nodes()))
