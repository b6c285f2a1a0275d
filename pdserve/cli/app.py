"""The table of `pdctl`'s commands. Each imports what is slow to load only when it runs, since the help loads all."""

from pkgutil import resolve_name
from typing import Annotated, NamedTuple

import typer


class _Command(NamedTuple):
    function: str
    parser: str | None = None  # a class that rewrites the arguments first


_ENGINE_PARSER = "pdserve.cli.compat.objects:EngineCommand"
_COMMANDS = {
    "up": _Command("pdserve.cli.commands.launch:up", _ENGINE_PARSER),
    "serve": _Command("pdserve.cli.commands.launch:serve", "pdserve.cli.compat.translate:ServeCommand"),
    "router": _Command("pdserve.cli.commands.launch:router"),
    "node": _Command("pdserve.cli.commands.launch:node", _ENGINE_PARSER),
    "status": _Command("pdserve.cli.commands.status:status"),
    "ui": _Command("pdserve.cli.commands.ui:ui"),
    "events": _Command("pdserve.cli.commands.events:events"),
    "scale": _Command("pdserve.cli.commands.scale:scale"),
    "autoscale": _Command("pdserve.cli.commands.scale:autoscale"),
    "role": _Command("pdserve.cli.commands.roles:role"),
    "drain": _Command("pdserve.cli.commands.roles:drain"),
    "doctor": _Command("pdserve.cli.commands.doctor:doctor"),
    "plan": _Command("pdserve.cli.commands.plan:plan"),
    "bench": _Command("pdserve.cli.commands.bench:bench"),
    "fit": _Command("pdserve.cli.commands.fit:fit", _ENGINE_PARSER),
    "chat": _Command("pdserve.cli.commands.chat:chat"),
    "run-batch": _Command("pdserve.cli.commands.batch.command:run_batch"),
    "warmup": _Command("pdserve.cli.commands.launch:warmup", _ENGINE_PARSER),
}


def make_app(first_word: str | None = None) -> typer.Typer:
    """If the word names a command, the app has only that one: Typer builds every option of every command it has."""
    app = typer.Typer(
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["--help", "-h"]},
    )
    for name, (function, parser) in _COMMANDS.items():
        if name == first_word or first_word not in _COMMANDS:
            app.command(name, cls=resolve_name(parser) if parser else None)(resolve_name(function))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"pdserve {version('pdserve')}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run and manage a prefill/decode disaggregated LLM serving cluster."""
