"""Generates the Python stubs of the files in proto/. With --check, it fails if the committed ones are out of date."""

import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent


class Proto(NamedTuple):
    file: str
    package: str  # the folder that gets its stubs
    has_services: bool


PROTOS = [
    Proto("node.proto", "pdserve/common/wire", has_services=True),
    Proto("worker.proto", "pdserve/router/workers", has_services=True),
    Proto("sentencepiece.proto", "pdserve/common/hub", has_services=False),
]


def generate(proto: Proto) -> dict[Path, str]:
    """Returns the text of each stub by the path at which it belongs."""
    with tempfile.TemporaryDirectory() as folder:
        # Mapping proto/ onto the package's path makes the stubs import each other by their full names.
        command = ["protoc", f"-I{proto.package}={ROOT / 'proto'}", f"--python_out={folder}", f"--pyi_out={folder}"]
        if proto.has_services:
            command.append(f"--grpc_python_out={folder}")
        if protoc.main([*command, f"{proto.package}/{proto.file}"]):
            sys.exit(f"protoc failed on {proto.file}")
        return {ROOT / path.relative_to(folder): path.read_text() for path in Path(folder).rglob("*.py*")}


def main() -> None:
    for proto in PROTOS:
        for path, text in generate(proto).items():
            if "--check" not in sys.argv:
                path.write_text(text)
            elif not path.exists() or path.read_text() != text:
                sys.exit(f"{path.relative_to(ROOT)} is out of date: run `make stubs`")


if __name__ == "__main__":
    main()
