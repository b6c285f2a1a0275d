"""The table of `pdctl`'s commands. Each imports what is slow to load only when it runs, since the help loads all."""

from pkgutil import resolve_name
from typing import Annotated, NamedTuple

import typer


class _Command(NamedTuple):
    function: str
    parser: str | None = None  # a class that rewrites the arguments first


_ENGINE_PARSER = "pdctl.compat.objects:EngineCommand"
_COMMANDS = {
    "up": _Command("pdctl.launch:up", _ENGINE_PARSER),
    "serve": _Command("pdctl.launch:serve", "pdctl.compat.translate:ServeCommand"),
    "router": _Command("pdctl.launch:router"),
    "node": _Command("pdctl.launch:node", _ENGINE_PARSER),
    "status": _Command("pdctl.status:status"),
    "ui": _Command("pdctl.ui:ui"),
    "events": _Command("pdctl.events:events"),
    "scale": _Command("pdctl.scale:scale"),
    "autoscale": _Command("pdctl.scale:autoscale"),
    "role": _Command("pdctl.roles:role"),
    "drain": _Command("pdctl.roles:drain"),
    "doctor": _Command("pdctl.doctor:doctor"),
    "plan": _Command("pdctl.plan:plan"),
    "bench": _Command("pdctl.bench:bench"),
    "fit": _Command("pdctl.fit:fit", _ENGINE_PARSER),
    "chat": _Command("pdctl.chat:chat"),
    "run-batch": _Command("pdctl.batch.command:run_batch"),
    "warmup": _Command("pdctl.launch:warmup", _ENGINE_PARSER),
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
