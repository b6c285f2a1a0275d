"""Parses vLLM's `--served-model-name a b`. Typer gives a flag a fixed number of words, so the rest become aliases."""

from collections import deque
from typing import Any

from typer.core import TyperCommand

from pdserve.common.errors import UserError

SERVED_MODEL_NAME = "served-model-name"


def pop_further_words(remaining: deque[str]) -> list[str]:
    """Takes the words up to the next flag from the remaining arguments."""
    words = []
    while remaining and not remaining[0].startswith("-"):
        words.append(remaining.popleft())
    return words


def name_flags(names: list[object]) -> list[str]:
    """Returns the flags that give a model these names."""
    if not names or not all(isinstance(name, str) for name in names):
        raise UserError(f"--{SERVED_MODEL_NAME} takes a name, or a list of names")
    first, *others = names
    return [f"--{SERVED_MODEL_NAME}={first}", *(f"--served-model-aliases={name}" for name in others)]


class ServedNamesCommand(TyperCommand):
    """Accepts several names in the commands other than `serve`. These have no positional argument."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        remaining = deque(args)
        rewritten = []
        names: list[object] = []
        while remaining:
            word = remaining.popleft()
            spelling, equals, value = word.partition("=")
            if spelling != f"--{SERVED_MODEL_NAME}":
                rewritten.append(word)
            elif equals:
                names = [value]
            elif remaining and not remaining[0].startswith("--"):
                names = [remaining.popleft(), *pop_further_words(remaining)]
            else:
                raise UserError(f"{word} needs a value")
        return super().parse_args(ctx, [*name_flags(names), *rewritten] if names else rewritten)
