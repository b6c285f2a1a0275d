"""The optional head axis: a block is so many equal runs of bytes, and a read may take a range of them."""

from dataclasses import dataclass

from kvtransfer.card import Card
from kvtransfer.errors import TransferError


@dataclass(frozen=True)
class Span:
    """The bytes of each block that a read moves."""

    source_start: int
    target_start: int
    size_bytes: int

    @property
    def source(self) -> slice:
        return slice(self.source_start, self.source_start + self.size_bytes)

    @property
    def target(self) -> slice:
        return slice(self.target_start, self.target_start + self.size_bytes)


def check_heads(heads: int, block_bytes: int) -> None:
    if heads < 1 or block_bytes % (16 * heads):
        raise ValueError(f"{block_bytes} bytes do not divide into {heads} heads, each a multiple of 16 bytes")


def check_pairing(lender: Card, borrower: Card) -> None:
    if lender.block_bytes * borrower.heads != borrower.block_bytes * lender.heads:
        ours, theirs = (f"{card.block_bytes} bytes in {card.heads}" for card in (borrower, lender))
        raise TransferError(f"heads differ in size: a block has {ours} here, and {theirs} at {lender}")


def span_of(lender: Card, source_heads: range | None, borrower: Card, target_heads: range | None) -> Span:
    source = _within(source_heads, lender.heads, "source")
    target = _within(target_heads, borrower.heads, "target")
    if len(source) != len(target):
        raise TransferError(f"{len(source)} source heads do not pair with {len(target)} target heads")
    head_bytes = borrower.block_bytes // borrower.heads
    return Span(source.start * head_bytes, target.start * head_bytes, len(source) * head_bytes)


def _within(heads: range | None, count: int, side: str) -> range:
    if heads is None:
        return range(count)
    if not (isinstance(heads, range) and heads.step == 1 and 0 <= heads.start < heads.stop <= count):
        raise TransferError(f"{side}_heads must be a range of consecutive heads within 0..{count - 1}, not {heads!r}")
    return heads
