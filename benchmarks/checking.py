"""Measures what checking drafts adds to a step, with random weights. It says nothing of how often drafts are right.

    python -m benchmarks.checking [--shape qwen3-8b] [--drafts 4] [--method ngram]

Plain steps overlap, as they do in an engine. A step with drafts is timed in two ways: overlapped, which shows the
device's share, and with each step waiting for the one before, as an engine has to run them. With --method mtp, the step
also proposes the next drafts.
"""

import argparse
import json
import statistics
import tempfile
import time

from benchmarks.shapes import SHAPES, write_shape
from pdserve.common.hub.download import ModelFiles
from pdserve.common.settings import EngineSettings
from pdserve.engine.backends.base import Backend, load_backend
from pdserve.engine.models.config import read_config
from pdserve.engine.models.proposer_choice import choose_proposer
from pdserve.engine.step import MAX_DRAFTS, Step
from pdserve.engine.timing import make_step, time_step

LOADS = "1x384,1x4096,1x16384,8x1024,32x1024"
BLOCK_SIZE = EngineSettings().block_size


def read_loads(text: str) -> list[tuple[int, int]]:
    """Returns the number of sequences and the number of keys of each load."""
    pairs = (load.split("x") for load in text.split(","))
    return [(int(num_sequences), int(num_keys)) for num_sequences, num_keys in pairs]


def time_in_turn(backend: Backend, step: Step, repeats: int) -> float:
    durations = []
    for _ in range(repeats):
        began = time.perf_counter()
        backend.launch(step).result()
        durations.append(time.perf_counter() - began)
    return statistics.median(durations)


def make_step_with_drafts(backend: Backend, *, num_sequences: int, num_keys: int, drafts: int, proposes: bool) -> Step:
    step = make_step(backend, BLOCK_SIZE, [(num_keys - 1, 1 + drafts)] * num_sequences)
    for number, item in enumerate(step):
        item.sequence = number
        item.drafts = drafts
        if proposes:
            item.propose = drafts
            item.blocks.append(item.blocks[-1])  # The next drafts need room, and any block will do for a timing.
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-8b")
    parser.add_argument("--backend", choices=["cuda", "paddle"], default="cuda")
    parser.add_argument("--method", choices=["ngram", "mtp"], default="ngram")
    parser.add_argument("--drafts", type=int, default=4, help="of each sequence")
    parser.add_argument("--loads", default=LOADS, help="sequences times keys; default: %(default)s")
    parser.add_argument("--repeats", type=int, default=100)
    options = parser.parse_args()
    loads = read_loads(options.loads)
    drafts = options.drafts
    if max(num_sequences for num_sequences, _ in loads) * drafts > MAX_DRAFTS:
        parser.error(f"a step has at most {MAX_DRAFTS} drafts")
    blocks_of_loads = [num_sequences * ((num_keys + 2 * drafts) // BLOCK_SIZE + 2) for num_sequences, num_keys in loads]
    settings = EngineSettings(
        backend=options.backend,
        load_format="dummy",
        speculative_config=json.dumps({"method": options.method, "num_speculative_tokens": drafts}),
        num_gpu_blocks_override=max(blocks_of_loads),
    )
    spec = choose_proposer(read_config(SHAPES[options.shape]), settings)
    with tempfile.TemporaryDirectory() as folder:
        backend = load_backend(ModelFiles(write_shape(options.shape, folder), ""), spec, settings)

    print(f"{options.shape} on {', '.join(backend.gpus) or 'the CPU'}, {drafts} drafts of each sequence; ms, and ratio")
    print(f"{'sequences':>10}{'keys':>8}{'plain':>9}{'overlapped':>16}{'in turn':>16}")
    for num_sequences, num_keys in loads:
        plain = make_step(backend, BLOCK_SIZE, [(num_keys - 1, 1)] * num_sequences)
        drafted = make_step_with_drafts(
            backend, num_sequences=num_sequences, num_keys=num_keys, drafts=drafts, proposes=spec.proposer is not None
        )
        plain_s = time_step(backend, plain, options.repeats)
        overlapped_s = time_step(backend, drafted, options.repeats)
        in_turn_s = time_in_turn(backend, drafted, options.repeats)
        columns = "".join(f"{time_s * 1e3:10.2f}{time_s / plain_s:6.2f}" for time_s in (overlapped_s, in_turn_s))
        print(f"{num_sequences:10}{num_keys:8}{plain_s * 1e3:9.2f}{columns}")


if __name__ == "__main__":
    main()
