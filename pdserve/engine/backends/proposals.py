"""What a step asks of the prediction layer, in terms that every backend shares."""

from collections.abc import Iterator
from dataclasses import dataclass

from pdserve.common.sampling import Sampling
from pdserve.engine.step import ScheduledSequence, Step


@dataclass(frozen=True, slots=True)
class Proposal:
    """An item that wants drafts. Its first one starts from the row and the sample of its last right token."""

    item: ScheduledSequence
    sampling: Sampling
    first_row: int  # among the step's tokens: the one that gives its first sample
    first_sample: int

    @property
    def positions(self) -> range:
        """Those at which the layer may have to run. It starts at the one whose index is the number of right drafts."""
        return range(self.item.end - 1 - self.item.drafts, self.item.end - 1 + self.item.propose)

    @property
    def blocks(self) -> list[int]:
        return self.item.blocks


def proposals_of(step: Step) -> Iterator[Proposal]:
    rows = samples = 0
    for item in step:
        rows += len(item.tokens)
        if item.sampling and item.propose:
            yield Proposal(item, item.sampling, rows - 1 - item.drafts, samples)
        samples += len(item.sampled)


def following_tokens(step: Step) -> tuple[list[int], list[int]]:
    """The token after each of the step's, and the number of the sample that takes its place, or -1.

    A right draft equals its sample. What is written after a wrong one is written again before it is read.
    """
    tokens = list[int]()
    feeds = list[int]()
    samples = 0
    for item in step:
        count = len(item.sampled)
        tokens += [*item.tokens[1:], max(0, item.following)]
        feeds += [-1] * (len(item.tokens) - count) + list(range(samples, samples + count))
        samples += count
    return tokens, feeds
