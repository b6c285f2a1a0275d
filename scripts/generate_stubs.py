"""Generates pdserve/common/wire/ from proto/. With --check, fails if the committed stubs are out of date instead."""

import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = "pdserve/common/wire"


def generate() -> dict[Path, str]:
    with tempfile.TemporaryDirectory() as out:
        outputs = [f"--{kind}_out={out}" for kind in ("python", "pyi", "grpc_python")]
        # Mapping proto/ onto the package's path makes the stubs import each other by their full names.
        if protoc.main(["protoc", f"-I{PACKAGE}={ROOT / 'proto'}", *outputs, f"{PACKAGE}/node.proto"]):
            sys.exit("protoc failed")
        return {ROOT / path.relative_to(out): path.read_text() for path in Path(out).rglob("*.py*")}


def main() -> None:
    for path, text in generate().items():
        if "--check" not in sys.argv:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            sys.exit(f"{path.relative_to(ROOT)} is out of date: run `make stubs`")


if __name__ == "__main__":
    main()
