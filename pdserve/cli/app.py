"""The table of `pdctl`'s commands.

`pdctl --help` imports every command's module, so a command imports its slow dependencies only when it runs.
"""

from pkgutil import resolve_name
from typing import Annotated, NamedTuple

import typer


class _Command(NamedTuple):
    function: str
    parser: str | None = None  # A `TyperCommand` class that rewrites the arguments before Typer parses them.


_MEMBER_PARSER = "pdserve.cli.compat.json_flags:MemberCommand"
_COMMANDS = {
    "up": _Command("pdserve.cli.commands.launch:up", _MEMBER_PARSER),
    "serve": _Command("pdserve.cli.commands.launch:serve", "pdserve.cli.compat.translate:ServeCommand"),
    "router": _Command("pdserve.cli.commands.launch:router", _MEMBER_PARSER),
    "node": _Command("pdserve.cli.commands.launch:node", _MEMBER_PARSER),
    "status": _Command("pdserve.cli.commands.status:status"),
    "ui": _Command("pdserve.cli.commands.status:ui"),
    "events": _Command("pdserve.cli.commands.status:events"),
    "scale": _Command("pdserve.cli.commands.scale:scale"),
    "autoscale": _Command("pdserve.cli.commands.scale:autoscale"),
    "role": _Command("pdserve.cli.commands.roles:role"),
    "drain": _Command("pdserve.cli.commands.roles:drain"),
    "doctor": _Command("pdserve.cli.commands.doctor:doctor"),
    "plan": _Command("pdserve.cli.commands.plan:plan"),
    "bench": _Command("pdserve.cli.commands.bench:bench"),
    "fit": _Command("pdserve.cli.commands.fit:fit", _MEMBER_PARSER),
    "chat": _Command("pdserve.cli.commands.chat:chat"),
    "complete": _Command("pdserve.cli.commands.chat:complete"),
    "tokenizer": _Command("pdserve.cli.commands.tokenizer:tokenizer"),
    "run-batch": _Command("pdserve.cli.commands.batch.command:run_batch"),
    "warmup": _Command("pdserve.cli.commands.launch:warmup", _MEMBER_PARSER),
}


def make_app(first_word: str | None = None) -> typer.Typer:
    """Builds the app. If `first_word` names a command, the others are left out, as Typer is slow to build options."""
    app = typer.Typer(
        callback=_global_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["--help", "-h"]},
    )
    names = [first_word] if first_word in _COMMANDS else list(_COMMANDS)
    for name in names:
        command = _COMMANDS[name]
        parser = resolve_name(command.parser) if command.parser else None
        register = app.command(name, cls=parser)
        register(resolve_name(command.function))
    return app


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"pdserve {version('pdserve')}")
        raise typer.Exit


def _global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run and manage a prefill/decode disaggregated LLM serving cluster."""
