"""Measures the host's time for a step of decodes, with short contexts and with long ones. It should be the same.

    python -m benchmarks.step_host_time [--sequences 256] [--contexts 1024 32768]

The time is the CPU time of the thread that schedules, launches and settles the steps. Each step has ended before the
next is scheduled, so none of it is spent waiting for the device. The model has one small layer and the sequences share
their prompt's blocks, so that they fit any GPU, but each has a block table of its full length.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from benchmarks.shapes import SHAPES, random_prompt
from pdserve.common.arithmetic import ceil_div
from pdserve.common.hub.download import ModelFiles
from pdserve.common.prompt import Prompt
from pdserve.common.settings import EngineSettings
from pdserve.engine import messages
from pdserve.engine.backends.base import Backend, load_backend
from pdserve.engine.cache.manager import CacheManager
from pdserve.engine.cache.prefix_cache import PrefixCache
from pdserve.engine.models.config import read_config
from pdserve.engine.scheduler.lifecycle import SequenceLifecycle
from pdserve.engine.scheduler.scheduler import Scheduler

MAX_RATIO = 1.5
BLOCK_SIZE = EngineSettings().block_size
VOCAB_SIZE = 1024
WARM_UP_STEPS = 32
CONFIG = SHAPES["qwen3-0.6b"] | {
    "num_hidden_layers": 1,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 1 << 20,
}


def run_step(scheduler: Scheduler, backend: Backend) -> None:
    scheduler.admit()
    step = scheduler.schedule()
    assert step
    scheduler.finish(backend.launch(step).result())
    scheduler.lifecycle.events.clear()


def measure_step_s(backend: Backend, *, num_sequences: int, context: int, num_steps: int) -> float:
    """Returns the mean over steps in the middle of which the sequences have about `context` tokens."""
    cache = CacheManager(PrefixCache(backend.capacity.num_blocks, 0, enabled=True), BLOCK_SIZE)
    lifecycle = SequenceLifecycle(cache, num_sequences)
    scheduler = Scheduler(lifecycle, backend.capacity.max_step_tokens, num_sequences)
    shared_prompt = random_prompt(context - num_steps // 2 - WARM_UP_STEPS, VOCAB_SIZE)

    def submit(number: int) -> None:
        # The lengths differ, so that every step has some sequences that take a new block.
        tokens = shared_prompt + random_prompt(1 + number % BLOCK_SIZE, VOCAB_SIZE)
        max_len = backend.capacity.max_model_len
        lifecycle.submit(messages.Submit(number, messages.Purpose.GENERATE, Prompt(tokens), len(tokens), max_len))

    # The first sequence puts the shared prompt into the prefix cache.
    submit(0)
    while scheduler.num_decodes < 1:
        run_step(scheduler, backend)
    for number in range(1, num_sequences):
        submit(number)
    while scheduler.num_decodes < num_sequences:
        run_step(scheduler, backend)
    for _ in range(WARM_UP_STEPS):
        run_step(scheduler, backend)

    began = time.thread_time()
    for _ in range(num_steps):
        run_step(scheduler, backend)
    elapsed_s = time.thread_time() - began
    assert scheduler.num_decodes == num_sequences
    return elapsed_s / num_steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", choices=["cuda", "sim"], default="cuda", help="sim measures the scheduler alone")
    parser.add_argument("--sequences", type=int, default=256)
    parser.add_argument("--contexts", type=int, nargs=2, default=[1024, 32_768], metavar=("SHORT", "LONG"))
    parser.add_argument("--steps", type=int, default=512)
    options = parser.parse_args()
    if min(options.contexts) <= options.steps // 2 + WARM_UP_STEPS:
        parser.error(f"a context must be above half of --steps plus {WARM_UP_STEPS}")

    own_tokens = options.steps + 4 * WARM_UP_STEPS + 2 * BLOCK_SIZE
    max_model_len = max(options.contexts) + own_tokens
    settings = EngineSettings(
        backend=options.backend,
        load_format="dummy",
        max_num_seqs=options.sequences,
        max_model_len=max_model_len,
        num_gpu_blocks_override=2 * ceil_div(max_model_len + options.sequences * own_tokens, BLOCK_SIZE),
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        backend = load_backend(ModelFiles(Path(folder), ""), read_config(CONFIG), settings)

    print(f"{options.sequences} decodes on {', '.join(backend.gpus) or backend.name}, mean of {options.steps} steps")
    times_s = []
    for context in options.contexts:
        step_s = measure_step_s(backend, num_sequences=options.sequences, context=context, num_steps=options.steps)
        times_s.append(step_s)
        print(f"{context:8} tokens each {step_s * 1e3:8.3f} ms of CPU time a step")
    short_s, long_s = times_s
    print(f"ratio {long_s / short_s:.2f}; the target is at most {MAX_RATIO}")
    if long_s > MAX_RATIO * short_s:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
