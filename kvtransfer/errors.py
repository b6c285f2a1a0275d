"""The ways in which a transfer fails."""


class TransferError(Exception):
    """Blocks could not be moved; the message names the cause."""


class StalledError(TransferError):
    """The other side made no progress for too long."""


class NotLentError(TransferError):
    """The lender does not lend these blocks, which says nothing against the path."""


def explain(error: BaseException) -> str:
    """One line on an error, with its type where it is not one of ours."""
    return str(error) if isinstance(error, TransferError) else f"{type(error).__name__}: {error}"
