"""The optional head axis: a block consists of equal runs of bytes, its heads, and a read may take some of them."""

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
    """Two pools can exchange blocks if their heads have the same size."""
    if lender.block_bytes * borrower.heads != borrower.block_bytes * lender.heads:
        raise TransferError(
            f"heads differ in size: a block has {borrower.block_bytes} bytes in {borrower.heads} here, "
            f"and {lender.block_bytes} bytes in {lender.heads} at {lender}"
        )


def span_of(lender: Card, source_heads: range | None, borrower: Card, target_heads: range | None) -> Span:
    source = _checked_heads(source_heads, lender.heads, "source")
    target = _checked_heads(target_heads, borrower.heads, "target")
    if len(source) != len(target):
        raise TransferError(f"{len(source)} source heads do not pair with {len(target)} target heads")
    head_bytes = borrower.block_bytes // borrower.heads
    return Span(
        source_start=source.start * head_bytes,
        target_start=target.start * head_bytes,
        size_bytes=len(source) * head_bytes,
    )


def _checked_heads(heads: range | None, num_heads: int, side: str) -> range:
    """Returns the heads that were asked for, or all of them for None."""
    if heads is None:
        return range(num_heads)
    if not (isinstance(heads, range) and heads.step == 1 and 0 <= heads.start < heads.stop <= num_heads):
        raise TransferError(
            f"{side}_heads must be a range of consecutive heads within 0..{num_heads - 1}, not {heads!r}"
        )
    return heads
