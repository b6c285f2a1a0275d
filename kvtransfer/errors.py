"""The ways in which a transfer fails."""


class TransferError(Exception):
    """Blocks could not be moved; the message names the cause."""


class StalledError(TransferError):
    """The other side made no progress for too long."""


class NotLentError(TransferError):
    """The lender does not lend these blocks. The path itself is working."""


def explain(error: BaseException) -> str:
    """Describes an error in one line, which names its type unless it is one of ours."""
    return str(error) if isinstance(error, TransferError) else f"{type(error).__name__}: {error}"
