"""`pdctl status`."""

import json
from typing import Annotated, Any

import typer

from pdctl.admin import Admin, CaFile, Token, Url
from pdctl.table import print_table, printable

_HEADER = ("NODE", "ROLE", "STATE", "HOST", "DEVICE", "RUNNING", "WAITING", "KV BLOCKS", "KV RECEIVED", "PREFILLED")


def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    url: Url = None,
    token: Token = None,
    ca_file: CaFile = None,
) -> None:
    """Show the nodes, their roles and their load."""
    cluster = Admin(url, token, ca_file).call("status")
    if as_json:
        print(json.dumps(cluster, indent=2))
        return
    if not cluster["nodes"]:
        print("No node has registered.")
        return
    print_table([_HEADER, *map(_row, cluster["nodes"])])
    for node in cluster["nodes"]:
        if node["detail"]:
            print(printable(f"{node['id']} is {node['state']}: {node['detail']}"))
        if node["differences"]:
            print(printable(f"{node['id']} cannot share KV with the others: {', '.join(node['differences'])}"))


def _row(node: dict[str, Any]) -> list[object]:
    paths = ", ".join(sorted(set(node["paths"].values())))
    return [
        *(node[name] for name in ("id", "role", "state")),
        node["pod"] or node["host"],
        ", ".join(node["gpus"]) or "CPU",
        *(node["running"], node["waiting"]),
        f"{node['kv_blocks_in_use']}/{node['kv_blocks']}",
        f"{node['kv_bytes_received'] / 1e6:,.1f} MB" + (f" ({paths})" if paths else ""),
        f"{node['prompt_tokens_computed']:,} tokens",
    ]
