"""Chooses the X-Request-Id of a response."""

import os
import re
from collections.abc import Iterable

REQUEST_ID_HEADER = b"x-request-id"

# The id goes into a log line whose fields are separated by spaces, so it may have only visible ASCII characters.
_USABLE_ID = re.compile(rb"[!-~]{1,128}")


def choose_request_id(headers: Iterable[tuple[bytes, bytes]]) -> str:
    """Returns the client's own id if it is usable, and otherwise a new one. A request never fails over its id."""
    for name, value in headers:
        if name == REQUEST_ID_HEADER and _USABLE_ID.fullmatch(value):
            return value.decode()
    return os.urandom(16).hex()
