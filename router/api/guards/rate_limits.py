"""The 429s of a key's limits."""

import math

from pdserve.router.accounts.limits import MINUTE_S
from pdserve.router.accounts.meter import MAX_DEBT_S, TokenMeter
from pdserve.router.api.errors import ApiError

# A key's streams are slowed to its limit. Clients commonly give a request ten minutes.
_MAX_ASKED_MINUTES = 10


def over_limit(key_name: str, kind: str, limit: int, wait_s: float) -> ApiError:
    wait_ms = max(1, math.ceil(wait_s * 1000))
    whose = f"the key {key_name!r}" if key_name else "this key"
    message = f"Rate limit reached: {whose} has {limit} {kind} a minute. Try again in {wait_ms / 1000}s."
    retry = {"retry-after": str(math.ceil(wait_ms / 1000)), "retry-after-ms": str(wait_ms)}
    return ApiError(429, message, kind=kind, code="rate_limit_exceeded", headers=retry)


def check_affordable(meter: TokenMeter, prompt_tokens: int, choices: int, max_tokens: int | None) -> None:
    """`max_tokens` is the client's own. A single choice is never refused for it, since most end far sooner."""
    max_prompt_tokens = int(meter.per_minute * MAX_DEBT_S / MINUTE_S)
    if prompt_tokens > max_prompt_tokens:
        raise _too_large(meter, f"the prompt has {prompt_tokens} tokens, and may have {max_prompt_tokens}")
    max_asked = meter.per_minute * _MAX_ASKED_MINUTES
    if choices > 1 and max_tokens and choices * max_tokens > max_asked:
        raise _too_large(meter, f"{choices} choices of {max_tokens} tokens each are more than {max_asked}")
    if wait_s := meter.wait_s(prompt_tokens):
        raise over_limit("", "tokens", meter.per_minute, wait_s)


def _too_large(meter: TokenMeter, problem: str) -> ApiError:
    message = f"Request too large for this key's {meter.per_minute} tokens a minute: {problem}."
    return ApiError(429, message, kind="tokens", code="rate_limit_exceeded", headers={"x-should-retry": "false"})
