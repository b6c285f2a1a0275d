"""Makes a profile of a node: times steps of many shapes on a real engine, and fits the step-time model to them."""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from pdserve.common.arithmetic import ceil_div
from pdserve.common.errors import UserError
from pdserve.common.hub.download import find_model
from pdserve.common.profile import FORMAT_VERSION, Profile
from pdserve.common.runtime.tasks import first_of
from pdserve.common.settings import DEFAULT_MODEL, EngineSettings, ModelSettings
from pdserve.common.steptime import FULL_ATTENTION, Work, WorkCounter
from pdserve.engine import messages
from pdserve.engine.client import EngineClient
from pdserve.engine.step import Shape, work_of_shape

_CURVE_TOKENS = (1, 8, 64, 128, 256, 384, 512, 1024, 2048, 4096, 8192)
_TIME_PER_SHAPE_S = 0.15

Timing = tuple[Work, float]  # A step's work, and the seconds that it took.


class StepModel(TypedDict):
    """The fields of a `Profile` that give a step's time."""

    curve_tokens: list[int]
    curve_s: list[float]
    key_s: float
    pair_s: float
    sequence_s: float


def shapes_to_time(
    max_tokens: int, max_seqs: int, max_len: int, kv_tokens: int, counter: WorkCounter = FULL_ATTENTION
) -> list[Shape]:
    """Returns decode steps, prefill steps and mixed steps, as far as the engine's limits allow.

    A shape has a pair for each sequence: the tokens that it already has, and the tokens that the step computes.
    """
    contexts = [min(context, max_len - 2) for context in (128, 1024, 3072)]
    chunk_sizes = (32, 96, 192, 320, 448, 640, 896, 1280, 2048, 3072, 4096, 8192)
    decodes = [[(context, 1)] * batch for batch in (1, 2, 4, 8, 16, 32, 64, 128, 192, 256) for context in contexts]
    single_prefills = [[(start, size)] for size in chunk_sizes for start in (0, 4096)]
    batched_prefills = [[(0, size)] * count for size, count in ((256, 2), (512, 4), (1024, 4), (1024, 8))]
    mixed = [[(contexts[1], 1)] * batch + [(256, size)] for batch in (8, 64, 160) for size in chunk_sizes[1:9]]

    def fits(shape: Shape) -> bool:
        work = work_of_shape(shape, counter)
        longest = max(start + tokens for start, tokens in shape)
        # Dummy steps keep their states in half of the pool, which is why a state's keys count in full here too.
        return work.tokens <= max_tokens and work.sequences <= max_seqs and work.keys <= kv_tokens and longest < max_len

    return [shape for shape in decodes + single_prefills + batched_prefills + mixed if fits(shape)]


def fit_steps(timings: list[Timing], counter: WorkCounter = FULL_ATTENTION) -> StepModel:
    """Fits the step-time model to the timings, with the least relative error."""
    max_tokens = max(work.tokens for work, _ in timings)
    curve_tokens = [tokens for tokens in _CURVE_TOKENS if tokens < max_tokens]
    curve_tokens.append(max(2, max_tokens))
    times_s = np.array([time_s for _, time_s in timings])
    step_tokens = np.array([[work.tokens] for work, _ in timings], float)  # [steps, 1]
    # The curve is a constant plus a rise over each of its segments. With no negative term, it can never fall.
    constant = np.ones((len(timings), 1))
    segment_shares = np.clip((step_tokens - curve_tokens[:-1]) / np.diff(curve_tokens), 0, 1)  # [steps, segments]
    linear = np.array([(work.keys, work.pairs, work.sequences) for work, _ in timings], float)  # [steps, 3]
    linear[:, 0] -= linear[:, 2] * counter.state_keys  # A profile counts a state's time as its sequence's.
    # Dividing each row by its measured time makes the errors relative.
    matrix = np.hstack([constant, segment_shares, linear]) / times_s[:, None]
    *curve_terms, key_s, pair_s, sequence_s = _non_negative_least_squares(matrix)
    curve_s = np.maximum(np.cumsum(curve_terms), 1e-6)
    return StepModel(
        curve_tokens=curve_tokens,
        curve_s=[_rounded(time_s) for time_s in curve_s],
        key_s=_rounded(key_s),
        pair_s=_rounded(pair_s),
        sequence_s=_rounded(sequence_s),
    )


