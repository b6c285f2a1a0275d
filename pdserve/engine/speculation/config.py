"""Reads `--speculative-config`, which has vLLM's and FastDeploy's keys."""

import functools
import operator
from typing import Any

import msgspec

from pdserve.engine.speculation.base import Speculation, refusal
from pdserve.engine.speculation.mtp import Mtp
from pdserve.engine.speculation.ngram import Ngram

METHODS: tuple[type[Speculation], ...] = (Ngram, Mtp)


def read_speculation(text: str | None) -> Speculation | None:
    """Returns None if there is to be no drafting. A key whose value is null counts as absent."""
    if text is None:
        return None
    keys = {key: value for key, value in _read_object(text).items() if value is not None}
    if not keys:
        return None
    if keys.get("model") in ("ngram", "[ngram]"):  # vLLM takes the method's name under this key too.
        del keys["model"]
        keys.setdefault("method", "ngram")
    keys["method"] = _own_name(keys.get("method"))
    try:
        speculation: Speculation = msgspec.convert(keys, functools.reduce(operator.or_, METHODS))
    except msgspec.ValidationError as error:
        raise refusal(f"for the method {keys['method']}: {error}") from error
    return speculation


def _read_object(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise refusal(f'it must be a JSON object, such as {{"method": "ngram"}}: {error}') from error


def _own_name(given: object) -> str:
    """Returns our name for a method that may be given under an alias."""
    aliases_by_name = {str(method.__struct_config__.tag): method.aliases for method in METHODS}
    for name, aliases in aliases_by_name.items():
        if given == name or given in aliases:
            return name
    supported = " and ".join(aliases_by_name)
    if given is None:
        raise refusal(f"it needs a method; {supported} are supported, and a separate draft model is not")
    raise refusal(f"the method {given!r} is not supported; {supported} are")
