"""What a transport provides: the lender's half as `serve`, and the borrower's half as a `Link`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from kvtransfer.card import Card
from kvtransfer.channel import Channel
from kvtransfer.heads import Span
from kvtransfer.loans import Loans
from kvtransfer.pool import Pool


@dataclass(frozen=True)
class Lending:
    """What an agent gives its transports."""

    pool: Pool
    loans: Loans
    host: str  # the address that the agent listens on


class Link(ABC):
    """A borrower's way to one lender's pool, used by one thread at a time. It lasts as long as its channel."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel

    @abstractmethod
    def read(self, key: bytes, source: Sequence[int], target: Sequence[int], span: Span) -> float:
        """Moves a span of each block, all of it already checked, and returns the seconds that it took.

        Gives up after `STALL_S` without progress. Any error but `NotLentError` is followed by `close`.
        """

    def close(self) -> None:
        """Once this returns, nothing started by this link writes to the pool."""
        self.channel.close()


class Transport(ABC):
    path: ClassVar[str]  # its name in cards, logs and results
    protocol: ClassVar[str]  # the name by which a user allows it
    local: ClassVar[bool] = False  # whether its channel is a Unix socket
    by_default: ClassVar[bool] = True

    @abstractmethod
    def __init__(self, lending: Lending) -> None:
        """Raises, saying why, if this machine or this pool cannot use the transport."""

    @classmethod
    @abstractmethod
    def describe(cls) -> str:
        """A line on what this machine has or lacks, starting with "available" or "unavailable"."""

    @abstractmethod
    def serve(self, channel: Channel) -> None:
        """Attends to a borrower that has proved the token, until it leaves."""

    @abstractmethod
    def open(self, channel: Channel, lender: Card) -> Link:
        """The borrower's answer to `serve`."""

    def close(self) -> None:  # noqa: B027 (a transport need not own anything)
        """Called once no link is open and no borrower is served."""
