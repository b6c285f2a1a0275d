"""What checking drafts adds to a step, on one backend with random weights. It says nothing of how often they are right.

    python -m benchmarks.checking [--shape qwen3-8b] [--drafts 4] [--method ngram]

Plain steps overlap, as in an engine. A step with drafts is timed both so, which gives the device's share, and with
each waiting for the last, as an engine has to run them. With --method mtp it also proposes the next drafts.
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
from pdserve.engine.models.predictor_choice import choose_predictor
from pdserve.engine.step import MAX_DRAFTS, Step
from pdserve.engine.timing import make_step, time_step

LOADS = "1x384,1x4096,1x16384,8x1024,32x1024"


def time_in_turn(backend: Backend, step: Step, repeats: int) -> float:
    durations = []
    for _ in range(repeats):
        began = time.perf_counter()
        backend.launch(step).result()
        durations.append(time.perf_counter() - began)
    return statistics.median(durations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-8b")
    parser.add_argument("--backend", choices=["cuda", "paddle"], default="cuda")
    parser.add_argument("--method", choices=["ngram", "mtp"], default="ngram")
    parser.add_argument("--drafts", type=int, default=4, help="of each sequence")
    parser.add_argument("--loads", default=LOADS, help="sequences times keys; default: %(default)s")
    parser.add_argument("--repeats", type=int, default=100)
    options = parser.parse_args()
    loads = [(int(count), int(keys)) for count, keys in (load.split("x") for load in options.loads.split(","))]
    drafts = options.drafts
    size = EngineSettings().block_size
    if max(count for count, _ in loads) * drafts > MAX_DRAFTS:
        parser.error(f"a step has at most {MAX_DRAFTS} drafts")
    settings = EngineSettings(
        backend=options.backend,
        load_format="dummy",
        speculative_config=json.dumps({"method": options.method, "num_speculative_tokens": drafts}),
        num_gpu_blocks_override=max(count * ((keys + 2 * drafts) // size + 2) for count, keys in loads),
    )
    config = choose_predictor(read_config(SHAPES[options.shape]), settings)
    with tempfile.TemporaryDirectory() as folder:
        backend = load_backend(ModelFiles(write_shape(options.shape, folder), ""), config, settings)

    print(f"{options.shape} on {', '.join(backend.gpus) or 'the CPU'}, {drafts} drafts of each sequence; ms, and ratio")
    print(f"{'sequences':>10}{'keys':>8}{'plain':>9}{'overlapped':>16}{'in turn':>16}")
    for count, keys in loads:
        plain, drafted = (make_step(backend, size, [(keys - 1, tokens)] * count) for tokens in (1, 1 + drafts))
        for number, item in enumerate(drafted):
            item.sequence = number
            item.drafts = drafts
            if config.predicts:  # Any block will do for the time.
                item.propose = drafts
                item.blocks += item.blocks[-1:]
        plain_s = time_step(backend, plain, options.repeats)
        times_s = time_step(backend, drafted, options.repeats), time_in_turn(backend, drafted, options.repeats)
        columns = "".join(f"{time_s * 1e3:10.2f}{time_s / plain_s:6.2f}" for time_s in times_s)
        print(f"{count:10}{keys:8}{plain_s * 1e3:9.2f}{columns}")


if __name__ == "__main__":
    main()
