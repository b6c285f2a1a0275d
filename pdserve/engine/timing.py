"""Times dummy steps: a few for the first step-time model when an engine starts, and many for `pdctl fit`."""

import statistics
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from itertools import pairwise

from pdserve.common.sampling import Sampling
from pdserve.common.steptime import FULL_ATTENTION, StepTime, WorkCounter
from pdserve.engine.backends.base import Backend
from pdserve.engine.cache.dummy import DummyBlocks
from pdserve.engine.speculation.base import Speculation
from pdserve.engine.step import ScheduledSequence, Shape, Step, StepOutput

# Attention kernels are this much slower than matrix products, for the same arithmetic.
ATTENTION_HANDICAP = 1.4
# Attention is timed with a chunk that starts this many chunks into its prompt. Earlier, it is too cheap to time.
_MIN_DEPTH = 3
_MAX_DEPTH = 15


class StepTimer:
    """Times dummy steps. They overwrite blocks, so the engine must have no sequence and nothing cached."""

    def __init__(self, backend: Backend, block_size: int) -> None:
        self._backend = backend
        self._block_size = block_size

    def warm_up(self, speculation: Speculation | None) -> None:
        """Runs everything that compiles on first use, so that no request has to wait for that."""
        (partial_block,) = make_step(self._backend, self._block_size, [(0, 2)])
        partial_block.sampling = None
        partial_block.seal = self._block_size > 2
        self._backend.launch([partial_block]).result()
        (decode,) = make_step(self._backend, self._block_size, [(0, 1)])
        decode.sampling = Sampling(temperature=1.0)
        self._backend.launch([decode]).result()
        if speculation:
            capacity = self._backend.capacity
            max_drafts = min(speculation.tokens, capacity.max_step_tokens - 1, (capacity.max_model_len - 2) // 2)
            for drafts in sorted({min(1, max_drafts), max_drafts}):
                self._backend.launch(self._step_with_drafts(drafts, proposes=speculation.in_model)).result()

    def calibrate(self, max_num_seqs: int, attention_share: float) -> StepTime:
        capacity = self._backend.capacity
        is_accelerator = self._backend.depth > 1  # A CPU is spared the larger steps.
        tokens = min(1024 if is_accelerator else 64, capacity.max_step_tokens, capacity.max_model_len)
        sequences = min(32 if is_accelerator else 4, capacity.max_step_tokens, max_num_seqs)
        longest = capacity.max_model_len if is_accelerator else 0
        counter = WorkCounter.of(capacity.shape, self._block_size)
        return first_model(self.time_shape, tokens, sequences, attention_share, longest, counter=counter)

    def time_shape(self, shape: Shape, repeats: int = 2) -> float:
        return time_step(self._backend, make_step(self._backend, self._block_size, shape), repeats)

    def _step_with_drafts(self, drafts: int, *, proposes: bool) -> Step:
        (item,) = make_step(self._backend, self._block_size, [(0, 1 + drafts)])
        item.drafts = drafts
        item.propose = drafts if proposes else 0
        return [dummy_blocks(self._backend, self._block_size).assign(item)]


def dummy_blocks(backend: Backend, block_size: int) -> DummyBlocks:
    return DummyBlocks(backend.capacity.shape, block_size=block_size, num_blocks=backend.capacity.num_blocks)


def make_step(backend: Backend, block_size: int, shape: Shape) -> Step:
    """Makes a dummy step of this shape, which writes to the pool's blocks in turn."""
    blocks = dummy_blocks(backend, block_size)
    step = []
    for row, (start, num_tokens) in enumerate(shape):
        # The tokens differ, since equal ones would all go to the same experts.
        tokens = [(row + 7 * index) % 100 for index in range(num_tokens)]
        step.append(blocks.assign(ScheduledSequence(0, start, tokens, [], Sampling())))
    return step


def time_step(backend: Backend, step: Step, repeats: int) -> float:
    """Returns the time from one step's end to the next, with as many steps in flight as the engine keeps."""
    in_flight: deque[Future[StepOutput]] = deque()
    finish_times = []
    for number in range(repeats + backend.depth):
        in_flight.append(backend.launch(step))
        if number >= backend.depth - 1:
            in_flight.popleft().result()
            finish_times.append(time.perf_counter())
    for result in in_flight:
        result.result()
    return statistics.median(later - earlier for earlier, later in pairwise(finish_times))


def first_model(
    time_s: Callable[[Shape], float],
    tokens: int,
    sequences: int,
    attention_share: float,
    longest: int = 0,
    *,
    counter: WorkCounter = FULL_ATTENTION,
) -> StepTime:
    """Fits the model to a lone decode, a chunk of `tokens`, a chunk of half as many, and a batch of decodes.

    Attention is timed too if sequences of `longest` tokens leave room for it. Otherwise its cost is worked out from
    `attention_share`. A wrong cost makes either the first or the last chunks of every prompt overrun.
    """
    floor_s = time_s([(0, 1)])
    whole_s = time_s([(0, tokens)])
    half_s = time_s([(0, max(1, tokens // 2))])
    # The share is that of all layers, and a pair is counted once for each block of a page.
    pair_share = attention_share * ATTENTION_HANDICAP / (counter.has_full + counter.window_blocks)
    # The bounds keep every term above zero when the timings are noisy. The engine refines the terms as it serves.
    overhead_s = min(max(2 * half_s - whole_s, floor_s / 8), floor_s)
    arithmetic_s = max(whole_s - overhead_s, floor_s / 4)
    # At position 0 there is no state to read, which would pass for a cost of the context.
    shortest = min(1, tokens - 1) if counter.state_size else 0
    keys_s = time_s([(tokens - 1, 1)] * sequences) - time_s([(shortest, 1)] * sequences)
    key_s = max(keys_s, floor_s / 100) / (counter.keys(tokens - 1, 1) - counter.state_keys) / sequences
    depth = min(_MAX_DEPTH, longest // tokens - 2)
    if depth >= _MIN_DEPTH:
        start = depth * tokens
        added_keys = counter.keys(start, tokens) - counter.keys(0, tokens)
        added_pairs = counter.pairs(start, tokens) - counter.pairs(0, tokens)
        pair_s = (time_s([(start, tokens)]) - whole_s - added_keys * key_s) / added_pairs
        pair_share = min(max(pair_s * tokens / arithmetic_s, pair_share / 20), pair_share * 4)
    token_s = arithmetic_s / (tokens + counter.pairs(0, tokens) * pair_share)
    return StepTime(
        floor_s=floor_s,
        overhead_s=overhead_s,
        token_s=token_s,
        pair_s=token_s * pair_share,
        key_s=key_s,
        counter=counter,
    )
