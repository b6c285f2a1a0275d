"""Works out the least time that a step of the standard load step64 can take, from the bytes that it has to read.

    python -m benchmarks.step_limit [--shape qwen3-30b-a3b]

For a model with experts, it runs that load in this process with the same random weights, and counts the experts that
each step's routers choose. That needs a GPU.
"""

import argparse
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
from pdserve.engine.cache.groups import BlockLayout
from pdserve.engine.layers.moe import MoESpec
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.models.config import read_config
from pdserve.engine.models.spec import ModelSpec
from pdserve.engine.step import ScheduledSequence, Step

SEQUENCES = 64
PROMPT_TOKENS = 1024
STEPS = 256
VALUE_BYTES = 2


def count_experts(shape: str, num_steps: int) -> list[int]:
    """Returns, for each step, the number of experts that have at least one token, summed over the layers."""
    sequence_blocks = ceil_div(PROMPT_TOKENS + num_steps, EngineSettings().block_size)
    settings = EngineSettings(
        backend="cuda", load_format="dummy", enforce_eager=True, num_gpu_blocks_override=SEQUENCES * sequence_blocks
    )
    spec = read_config(SHAPES[shape])
    with tempfile.TemporaryDirectory() as folder:
        backend = load_backend(ModelFiles(write_shape(shape, folder), ""), spec, settings)

    def scheduled(sequence: int, start: int, tokens: list[int]) -> ScheduledSequence:
        blocks = list(range(sequence * sequence_blocks, (sequence + 1) * sequence_blocks))
        return ScheduledSequence(sequence, start, tokens, blocks, Sampling())

    def run_greedy(step: Step) -> list[int]:
        return list(backend.logits(step).argmax(-1).tolist())

    tokens = []
    for sequence in range(SEQUENCES):
        tokens += run_greedy([scheduled(sequence, 0, random_prompt(PROMPT_TOKENS, spec.vocab_size))])

    counts: list[int] = []
    route = routing.route

    def route_and_count(x: Tensor, router: routing.Router, slots: Tensor) -> routing.Routes:
        routes = route(x, router, slots)
        counts[-1] += len(routes.experts.unique())
        return routes

    with patch.object(routing, "route", route_and_count):
        for position in range(PROMPT_TOKENS, PROMPT_TOKENS + num_steps):
            counts.append(0)
            tokens = run_greedy([scheduled(sequence, position, [token]) for sequence, token in enumerate(tokens)])
    return counts


def step_bytes(spec: ModelSpec, num_experts_read: float) -> dict[str, float]:
    """Each matrix is read once, and so is each sequence's KV at its mean length. Activations are not counted."""
    expert_weights = 0
    other_weights = spec.vocab_size * spec.hidden_size
    for layer in spec.layers:
        other_weights += layer.mixer.num_weights + layer.mlp.num_active_weights
        if isinstance(layer.mlp, MoESpec):
            expert_weights = layer.mlp.expert_weights
            other_weights -= layer.mlp.config.top_k * expert_weights
    token_bytes = BlockLayout(spec.cache_groups(), block_size=1, value_bytes=VALUE_BYTES).block_bytes
    return {
        "experts": num_experts_read * expert_weights * VALUE_BYTES,
        "other weights": other_weights * VALUE_BYTES,
        "KV": SEQUENCES * (PROMPT_TOKENS + STEPS / 2) * token_bytes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-30b-a3b")
    parser.add_argument("--steps", type=int, default=STEPS, help="how many of the load's steps to count")
    parser.add_argument("--bandwidth", type=float, default=3018, help="in GB/s; the default is a copy's on an H100")
    options = parser.parse_args()
    spec = read_config(SHAPES[options.shape])
    mean_experts = 0.0
    if mixtures := [layer.mlp for layer in spec.layers if isinstance(layer.mlp, MoESpec)]:
        counts = count_experts(options.shape, options.steps)
        mean_experts = statistics.fmean(counts)
        num_layers = len(mixtures)
        spread = f"steps from {min(counts) / num_layers:.1f} to {max(counts) / num_layers:.1f}"
        print(
            f"{'experts a layer':24}{mean_experts / num_layers:8.1f}   (of {mixtures[0].config.num_experts}; {spread})"
        )
    sizes = step_bytes(spec, mean_experts)
    for name, size in sizes.items():
        print(f"{f'{name}, GB':24}{size / 1e9:8.2f}")
    print(f"{'limit, ms':24}{sum(sizes.values()) / options.bandwidth / 1e6:8.2f}")


if __name__ == "__main__":
    main()
