"""Works out the least time that a step of the standard load step64 can take, from the bytes that it has to read.

    python -m benchmarks.step_limit [--shape qwen3-30b-a3b]

For a model with experts, it runs that load in this process with the same random weights, and counts the experts that
each step's routers choose. That needs a GPU. Activations are not counted.
"""

import argparse
import statistics
import tempfile
from typing import Any
from unittest.mock import patch

from benchmarks.shapes import SHAPES, random_prompt, write_shape
from pdserve.engine.cache.groups import STATE_VALUE_BYTES, State, Window
from pdserve.engine.layers.gated_delta import MAX_PENDING
from pdserve.engine.layers.moe import MoESpec
from pdserve.engine.models.config import read_config
from pdserve.engine.models.spec import ModelSpec
from tests.support.backends import CUDA, blocks_for, open_backend
from tests.support.steps import Pool

SEQUENCES = 64
PROMPT_TOKENS = 1024
STEPS = 256
VALUE_BYTES = 2
# The bytes of a weight of the routed experts, and of the layers' other matrices, by the shape's quant_method.
WEIGHT_BYTES = {None: (VALUE_BYTES, VALUE_BYTES), "fp8": (1, 1), "mxfp4": (4.25 / 8, VALUE_BYTES)}


def count_experts(shape: str, num_steps: int) -> list[int]:
    """Returns, for each step, the number of experts that have at least one token, summed over the layers."""
    from pdserve.engine.backends.cuda import routing

    with tempfile.TemporaryDirectory() as parent:
        folder = write_shape(shape, parent)
        num_blocks = SEQUENCES * blocks_for(folder, PROMPT_TOKENS + num_steps, CUDA)
        backend = open_backend(
            folder,
            CUDA,
            load_format="dummy",
            enforce_eager=True,
            num_gpu_blocks_override=num_blocks,
            max_num_seqs=SEQUENCES,
        )
    pool = Pool(backend)
    texts = [random_prompt(PROMPT_TOKENS, SHAPES[shape]["vocab_size"]) for _ in range(SEQUENCES)]
    sequences = [pool.sequence(tokens) for tokens in texts]

    def extend_greedily(numbers: range) -> None:
        logits = backend.logits([sequences[number].up_to(len(texts[number])) for number in numbers])
        for number, token in zip(numbers, logits.argmax(-1).tolist(), strict=True):
            texts[number].append(token)

    for number in range(SEQUENCES):
        extend_greedily(range(number, number + 1))

    counts: list[int] = []
    route = routing.route

    def route_and_count(*arguments: Any, **keywords: Any) -> routing.Routes:
        routes = route(*arguments, **keywords)
        counts[-1] += len(routes.experts.unique())
        return routes

    with patch.object(routing, "route", route_and_count):
        for _ in range(num_steps):
            counts.append(0)
            extend_greedily(range(SEQUENCES))
    return counts


def weight_bytes(spec: ModelSpec, num_experts_read: float, quant_method: str | None) -> dict[str, float]:
    """Each matrix is read once. No scheme quantizes the head."""
    expert_weights = 0
    other_weights = 0
    for layer in spec.layers:
        other_weights += layer.mixer.num_weights + layer.mlp.num_active_weights
        if isinstance(layer.mlp, MoESpec):
            expert_weights = layer.mlp.expert_weights
            other_weights -= layer.mlp.config.top_k * expert_weights
    expert_bytes, other_bytes = WEIGHT_BYTES[quant_method]
    return {
        "experts": num_experts_read * expert_weights * expert_bytes,
        "other weights": other_weights * other_bytes + spec.vocab_size * spec.hidden_size * VALUE_BYTES,
    }


def cache_bytes(spec: ModelSpec) -> dict[str, float]:
    """Each sequence's KV is read at its mean length, or a window's. Every step reads a state, but few write it."""
    mean_length = PROMPT_TOKENS + STEPS / 2
    sizes = {"KV": 0.0, "states": 0.0}
    for group in spec.cache_groups():
        retention = group.cache.retention
        values = SEQUENCES * len(group.layers) * len(group.cache.shards) * group.cache.values_per_shard
        if isinstance(retention, State):
            sizes["states"] += (1 + 1 / (MAX_PENDING + 1)) * values * STATE_VALUE_BYTES
        else:
            length = min(mean_length, retention.size) if isinstance(retention, Window) else mean_length
            sizes["KV"] += values * length * VALUE_BYTES
    return sizes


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
    quant_method = SHAPES[options.shape].get("quantization_config", {}).get("quant_method")
    sizes = weight_bytes(spec, mean_experts, quant_method) | cache_bytes(spec)
    for name, size in sizes.items():
        print(f"{f'{name}, GB':24}{size / 1e9:8.2f}")
    print(f"{'limit, ms':24}{sum(sizes.values()) / options.bandwidth / 1e6:8.2f}")


if __name__ == "__main__":
    main()
