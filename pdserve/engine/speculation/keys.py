"""The keys of `--speculative-config`, taken one by one, so that those which nobody took can be named."""

import json
from typing import Any

from pdserve.common.errors import UserError


def refusal(reason: str) -> UserError:
    return UserError(f"--speculative-config: {reason}")


class Keys:
    """A key whose value is null counts as absent."""

    def __init__(self, text: str) -> None:
        try:
            given = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise refusal(f"it is not JSON: {error}") from error
        if not isinstance(given, dict):
            raise refusal('it must be a JSON object, such as {"method": "ngram"}')
        self.left: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
        self.known: list[str] = []

    def text(self, name: str) -> str | None:
        self.known.append(name)
        value = self.left.pop(name, None)
        if value is not None and not (isinstance(value, str) and value):
            raise refusal(f"{name} must be a string that is not empty, not {json.dumps(value)}")
        return value

    def number(self, *names: str, most: int) -> int | None:
        """From 1 to `most`, under any of its names."""
        self.known += names
        given: dict[str, int] = {name: self.left.pop(name) for name in names if name in self.left}
        for name, value in given.items():
            if type(value) is not int or not 1 <= value <= most:
                raise refusal(f"{name} must be a whole number from 1 to {most}, not {json.dumps(value)}")
        if len(set(given.values())) > 1:
            raise refusal(f"{' and '.join(given)} mean the same here, and must not differ")
        return next(iter(given.values()), None)
