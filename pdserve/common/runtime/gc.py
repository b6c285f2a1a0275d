"""Holds Python's garbage collector off for a while."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def no_collection() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@contextmanager
def importing() -> Iterator[None]:
    """For large imports. What they make lives as long as the process, so no collection need ever walk it."""
    with no_collection():
        yield
        gc.freeze()
