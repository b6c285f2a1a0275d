"""The limits on what a connection may hold, and for how long."""

import time
from collections.abc import Callable
from dataclasses import dataclass

MAX_HEAD_BYTES = 2**15  # A request's head is its request line and its headers.
MAX_HEADERS = 256
# The body limit of every route but the model's. Those routes read their body before they check a token.
MAX_OTHER_BODY_BYTES = 2**16
MIN_BYTES_PER_S = 2**14  # How fast a request must arrive once it has taken `max_silence_s`.


@dataclass(frozen=True, kw_only=True)
class HttpLimits:
    # How long a client may send nothing, within a request and before the first request of a connection.
    max_silence_s: float = 20.0
    # How often connections are checked against their deadlines, and the clock that the deadlines are on.
    sweep_interval_s: float = 1.0
    clock: Callable[[], float] = time.monotonic
    # The memory of all connections together that have no admitted request.
    max_unadmitted_bytes: int = 2**26
    # What a request to any route but the model's costs until it is answered, beyond its connection and its body.
    bytes_per_other_request: int = 0
    # After the drain timeout, clients have this long to read the error that ends their response.
    final_error_timeout_s: float = 1.0
    # After that their connections are cut, and the handlers have this long to return.
    handler_exit_timeout_s: float = 2.0
