"""The interface of a transport: `Transport.serve` is the lender's half, and a `Link` is the borrower's half."""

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
class TransportContext:
    """What an agent gives its transports."""

    pool: Pool
    loans: Loans
    host: str  # the address that the agent listens on


class Link(ABC):
    """A borrower's connection to one lender's pool. One thread at a time uses it. It lasts as long as its channel."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel

    @abstractmethod
    def read(self, key: bytes, source: Sequence[int], target: Sequence[int], span: Span) -> float:
        """Copies a span of each block, and returns the seconds that it took. The arguments are already checked.

        It must give up after `STALL_S` without progress. After any error but `NotLentError`, the agent calls `close`.
        """

    def close(self) -> None:
        """Once this returns, nothing started by this link writes to the pool."""
        self.channel.close()


class Transport(ABC):
    path: ClassVar[str]  # its name in cards, logs and results
    protocol: ClassVar[str]  # the name by which a user allows it
    local: ClassVar[bool] = False  # whether its channel is a Unix socket
    by_default: ClassVar[bool] = True  # whether it is used when the user names no protocols

    @abstractmethod
    def __init__(self, context: TransportContext) -> None:
        """Raises an error that says why, if this machine or this pool cannot use the transport."""

    @classmethod
    @abstractmethod
    def describe(cls) -> str:
        """Says in one line what this machine has or lacks. The line starts with "available" or "unavailable"."""

    @abstractmethod
    def serve(self, channel: Channel) -> None:
        """Serves a borrower that has proved that it knows the token, until the borrower leaves."""

    @abstractmethod
    def open(self, channel: Channel, lender: Card) -> Link:
        """Runs on the borrower, while `serve` runs at the other end of the channel."""

    def close(self) -> None:  # noqa: B027 (a transport need not own anything)
        """The agent calls this once no link is open and no borrower is being served."""