async def measure(
    model: ModelSettings, settings: EngineSettings, on_progress: Callable[[int, int], None]
) -> tuple[Profile, list[Timing]]:
    name = model.model or DEFAULT_MODEL
    dummy = settings.load_format == "dummy"
    files = await asyncio.to_thread(find_model, name, model.revision, weights=not dummy, progress=True)
    start_s = time.monotonic()
    engine = EngineClient()
    try:
        await engine.start("fit", "error", files, settings, secrets.token_hex())
        startup_s = time.monotonic() - start_s
        ready = engine.ready
        first_step = await _time_step(engine, [(0, 1)], repeats=3)
        kv_tokens = ready.kv_blocks * settings.block_size
        counter = WorkCounter.of(ready.cache_shape, settings.block_size)
        shapes = shapes_to_time(
            max_tokens=first_step.max_step_tokens,
            max_seqs=settings.max_num_seqs,
            max_len=ready.max_model_len,
            kv_tokens=kv_tokens,
            counter=counter,
        )
        timings = []
        for num_done, shape in enumerate(shapes):
            on_progress(num_done, len(shapes))
            estimate = await _time_step(engine, shape, repeats=1)
            repeats = max(2, round(_TIME_PER_SHAPE_S / estimate.duration_s))
            timed = await _time_step(engine, shape, repeats=repeats)
            timings.append((work_of_shape(shape, counter), timed.duration_s))
    finally:
        await engine.close()
    device = ", ".join(gpu.partition(": ")[2] or gpu for gpu in ready.gpus) or "a CPU"
    weights_note = " with random weights" if dummy else ""
    profile = Profile(
        version=FORMAT_VERSION,
        description=f"{model.served_model_name or name}{weights_note}, {ready.backend} on {device}",
        gpus_per_node=settings.tensor_parallel_size,
        kv_tokens=kv_tokens,
        kv_token_bytes=ceil_div(ready.kv_block_bytes, settings.block_size),
        block_size=settings.block_size,
        cache_shape=ready.cache_shape,
        max_model_len=ready.max_model_len,
        max_step_tokens=first_step.max_step_tokens,
        max_num_seqs=settings.max_num_seqs,
        steps_in_flight=first_step.steps_in_flight,
        startup_s=round(startup_s, 1),
        **fit_steps(timings, counter),
    )
    return profile, timings


async def _time_step(engine: EngineClient, shape: Shape, repeats: int) -> messages.Timed:
    answer: asyncio.Future[messages.SequenceEvent] = asyncio.get_running_loop().create_future()
    with engine.listen(answer.set_result) as sequence_id:
        engine.send(messages.Time(sequence_id, shape, repeats))
        death = asyncio.create_task(engine.wait_for_death())
        await first_of(asyncio.wait([answer]), asyncio.wait([death]))
    if not answer.done():
        raise UserError(f"the engine {death.result()} while a step was timed")
    death.cancel()
    timed = answer.result()
    assert isinstance(timed, messages.Timed)
    return timed


def _non_negative_least_squares(matrix: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns the terms that bring `matrix @ terms` nearest to 1. A term that comes out negative is fixed at 0."""
    scales = np.maximum(matrix.max(axis=0), 1e-30)
    kept = np.ones(len(scales), bool)
    while True:
        terms = np.zeros(len(scales))
        terms[kept] = np.linalg.lstsq(matrix[:, kept] / scales[kept], np.ones(len(matrix)))[0]
        if terms.min() >= 0:
            return np.asarray(terms / scales)
        kept[terms.argmin()] = False


def _rounded(value: float) -> float:
    """Rounds to four significant digits."""
    return float(f"{value:.4g}")
