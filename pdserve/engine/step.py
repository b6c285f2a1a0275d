"""The description of one step: all that a backend learns from the scheduler. Plain data, so it can be sent."""

import msgspec

from pdserve.common.sampling import Logprobs, Sampling
from pdserve.common.steptime import Work, chunk_pairs

MAX_DRAFTS = 256  # in a step, so that a backend can bound its samples


class Scoring(msgspec.Struct, array_like=True, gc=False):
    """Asks for the logprobs of prompt tokens."""

    tokens: list[int]  # those from the item's position `start` + 1 on
    top: int


class ScheduledSequence(msgspec.Struct, array_like=True, gc=False):
    """The part of one sequence that a step computes."""

    sequence: int
    start: int  # the position of tokens[0]
    tokens: list[int]
    # The sequence's block table. It is the scheduler's own list and not a copy, so it may reach past `end`, and may
    # grow while the step runs. It covers the positions below `end + propose - 1` too.
    blocks: list[int]
    sampling: Sampling | None = None  # set if the token at `end` is wanted
    feed: int = -1  # if not -1, tokens[0] is still on the device: this sample of the step before
    seal: bool = False  # the last block is about to be lent, so its unused slots must be wiped
    scoring: Scoring | None = None
    drafts: int = 0  # so many of the last tokens are guesses, and the token at each one's position is sampled too
    # For a model's prediction layer, whose KV at a position depends on the token after it:
    following: int = -1  # the token at `end`, unless it is sampled
    propose: int = 0  # how many drafts the outcome should bring
    # Steps that give the same id give the same block table, which only ever grows. So a backend need copy only what
    # was added since it last saw the id. An id of 0 promises nothing.
    table_id: int = 0

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def sampled(self) -> range:
        """The positions of its samples."""
        return range(self.end - self.drafts, self.end + 1) if self.sampling else range(0)

    def accepted(self, samples: list[int]) -> int:
        """How many drafts are right, given its samples: all before the first that differs from its position's."""
        pairs = zip(self.tokens[len(self.tokens) - self.drafts :], samples, strict=False)
        return next((index for index, (draft, sample) in enumerate(pairs) if draft != sample), self.drafts)


# Items of a single token come first, then those with drafts, then chunks. The samples are in the items' order.
Step = list[ScheduledSequence]
Shape = list[tuple[int, int]]  # of a step: each item's start, and its number of tokens


def work_of_shape(shape: Shape) -> Work:
    tokens = keys = 0
    pairs = 0.0
    for start, count in shape:
        tokens += count
        keys += start + count
        if count > 1:
            pairs += chunk_pairs(start, count)
    return Work(tokens, keys, pairs, len(shape))


def work_of(step: Step) -> Work:
    return work_of_shape([(item.start, len(item.tokens)) for item in step])


class StepOutput(msgspec.Struct):
    tokens: list[int]  # the step's samples; those after a wrong draft are arbitrary
    logprobs: dict[int, Logprobs] = {}  # by the sample's number, of those that ask for them
    prompt_logprobs: dict[int, list[Logprobs]] = {}  # by sequence, for each `Scoring`
    drafts: dict[int, list[int]] = {}  # by sequence, for each `propose`: they follow the last sample that counts


def sampled_rows(step: Step) -> list[int]:
    """Where the tokens whose successors are scored or sampled lie among all of the step's tokens."""
    rows = list[int]()
    first = 0
    for item in step:
        if item.scoring:
            rows += range(first, first + len(item.scoring.tokens))
        first += len(item.tokens)
        if item.sampling:
            rows += range(first - 1 - item.drafts, first)
    return rows


def count_samples(step: Step) -> int:
    return sum(1 + item.drafts for item in step if item.sampling)


def count_decodes(step: Step) -> int:
    """How many items of a single token the step starts with."""
    return next((index for index, item in enumerate(step) if len(item.tokens) > 1), len(step))
