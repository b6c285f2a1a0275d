"""What a step asks of the MTP layer, in terms that every backend shares."""

from dataclasses import dataclass

from pdserve.common.sampling import Sampling
from pdserve.engine.step import ScheduledSequence, Step

# The MTP layer's output at a position predicts the token this many positions later.
DRAFT_DISTANCE = 2


@dataclass(frozen=True, slots=True)
class Proposal:
    """A sequence that wants drafts. They start from the hidden state and the sample of its last accepted token."""

    item: ScheduledSequence
    sampling: Sampling
    index: int  # Among the step's sequences.
    first_row: int  # Among the step's tokens, the one that gives its first sample.
    first_sample: int  # Among the step's samples.

    @property
    def positions(self) -> range:
        """The positions at which the layer may have to run. If n drafts are accepted, it starts at index n."""
        last_position = self.item.end - 1
        return range(last_position - self.item.drafts, last_position + self.item.propose)


def proposals_of(step: Step) -> list[Proposal]:
    proposals = []
    num_rows = 0
    num_samples = 0
    for index, item in enumerate(step):
        num_rows += len(item.tokens)
        if item.sampling and item.propose:
            first_row = num_rows - 1 - item.drafts
            proposals.append(Proposal(item, item.sampling, index=index, first_row=first_row, first_sample=num_samples))
        num_samples += len(item.sampled)
    return proposals


def next_tokens(step: Step) -> tuple[list[int], list[int]]:
    """Returns the token after each of the step's tokens, and the number of the sample that replaces it, or -1.

    An accepted draft equals its sample. The KV that follows a rejected draft is written again before it is read.
    """
    tokens: list[int] = []
    feeds: list[int] = []
    first_sample = 0
    for item in step:
        num_samples = len(item.sampled)
        tokens += item.tokens[1:]
        tokens.append(max(0, item.following))
        feeds += [-1] * (len(item.tokens) - num_samples)
        feeds += range(first_sample, first_sample + num_samples)
        first_sample += num_samples
    return tokens, feeds
