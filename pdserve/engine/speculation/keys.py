"""The error for a `--speculative-config` that cannot be used."""

from pdserve.common.errors import UserError


def refusal(reason: str) -> UserError:
    return UserError(f"--speculative-config: {reason}")
