"""Writes docs/reference/settings.md from the settings' declarations."""

from dataclasses import Field, fields
from pathlib import Path

from pdserve.common import settings

PAGE = Path(__file__).resolve().parent.parent / "docs" / "reference" / "settings.md"

INTRODUCTION = """\
# Settings

<!-- Generated from pdserve/common/settings.py by `make stubs`. -->

Each flag can also be given as a variable: `--max-model-len` is `PDCTL_MAX_MODEL_LEN`. A flag wins, and a blank
variable counts as unset. A blank key, token, login, `--redis` or TLS file is an error, whether it is a flag, a variable
or a line of `--config`. Give secrets as variables, since other users can read a command line.
`pdctl up` and `pdctl serve` take every flag here.
"""
GROUPS = {
    "Model (`router`, `node`, `warmup`)": settings.ModelSettings,
    "Router (`router`)": settings.RouterSettings,
    "Engine (`node`, `warmup`)": settings.EngineSettings,
    "Node (`node`, where `--host` and `--port` are short forms)": settings.NodeSettings,
    "Cluster (`router`, `node`)": settings.ClusterSettings,
}


def render_row(field: Field) -> str:
    name = settings.flag(field.name)
    default = "" if field.default is None else str(field.default)
    if isinstance(field.default, bool):
        name = f"--[no-]{name.removeprefix('--')}"
        default = "on" if field.default else "off"
    meaning = field.metadata["help"]
    if choices := field.metadata["choices"]:
        meaning = f"One of {', '.join(choices)}. {meaning}"
    return f"| `{name}` | {default} | {meaning} |"


def render() -> str:
    lines = [INTRODUCTION]
    for title, group in GROUPS.items():
        lines += [f"## {title}\n", "| flag | default | meaning |", "|---|---|---|"]
        lines += [render_row(field) for field in fields(group) if not field.metadata["internal"]]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render())
