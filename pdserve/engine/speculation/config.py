"""Reads `--speculative-config`, which has vLLM's and FastDeploy's keys."""

from pdserve.engine.speculation.base import Speculation
from pdserve.engine.speculation.keys import Keys, refusal
from pdserve.engine.speculation.mtp import Mtp
from pdserve.engine.speculation.ngram import Ngram

METHODS: tuple[type[Speculation], ...] = (Ngram, Mtp)

# Above this, guessing for every sequence takes the host too much of a step.
_DEFAULT_MAX_BATCH = 128


def read_speculation(text: str | None) -> Speculation | None:
    """None if there is to be no drafting."""
    if text is None or not (keys := Keys(text)).left:
        return None
    if keys.left.get("model") in ("ngram", "[ngram]"):  # vLLM's older way to name the method
        del keys.left["model"]
        keys.left.setdefault("method", "ngram")
    name = keys.text("method")
    supported = " and ".join(kind.method for kind in METHODS)
    if name is None:
        raise refusal(f"it needs a method; {supported} are supported, and a separate draft model is not")
    kind = next((kind for kind in METHODS if name in (kind.method, *kind.aliases)), None)
    if kind is None:
        raise refusal(f"the method {name!r} is not supported; {supported} are")
    speculation = kind.read(keys, keys.number("disable_by_batch_size", most=4096) or _DEFAULT_MAX_BATCH)
    if keys.left:
        unknown = ", ".join(map(repr, keys.left))
        raise refusal(f"{kind.method} does not support {unknown}; its keys are {', '.join(keys.known)}")
    return speculation
