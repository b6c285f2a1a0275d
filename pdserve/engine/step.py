"""The description of one step: all that a backend learns from the scheduler. It is plain data, so it can be sent."""

import msgspec

from pdserve.common.media import MediaSpan, Pixels
from pdserve.common.sampling import Logprobs, Sampling
from pdserve.common.steptime import FULL_ATTENTION, Work, WorkCounter

MAX_DRAFTS = 256  # The most draft tokens in a step. It lets a backend bound its number of samples.


class Scoring(msgspec.Struct, array_like=True, gc=False):
    """Asks for the logprobs of prompt tokens."""

    tokens: list[int]  # The tokens to score, from the position `ScheduledSequence.start` + 1 on.
    top: int  # How many of the likeliest tokens to list at each position.


class MediaUse(msgspec.Struct, array_like=True, gc=False):
    """A media item of which a step computes some tokens. A backend keeps each item's embeddings until it is told."""

    key: bytes  # The embeddings are kept under this.
    span: MediaSpan
    pixels: Pixels | None = None  # If these are given, the step encodes them before it uses the embeddings.
    evicted: list[bytes] = []  # Before that, it drops these embeddings. No item of this step or a later one uses them.


class ScheduledSequence(msgspec.Struct, array_like=True, gc=False):
    """The part of one sequence that a step computes."""

    sequence: int
    start: int  # The position of tokens[0].
    tokens: list[int]
    # The block table of full attention. It is the scheduler's own list and not a copy, so it may reach past `end`,
    # and may grow while the step runs. It covers the positions below `end + propose - 1` too.
    blocks: list[int]
    sampling: Sampling | None = None  # This is set if the token at position `end` is wanted.
    # Unless this is -1, tokens[0] is a placeholder for the previous step's sample of this number, still on the device.
    feed: int = -1
    seal: bool = False  # The last block is about to be lent, so its unused slots must be wiped.
    scoring: Scoring | None = None
    drafts: int = 0  # How many trailing tokens are drafts. A token is sampled at each draft's position too.
    # The token at position `end`, unless that is sampled. An MTP layer's KV at a position depends on the next token.
    following: int = -1
    propose: int = 0  # How many drafts the MTP layer should propose.
    # Steps that give the same id give the same block table, which only ever grows. So a backend need copy only what
    # was added since it last saw the id. An id of 0 promises nothing.
    table_id: int = 0
    # The table of the windowed layers, which is like `blocks` but has `CacheShape.window_blocks` entries for each page.
    # Those of pages that lie wholly behind the window of position `start` name blocks that must not be read.
    window_blocks: list[int] = []
    # Each state is given as its blocks, packed as int32. The state at `start` is empty at position 0, for all zeros.
    state_in: bytes = b""
    # The states after each of the last 1 + `drafts` tokens. The first may be written over `state_in`.
    states_out: list[bytes] = []
    media: list[MediaUse] = []  # The items that have tokens between `start` and `end`, in order.
    # With M-RoPE, text before the first of those has its position plus this on each axis. `MediaSpan` has the rest.
    rope_shift: int = 0
    prompt_len: int | None = None  # The tokens from this position on were generated. None says that none was.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def sampled(self) -> range:
        """The positions at which a token is sampled."""
        return range(self.end - self.drafts, self.end + 1) if self.sampling else range(0)

    @property
    def draft_tokens(self) -> list[int]:
        return self.tokens[len(self.tokens) - self.drafts :]

    def accepted(self, samples: list[int]) -> int:
        """Counts the drafts before the first one that differs from the token sampled at its position."""
        for index, (draft, sample) in enumerate(zip(self.draft_tokens, samples, strict=False)):
            if draft != sample:
                return index
        return self.drafts


# Sequences with a single token come first, then those with drafts, and then chunks. Samples are in the same order.
Step = list[ScheduledSequence]
# For each sequence of a step, its start and its number of tokens.
Shape = list[tuple[int, int]]


class StepOutput(msgspec.Struct):
    tokens: list[int]  # The step's samples. Those after a wrong draft are arbitrary.
    logprobs: dict[int, Logprobs] = {}  # By the sample's number, for the samples that ask for them.
    prompt_logprobs: dict[int, list[Logprobs]] = {}  # By sequence, for each `Scoring`.
    drafts: dict[int, list[int]] = {}  # By sequence, for each `propose`. They follow its last accepted sample.


def work_of_shape(shape: Shape, counter: WorkCounter = FULL_ATTENTION) -> Work:
    tokens = 0
    keys = 0
    pairs = 0.0
    for start, count in shape:
        tokens += count
        keys += counter.keys(start, count)
        if count > 1:
            pairs += counter.pairs(start, count)
    return Work(tokens=tokens, keys=keys, pairs=pairs, sequences=len(shape))


def work_of(step: Step, counter: WorkCounter = FULL_ATTENTION) -> Work:
    return work_of_shape([(item.start, len(item.tokens)) for item in step], counter)


def sampled_rows(step: Step) -> list[int]:
    """Returns the indices, among all of the step's tokens, of those whose logits are scored or sampled from."""
    rows: list[int] = []
    first_row = 0
    for item in step:
        end_row = first_row + len(item.tokens)
        if item.scoring:
            rows += range(first_row, first_row + len(item.scoring.tokens))
        if item.sampling:
            rows += range(end_row - 1 - item.drafts, end_row)
        first_row = end_row
    return rows


def count_samples(step: Step) -> int:
    return sum(1 + item.drafts for item in step if item.sampling)


def count_decodes(step: Step) -> int:
    """Counts the sequences with a single token at the start of the step."""
    return next((index for index, item in enumerate(step) if len(item.tokens) > 1), len(step))
