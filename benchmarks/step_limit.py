"""The least time that the standard load step64 can take on a GPU, from the bytes that its steps have to read.

    python -m benchmarks.step_limit [--shape qwen3-30b-a3b]

It runs that load in this process with the same random weights, and counts the experts that each step's routers choose.
"""

import argparse
import math
import statistics
import tempfile
from unittest.mock import patch

from benchmarks.shapes import SHAPES, random_prompt, write_shape
from pdserve.common.arithmetic import ceil_div
from pdserve.common.hub.download import ModelFiles
from pdserve.common.sampling import Sampling
from pdserve.common.settings import EngineSettings
from pdserve.engine.backends.base import load_backend
from pdserve.engine.backends.cuda import routing
from pdserve.engine.models.config import ModelSpec, read_config
from pdserve.engine.models.decoder import Tensor
from pdserve.engine.step import ScheduledSequence

SEQUENCES = 64
PROMPT_TOKENS = 1024
STEPS = 256
VALUE_BYTES = 2


def count_experts(shape: str, steps: int) -> list[int]:
    """For each step, the experts with at least one token, summed over the layers."""
    size = EngineSettings().block_size
    held = ceil_div(PROMPT_TOKENS + steps, size)
    settings = EngineSettings(
        backend="cuda", load_format="dummy", enforce_eager=True, num_gpu_blocks_override=SEQUENCES * held
    )
    config = read_config(SHAPES[shape])
    with tempfile.TemporaryDirectory() as folder:
        backend = load_backend(ModelFiles(write_shape(shape, folder), ""), config, settings)

    def item(sequence: int, start: int, tokens: list[int]) -> ScheduledSequence:
        blocks = range(sequence * held, sequence * held - (-(start + len(tokens)) // size))
        return ScheduledSequence(sequence, start, tokens, list(blocks), Sampling())

    def greedy(step: list[ScheduledSequence]) -> list[int]:
        return list(backend.logits(step).argmax(-1).tolist())

    def route(x: Tensor, router: routing.Router, slots: Tensor) -> routing.Routes:
        routes = unpatched(x, router, slots)
        touched[-1] += len(routes.experts.unique())
        return routes

    tokens = [greedy([item(n, 0, random_prompt(PROMPT_TOKENS, config.vocab_size))])[0] for n in range(SEQUENCES)]
    touched = list[int]()
    unpatched = routing.route
    with patch.object(routing, "route", route):
        for position in range(PROMPT_TOKENS, PROMPT_TOKENS + steps):
            touched.append(0)
            tokens = greedy([item(sequence, position, [token]) for sequence, token in enumerate(tokens)])
    return touched


def step_bytes(config: ModelSpec, experts: float) -> dict[str, float]:
    """Each matrix is read once, and so is each sequence's KV at its mean length. Activations count for nothing."""
    mixture = config.mixture
    hidden = config.hidden_size
    rows = config.vocab_size + config.num_layers * 2 * (config.num_heads + config.num_kv_heads) * config.head_dim
    rows += 3 * config.intermediate_size * (config.num_layers - (len(mixture.layers) if mixture else 0))
    if mixture:
        rows += len(mixture.layers) * (mixture.num_experts + 3 * mixture.num_shared * mixture.width)
    values = {
        "experts": experts * 3 * mixture.width * hidden if mixture else 0,
        "other weights": rows * hidden,
        "KV": SEQUENCES * (PROMPT_TOKENS + STEPS / 2) * math.prod(config.block_shape(1)),
    }
    return {name: count * VALUE_BYTES for name, count in values.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-30b-a3b")
    parser.add_argument("--steps", type=int, default=STEPS, help="how many of the load's steps to count")
    parser.add_argument("--bandwidth", type=float, default=3018, help="in GB/s; the default is a copy's on an H100")
    options = parser.parse_args()
    config = read_config(SHAPES[options.shape])
    experts = 0.0
    if mixture := config.mixture:
        touched = count_experts(options.shape, options.steps)
        layers = len(mixture.layers)
        experts = statistics.fmean(touched)
        spread = f"(of {mixture.num_experts}; steps from {min(touched) / layers:.1f} to {max(touched) / layers:.1f})"
        print(f"{'experts a layer':24}{experts / layers:8.1f}   {spread}")
    sizes = step_bytes(config, experts)
    for name, size in sizes.items():
        print(f"{f'{name}, GB':24}{size / 1e9:8.2f}")
    print(f"{'limit, ms':24}{sum(sizes.values()) / options.bandwidth / 1e6:8.2f}")


if __name__ == "__main__":
    main()
