"""The `pdctl` command. Each command imports what is slow to load only when it runs."""

import sys
from typing import Annotated

import typer

from pdcluster.errors import UserError
from pdctl import doctor, events, fit, launch, roles, scale, status
from pdctl.batch.command import run_batch
from pdctl.bench import bench
from pdctl.chat import chat
from pdctl.compat.objects import EngineCommand
from pdctl.compat.translate import ServeCommand
from pdctl.plan import plan
from pdctl.ui import ui

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
_PARSERS = {launch.serve: ServeCommand, **dict.fromkeys((launch.up, launch.node, launch.warmup), EngineCommand)}

for command in (
    *(launch.up, launch.serve, launch.router, launch.node),
    *(status.status, ui, events.events, scale.scale, scale.autoscale, roles.role, roles.drain, doctor.doctor),
    *(plan, bench, fit.fit, chat, run_batch, launch.warmup),
):
    app.command(cls=_PARSERS.get(command))(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"pdserve {version('pdserve')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run and manage a prefill/decode disaggregated LLM serving cluster."""


def main() -> None:
    try:
        app(prog_name="pdctl")
    except UserError as error:
        sys.exit(f"error: {error}")
