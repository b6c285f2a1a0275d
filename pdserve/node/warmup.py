"""Compiles kernels ahead of time, by starting an engine as a node would and ending it once it is ready."""

import asyncio
import secrets
import time
from dataclasses import replace

from pdserve.common.hub.download import find_model
from pdserve.common.runtime.process import unless_stopped
from pdserve.common.settings import DEFAULT_MODEL, EngineSettings, ModelSettings
from pdserve.engine.backends.choice import choose_backend
from pdserve.engine.client import EngineClient


async def warm_up(model: ModelSettings, settings: EngineSettings) -> None:
    if (backend := choose_backend(settings)) != "cuda":
        print(f"The {backend} backend compiles nothing, so there is nothing to do.")
        return
    began = time.monotonic()
    engine = EngineClient()

    async def compile_kernels() -> None:
        files = await asyncio.to_thread(find_model, model.model or DEFAULT_MODEL, model.revision, weights=False)
        print("Compiling kernels. The first time for a head size and dtype takes a few minutes.", flush=True)
        # Kernels depend on the model's shape alone, so neither its weights nor a full pool are needed.
        shape_only = replace(
            settings, load_format="dummy", num_gpu_blocks_override=64, max_model_len=None, swap_space=0
        )
        await engine.start(
            name="warmup", log_level="error", files=files, settings=shape_only, token=secrets.token_hex()
        )
        print(f"The kernels are compiled and cached, after {time.monotonic() - began:.0f} s.")

    try:
        await unless_stopped(compile_kernels())
    finally:
        await engine.close()
