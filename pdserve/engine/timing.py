"""Times made-up steps: a few for a first step-time model when an engine starts, and many for `pdctl fit`."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from itertools import count, islice, pairwise
from typing import Any

from pdserve.common.arithmetic import ceil_div
from pdserve.common.sampling import Sampling
from pdserve.common.steptime import StepTime, chunk_pairs
from pdserve.engine.backends.base import Backend
from pdserve.engine.speculation.base import Speculation
from pdserve.engine.step import ScheduledSequence, Shape, Step

ATTENTION_HANDICAP = 1.4  # attention kernels reach a lower rate than matrix products
# Attention is timed with a chunk that starts this many chunks into its prompt. Earlier, it is too cheap to time.
_MIN_DEPTH = 3
_MAX_DEPTH = 15


def make_step(backend: Backend, block_size: int, shape: Shape) -> Step:
    """It overwrites blocks, so the engine must have no sequence and no cache."""
    blocks = (number % backend.capacity.num_blocks for number in count())
    step = []
    for row, (start, tokens) in enumerate(shape):
        held = list(islice(blocks, ceil_div(start + tokens, block_size)))
        # Tokens that differ, since equal ones would all go to the same experts.
        step.append(ScheduledSequence(0, start, [(row + 7 * index) % 100 for index in range(tokens)], held, Sampling()))
    return step


def drafting_steps(backend: Backend, block_size: int, speculation: Speculation) -> Iterator[Step]:
    """With the fewest drafts and the most, so that what they need is compiled before any request."""
    most = min(speculation.tokens, backend.capacity.max_step_tokens - 1, (backend.capacity.max_model_len - 2) // 2)
    for drafts in sorted({min(1, most), most}):
        (item,) = step = make_step(backend, block_size, [(0, 1 + drafts)])
        item.drafts = drafts
        if speculation.in_model:
            item.propose = drafts
            item.blocks += range(len(item.blocks), ceil_div(item.end + drafts, block_size))
        yield step


def time_step(backend: Backend, step: Step, repeats: int) -> float:
    """The time from one finish to the next, with as many steps in flight as the engine keeps."""
    in_flight: deque[Future[Any]] = deque()
    finishes = []
    for number in range(repeats + backend.depth):
        in_flight.append(backend.launch(step))
        if number >= backend.depth - 1:
            in_flight.popleft().result()
            finishes.append(time.perf_counter())
    for result in in_flight:
        result.result()
    return statistics.median(later - earlier for earlier, later in pairwise(finishes))


def first_model(
    time_s: Callable[[Shape], float], tokens: int, sequences: int, attention_share: float, longest: int = 0
) -> StepTime:
    """From a lone decode, a chunk of `tokens`, one of half as many, and a batch of decodes after such chunks.

    Attention is timed too if sequences of `longest` tokens leave room for it. Otherwise its cost is worked out from
    `attention_share`. A wrong cost makes the first chunks of every prompt overrun, or the last ones.
    """
    floor_s = time_s([(0, 1)])
    whole_s = time_s([(0, tokens)])
    half_s = time_s([(0, max(1, tokens // 2))])
    pair_share = attention_share * ATTENTION_HANDICAP
    # The bounds keep every term above zero when the timings are noisy. The engine refines them as it serves.
    overhead_s = min(max(2 * half_s - whole_s, floor_s / 8), floor_s)
    arithmetic_s = max(whole_s - overhead_s, floor_s / 4)
    keys_s = time_s([(tokens - 1, 1)] * sequences) - time_s([(0, 1)] * sequences)
    key_s = max(keys_s, floor_s / 100) / tokens / sequences
    if (depth := min(_MAX_DEPTH, longest // tokens - 2)) >= _MIN_DEPTH:
        start = depth * tokens
        pair_s = (time_s([(start, tokens)]) - whole_s - start * key_s) / (start * tokens)
        pair_share = min(max(pair_s * tokens / arithmetic_s, pair_share / 20), pair_share * 4)
    token_s = arithmetic_s / (tokens + chunk_pairs(0, tokens) * pair_share)
    return StepTime(floor_s, overhead_s, token_s, token_s * pair_share, key_s)
