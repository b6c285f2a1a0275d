"""Reads the YAML files that users write."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from pdserve.common.errors import UserError


class _RepeatedKeyError(yaml.MarkedYAMLError):
    pass


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for name, _value in node.value:
            if str(name.value) in seen:  # PyYAML would keep the last, and say nothing.
                raise _RepeatedKeyError(problem_mark=name.start_mark)
            seen.add(str(name.value))
        return super().construct_mapping(node, deep)


for _kind in ("bool", "int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda loader, node: node.value)


def read_yaml(path: str) -> Any:
    """Reads a file whose scalars all stay text, so that a key of 0123 or a revision of 1.10 is not changed.

    Errors give the place but never quote the file, which may hold secrets.
    """
    try:
        return yaml.load(Path(path).expanduser().read_bytes(), _Loader)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}" if mark else "its start"
        problem = "repeats a name" if isinstance(error, _RepeatedKeyError) else "is not valid YAML"
        hint = "; indent with spaces, not tabs" if "'\\t'" in (error.problem or "") else ""
        raise UserError(f"{path} {problem} at {place}{hint}") from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not text in UTF-8 or UTF-16") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply") from None
