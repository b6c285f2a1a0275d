"""`pdctl doctor`: shows this machine's environment, and probes the KV transfer between each pair of nodes."""

import itertools
import platform
from typing import Annotated, Any

import typer

from pdserve.cli.client.admin import Admin, TransientError, with_admin
from pdserve.cli.terminal import print_table, printable

_PACKAGES = ("pdserve", "paddlepaddle", "paddlepaddle-gpu", "torch", "triton", "flashinfer-python", "grpcio")
_PROBE_TIMEOUT_S = 300
_GPU_PROBE_TOKENS = 4096
_CPU_PROBE_TOKENS = 256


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
        if admin.has_explicit_target:
            raise
        print(f"No pairs were checked: {error}")
        return
    if len(nodes) < 2:
        print(f"No pairs were checked: the cluster has {len(nodes)} of the two nodes that a pair takes.")
    failed = False
    for lender, borrower in itertools.permutations(nodes, 2):
        default_tokens = _GPU_PROBE_TOKENS if lender["gpus"] else _CPU_PROBE_TOKENS
        probe = {"lender": lender["id"], "borrower": borrower["id"], "tokens": tokens or default_tokens}
        result = admin.call("probe", probe, timeout_s=_PROBE_TIMEOUT_S)
        if "error" in result:
            failed = True
        pair = f"{lender['id']} ({lender['role']}) -> {borrower['id']} ({borrower['role']})"
        print(printable(f"{pair}: {_describe_probe(result)}"), flush=True)
    if failed:
        raise typer.Exit(1)


def _describe_probe(result: dict[str, Any]) -> str:
    if "error" in result:
        return f"FAILED: {result['error']}"
    size_bytes = result["size_bytes"]
    gb_per_s = size_bytes / result["duration_s"] / 1e9
    return f"{result['path']}, {gb_per_s:,.2f} GB/s over {size_bytes / 1e6:,.1f} MB"


def _environment() -> list[tuple[str, object]]:
    from importlib.metadata import distributions

    from kvtransfer import describe_environment
    from pdserve.common.settings import EngineSettings
    from pdserve.engine.backends.choice import choose_backend, count_gpus

    installed = {package.name.lower().replace("_", "-"): package.version for package in distributions() if package.name}
    return [
        ("system", f"{platform.platform()}, Python {platform.python_version()}"),
        *((name, installed[name]) for name in _PACKAGES if name in installed),
        ("NVIDIA GPUs", count_gpus()),
        ("backend", choose_backend(EngineSettings())),
        *describe_environment().items(),
    ]
