"""Spaces out the tries at something that keeps failing."""

_IMMEDIATE_TRIES = 2  # One node's failure is the usual cause, and another node can take over at once.
_FIRST_DELAY_S = 0.1
_MAX_DELAY_S = 2.0
_MAX_DOUBLINGS = 16


def delay_s(failures: int) -> float:
    """How long to wait after this many failures in a row."""
    if failures <= _IMMEDIATE_TRIES:
        return 0.0
    doublings = min(failures - _IMMEDIATE_TRIES - 1, _MAX_DOUBLINGS)
    return min(_MAX_DELAY_S, _FIRST_DELAY_S * 2.0**doublings)
