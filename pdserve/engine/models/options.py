"""Typed access to the keys of config.json, with errors that name the key."""

import sys
from typing import Annotated, Any, NoReturn

import msgspec

from pdserve.common.errors import UserError

Count = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]


class Options:
    """A key that is missing or null takes its default. If it has no default, that is an error."""

    def __init__(self, raw: dict[str, Any], file: str = "config.json", path: str = "") -> None:
        self.raw = raw
        self._file = file
        self._path = path

    def within(self, name: str) -> "Options":
        """Returns the options of the nested object `name`, which are empty if it is missing."""
        return Options(self.read(name, dict[str, Any], {}), self._file, f"{self._path}{name}.")

    def read(self, name: str, kind: Any, default: Any = None) -> Any:
        value = self.raw.get(name)
        try:
            return msgspec.convert(default if value is None else value, kind)
        except msgspec.ValidationError as error:
            raise UserError(f"{self._file} has no valid {self._path}{name}: {error}") from error

    def optional(self, name: str, kind: Any) -> Any:
        return None if self.raw.get(name) is None else self.read(name, kind)

    def count(self, name: str, default: int | None = None) -> int:
        """Reads a positive integer."""
        return int(self.read(name, Count, default))

    def index(self, name: str, default: int, *, minimum: int = 0) -> int:
        """Reads an integer that is no less than `minimum`."""
        return int(self.read(name, Annotated[int, msgspec.Meta(ge=minimum)], default))

    def amount(self, name: str, default: float | None = None) -> float:
        """Reads a positive and finite number."""
        return float(self.read(name, Positive, default))

    def switch(self, source: str | bool) -> bool:
        """Returns `source` if it is a fixed value, and otherwise the value of the key that it names."""
        return source if isinstance(source, bool) else bool(self.read(source, bool, False))

    def require(self, allowed: dict[str, tuple[Any, ...]]) -> None:
        """Refuses keys that would change the result. `allowed` has the values under which they do not."""
        for name, values in allowed.items():
            value = self.raw.get(name)
            if value is not None and value not in values:
                self.refuse(name)

    def refuse(self, name: str, advice: str = "") -> NoReturn:
        found = self.raw.get(name)
        # A number in quotes would otherwise look like the number itself, which may well be supported.
        value = f'the text "{found[:80]}"' if isinstance(found, str) and found.isdigit() else str(found)[:80]
        raise UserError(f"{self._file} sets {self._path}{name} to {value}, which is not supported{advice}")
