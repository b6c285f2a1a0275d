"""Makes a profile of a node: times steps of many shapes on a real engine, and fits the step-time model to them."""

import asyncio
import secrets
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from pdserve.common.errors import UserError
from pdserve.common.hub.download import find_model
from pdserve.common.profile import FORMAT_VERSION, Profile
from pdserve.common.runtime.tasks import first_of
from pdserve.common.settings import DEFAULT_MODEL, EngineSettings, ModelSettings
from pdserve.common.steptime import Work
from pdserve.engine import messages as m
from pdserve.engine.client import EngineClient
from pdserve.engine.step import Shape, work_of_shape

_CURVE_TOKENS = (1, 8, 64, 128, 256, 384, 512, 1024, 2048, 4096, 8192)
_SECONDS_A_SHAPE = 0.15

Timing = tuple[Work, float]


def shapes_to_time(max_tokens: int, max_seqs: int, max_len: int, kv_tokens: int) -> list[Shape]:
    """Decodes alone, chunks alone, and both together, as far as the engine's limits allow."""
    contexts = [min(context, max_len - 2) for context in (128, 1024, 3072)]
    decodes = [[(context, 1)] * batch for batch in (1, 2, 4, 8, 16, 32, 64, 128, 192, 256) for context in contexts]
    sizes = (32, 96, 192, 320, 448, 640, 896, 1280, 2048, 3072, 4096, 8192)
    chunks = [[(start, size)] for size in sizes for start in (0, 4096)]
    several = [[(0, size)] * count for size, count in ((256, 2), (512, 4), (1024, 4), (1024, 8))]
    both = [[(contexts[1], 1)] * batch + [(256, size)] for batch in (8, 64, 160) for size in sizes[1:9]]
    return [
        shape
        for shape in decodes + chunks + several + both
        if (work := work_of_shape(shape)).tokens <= max_tokens
        and work.sequences <= max_seqs
        and work.keys <= kv_tokens
        and max(start + tokens for start, tokens in shape) < max_len
    ]


def fit_steps(timings: list[Timing]) -> dict[str, float | list[float] | list[int]]:
    """The fields of a profile that give a step's time, with the least relative error."""
    most = max(work.tokens for work, _ in timings)
    points = [*(tokens for tokens in _CURVE_TOKENS if tokens < most), max(2, most)]
    work = np.array([work for work, _ in timings], float)
    times_s = np.array([time_s for _, time_s in timings])
    # A column for the rise over each stretch of the curve, so that terms above zero make a curve that never falls.
    rises = np.clip((work[:, :1] - points[:-1]) / np.diff(points), 0, 1)
    columns = np.hstack([np.ones((len(work), 1)), rises, work[:, 1:]]) / times_s[:, None]
    terms = _least_squares_above_zero(columns)
    curve_s = np.maximum(np.cumsum(terms[:-3]), 1e-6)
    scalars = dict(zip(("key_s", "pair_s", "sequence_s"), terms[-3:], strict=True))
    return {
        "curve_tokens": points,
        "curve_s": [_rounded(time_s) for time_s in curve_s],
        **{name: _rounded(value) for name, value in scalars.items()},
    }


async def measure(
    model: ModelSettings, settings: EngineSettings, on_progress: Callable[[int, int], None]
) -> tuple[Profile, list[Timing]]:
    name = model.model or DEFAULT_MODEL
    dummy = settings.load_format == "dummy"
    files = await asyncio.to_thread(find_model, name, model.revision, weights=not dummy, progress=True)
    began = time.monotonic()
    engine = EngineClient()
    try:
        await engine.start("fit", "error", files, settings, secrets.token_hex())
        startup_s = time.monotonic() - began
        ready = engine.ready
        first = await _time(engine, [(0, 1)], 3)
        kv_tokens = ready.kv_blocks * settings.block_size
        shapes = shapes_to_time(first.max_step_tokens, settings.max_num_seqs, ready.max_model_len, kv_tokens)
        timings = []
        for done, shape in enumerate(shapes):
            on_progress(done, len(shapes))
            repeats = round(_SECONDS_A_SHAPE / (await _time(engine, shape, 1)).duration_s)
            timings.append((work_of_shape(shape), (await _time(engine, shape, max(2, repeats))).duration_s))
    finally:
        await engine.close()
    device = ", ".join(gpu.partition(": ")[2] or gpu for gpu in ready.gpus) or "a CPU"
    profile = Profile(
        version=FORMAT_VERSION,
        description=f"{model.served_model_name or name}{' with random weights' * dummy}, {ready.backend} on {device}",
        gpus_per_node=settings.tensor_parallel_size,
        kv_tokens=kv_tokens,
        kv_token_bytes=ready.kv_block_bytes // settings.block_size,
        max_model_len=ready.max_model_len,
        max_step_tokens=first.max_step_tokens,
        max_num_seqs=settings.max_num_seqs,
        steps_in_flight=first.steps_in_flight,
        startup_s=round(startup_s, 1),
        **fit_steps(timings),  # type: ignore[arg-type]
    )
    return profile, timings


async def _time(engine: EngineClient, shape: Shape, repeats: int) -> m.Timed:
    answer: asyncio.Future[m.SequenceEvent] = asyncio.get_running_loop().create_future()
    with engine.listen(answer.set_result) as number:
        engine.send(m.Time(number, shape, repeats))
        death = asyncio.create_task(engine.wait_for_death())
        await first_of(asyncio.wait([answer]), asyncio.wait([death]))
    if not answer.done():
        raise UserError(f"the engine {death.result()} while a step was timed")
    death.cancel()
    timed = answer.result()
    assert isinstance(timed, m.Timed)
    return timed


def _least_squares_above_zero(columns: NDArray[np.float64]) -> NDArray[np.float64]:
    """The terms that bring each row's sum nearest to 1. One that comes out negative is dropped."""
    scales = np.maximum(columns.max(axis=0), 1e-30)
    kept = np.ones(len(scales), bool)
    while True:
        terms = np.zeros(len(scales))
        terms[kept] = np.linalg.lstsq(columns[:, kept] / scales[kept], np.ones(len(columns)))[0]
        if terms.min() >= 0:
            return np.asarray(terms / scales)
        kept[terms.argmin()] = False


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
