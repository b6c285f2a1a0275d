"""Typed access to config.json, whose errors name the key."""

import sys
from typing import Annotated, Any, NoReturn

import msgspec

from pdserve.common.errors import UserError

Count = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]


class Options:
    """A key that is missing or null takes the default, and is an error without one."""

    def __init__(self, raw: dict[str, Any], file: str = "config.json", path: str = "") -> None:
        self._raw = raw
        self._file = file
        self._path = path

    def within(self, name: str) -> "Options":
        """The keys of the object so named, which are none if it is missing."""
        return Options(self.read(name, dict[str, Any], {}), self._file, f"{self._path}{name}.")

    def read(self, name: str, kind: Any, default: Any = None) -> Any:
        try:
            return msgspec.convert(default if self._raw.get(name) is None else self._raw[name], kind)
        except msgspec.ValidationError as error:
            raise UserError(f"{self._file} has no valid {self._path}{name}: {error}") from error

    def optional(self, name: str, kind: Any) -> Any:
        return None if self._raw.get(name) is None else self.read(name, kind)

    def count(self, name: str, default: int | None = None) -> int:
        return int(self.read(name, Count, default))

    def index(self, name: str, default: int, *, least: int = 0) -> int:
        return int(self.read(name, Annotated[int, msgspec.Meta(ge=least)], default))

    def amount(self, name: str, default: float | None = None) -> float:
        return float(self.read(name, Positive, default))

    def switch(self, source: str | bool) -> bool:
        """A fixed value, or that of the key which `source` names."""
        return source if isinstance(source, bool) else bool(self.read(source, bool, False))

    def require(self, allowed: dict[str, tuple[Any, ...]]) -> None:
        """Refuses options that would change the result. `allowed` has the values under which they don't."""
        for name, values in allowed.items():
            if (value := self._raw.get(name)) is not None and value not in values:
                self.refuse(name)

    def refuse(self, name: str, advice: str = "") -> NoReturn:
        found = self._raw.get(name)
        value = f'the text "{found[:80]}"' if isinstance(found, str) and found.isdigit() else str(found)[:80]
        raise UserError(f"{self._file} sets {self._path}{name} to {value}, which is not supported{advice}")
