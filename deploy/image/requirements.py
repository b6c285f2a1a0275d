"""Prints the requirements in ./pyproject.toml, so that an image can install them before it has the code."""

import argparse
import re
import tomllib
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", nargs="*")
    parser.add_argument("--without", metavar="PACKAGE")
    arguments = parser.parse_args()
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    optional = [line for extra in arguments.extras for line in project["optional-dependencies"][extra]]
    for line in project["dependencies"] + optional:
        package = re.split(r"[^\w.-]", line)[0]
        if package != arguments.without:
            print(line)


if __name__ == "__main__":
    main()
