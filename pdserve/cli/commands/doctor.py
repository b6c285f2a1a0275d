"""`pdctl doctor`: what this machine has, and the path that KV really takes between each pair of nodes."""

import itertools
import platform
from typing import Annotated

import typer

from pdserve.cli.admin import Admin, TransientError, with_admin
from pdserve.cli.terminal import print_table, printable

_PACKAGES = ("pdserve", "paddlepaddle", "paddlepaddle-gpu", "torch", "triton", "flashinfer-python", "grpcio")
_PROBE_TIMEOUT_S = 300


@with_admin
def doctor(
    admin: Admin,
    tokens: Annotated[
        int | None,
        typer.Option(
            min=1, help="The length of the prompt sent through each pair.", show_default="4096 on GPUs, else 256"
        ),
    ] = None,
) -> None:
    """Show this machine's environment and, for each pair of nodes, the path that KV takes and its rate."""
    print_table(_environment())
    print()
    try:
        nodes = admin.call("status")["nodes"]
    except TransientError as error:
        if admin.was_named:
            raise
        print(f"No pairs were checked: {error}")
        return
    if len(nodes) < 2:
        print(f"No pairs were checked: the cluster has {len(nodes)} of the two nodes that a pair takes.")
    failed = False
    for lender, borrower in itertools.permutations(nodes, 2):
        probe = {
            "lender": lender["id"],
            "borrower": borrower["id"],
            "tokens": tokens or (4096 if lender["gpus"] else 256),
        }
        result = admin.call("probe", probe, _PROBE_TIMEOUT_S)
        if "error" in result:
            failed = True
            outcome = f"FAILED: {result['error']}"
        else:
            size = result["size_bytes"]
            outcome = f"{result['path']}, {size / result['duration_s'] / 1e9:,.2f} GB/s over {size / 1e6:,.1f} MB"
        print(
            printable(f"{lender['id']} ({lender['role']}) -> {borrower['id']} ({borrower['role']}): {outcome}"),
            flush=True,
        )
    raise typer.Exit(int(failed))


def _environment() -> list[tuple[str, object]]:
    from importlib.metadata import distributions

    from kvtransfer import describe_environment
    from pdserve.common.settings import EngineSettings
    from pdserve.engine.backends.choice import choose_backend, count_gpus

    installed = {found.name.lower().replace("_", "-"): found.version for found in distributions() if found.name}
    return [
        ("system", f"{platform.platform()}, Python {platform.python_version()}"),
        *((name, installed[name]) for name in _PACKAGES if name in installed),
        ("NVIDIA GPUs", count_gpus()),
        ("backend", choose_backend(EngineSettings())),
        *describe_environment().items(),
    ]
