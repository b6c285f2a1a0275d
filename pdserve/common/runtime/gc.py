"""Holds Python's garbage collector off for a while."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def no_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def importing() -> Iterator[None]:
    """Wraps large imports. Their objects live as long as the process, so no collection need ever visit them."""
    with no_collection():
        yield
        gc.freeze()
