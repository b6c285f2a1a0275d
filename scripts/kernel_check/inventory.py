"""Finds the project's Triton kernels in its source."""

import ast
import tomllib
from pathlib import Path


def find_kernels(root: Path) -> set[str]:
    """Returns the qualified names of the `triton.jit` functions that are launched from the host.

    The others are helpers, which return a value or are named in another `triton.jit` function.
    """
    project = tomllib.loads((root / "pyproject.toml").read_text())
    without_result: set[str] = set()
    called: set[str] = set()
    for package in project["tool"]["hatch"]["build"]["targets"]["wheel"]["only-include"]:
        for path in (root / package).rglob("*.py"):
            source = path.read_text()
            if "triton" not in source:
                continue
            module = ".".join(path.relative_to(root).with_suffix("").parts)
            tree = ast.parse(source)
            imported = _imported_names(tree)
            for function in _jit_functions(tree):
                nodes = list(ast.walk(function))
                callees = {node.id for node in nodes if isinstance(node, ast.Name)}
                called |= {imported.get(name, f"{module}.{name}") for name in callees}
                if not any(isinstance(node, ast.Return) and node.value for node in nodes):
                    without_result.add(f"{module}.{function.name}")
    return without_result - called


def _imported_names(tree: ast.Module) -> dict[str, str]:
    statements = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    return {alias.asname or alias.name: f"{node.module}.{alias.name}" for node in statements for alias in node.names}


def _jit_functions(tree: ast.Module) -> list[ast.FunctionDef]:
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    return [node for node in functions if any("jit" in ast.unparse(decorator) for decorator in node.decorator_list)]
