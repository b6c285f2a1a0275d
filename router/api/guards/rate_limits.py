"""The 429 errors of an API key's rate limits."""

import math

from pdserve.router.accounts.limits import MINUTE_S
from pdserve.router.accounts.meter import MAX_DEBT_S, TokenMeter
from pdserve.router.api.errors import ApiError

# A key's streams are slowed down to its limit, and clients commonly give up on a request after ten minutes.
_MAX_REQUEST_MINUTES = 10


def over_limit(*, key_name: str, kind: str, limit: int, wait_s: float) -> ApiError:
    wait_ms = max(1, math.ceil(wait_s * 1000))
    which_key = f"the key {key_name!r}" if key_name else "this key"
    message = f"Rate limit reached: {which_key} has {limit} {kind} a minute. Try again in {wait_ms / 1000}s."
    headers = {"retry-after": str(math.ceil(wait_ms / 1000)), "retry-after-ms": str(wait_ms)}
    return ApiError(429, message, kind=kind, code="rate_limit_exceeded", headers=headers)


def check_affordable(meter: TokenMeter, *, prompt_tokens: int, num_choices: int, max_tokens: int | None) -> None:
    """Raises a 429 if the key cannot pay for the request, now or ever.

    `max_tokens` is the value that the client gave. A single choice is never refused because of it, since most answers
    end far sooner.
    """
    max_prompt_tokens = int(meter.per_minute * MAX_DEBT_S / MINUTE_S)
    if prompt_tokens > max_prompt_tokens:
        raise _too_large(meter, f"the prompt has {prompt_tokens} tokens, and may have {max_prompt_tokens}")
    max_answer_tokens = meter.per_minute * _MAX_REQUEST_MINUTES
    if num_choices > 1 and max_tokens and num_choices * max_tokens > max_answer_tokens:
        raise _too_large(meter, f"{num_choices} choices of {max_tokens} tokens each are more than {max_answer_tokens}")
    if wait_s := meter.wait_s(prompt_tokens):
        raise over_limit(key_name="", kind="tokens", limit=meter.per_minute, wait_s=wait_s)


def _too_large(meter: TokenMeter, problem: str) -> ApiError:
    message = f"Request too large for this key's {meter.per_minute} tokens a minute: {problem}."
    return ApiError(429, message, kind="tokens", code="rate_limit_exceeded", headers={"x-should-retry": "false"})
