"""Times one layer's matrix multiplications on a GPU under a quantization scheme, against BF16 and other tilings.

    python -m benchmarks.tilings wint4 [--shape qwen3-30b-a3b] [--tokens 1 64]
    python -m benchmarks.tilings wint4 --tokens 1 --vary rows=4,8,16 warps=2,4,8
    python -m benchmarks.tilings fp8 --tokens 64 --vary rows=64,128 fill=0,2,4

`--vary` takes the fields in pdserve/engine/backends/cuda/quantized/tilings.py, and tries every combination.
"""

import argparse
import itertools
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import triton

from benchmarks.shapes import SHAPES
from pdserve.engine.backends.cuda import experts, routing
from pdserve.engine.backends.cuda.linear import apply_linear, norm_linear
from pdserve.engine.backends.cuda.ops import CudaWeightFactory
from pdserve.engine.backends.cuda.quantized import tilings
from pdserve.engine.layers.grouped_attention import GroupedAttention
from pdserve.engine.layers.layer import LayerSpec
from pdserve.engine.layers.mlp import MLPSpec
from pdserve.engine.layers.moe import MoESpec
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.models.config import read_config
from pdserve.engine.quantization.schemes import SCHEMES

_FACTORY = CudaWeightFactory(torch.bfloat16)
# Copies of a matrix take turns until they hold this many weights. With fewer, the GPU's cache would be measured.
_COLD_WEIGHTS = 400e6
_REPLAYS = 11

Call = Callable[[], Any]
# Takes a number of tokens, and returns a multiplication with each copy of the weights.
MakeCalls = Callable[[int], list[Call]]


def random_tensor(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def prepare_linear(
    scheme: str | None, *, outputs: int, inputs: int, normed: bool = False, gated: bool = False
) -> MakeCalls:
    weight = random_tensor(outputs, inputs) / 50
    norm_weight = random_tensor(inputs)
    num_copies = int(_COLD_WEIGHTS / outputs / inputs) + 1
    if scheme:
        matrix = SCHEMES[scheme](weight.float(), _FACTORY)
        copies = [_FACTORY.make_quantized_linear(matrix, None) for _ in range(num_copies)]
    else:
        copies = [_FACTORY.make_linear([weight.clone()], []) for _ in range(num_copies)]

    def make_calls(num_tokens: int) -> list[Call]:
        x = random_tensor(num_tokens, inputs)
        if not normed:
            return [partial(apply_linear, x, linear) for linear in copies]
        return [
            partial(norm_linear, x, random_tensor(*x.shape), norm_weight, 1e-6, linear, gated=gated)
            for linear in copies
        ]

    return make_calls


def prepare_experts(scheme: str | None, *, moe: MoESpec) -> MakeCalls:
    hidden = moe.hidden_size
    count = moe.config.num_experts
    gate_up = random_tensor(2 * moe.config.width, hidden) / 50
    down = random_tensor(hidden, moe.config.width) / 50
    if scheme:
        quantize = SCHEMES[scheme]
        gate_ups = [quantize(gate_up.float(), _FACTORY)] * count
        downs = [quantize(down.float(), _FACTORY)] * count
        mix = _FACTORY.make_quantized_experts(gate_ups, downs).mix
    else:
        gate, up = gate_up.chunk(2)
        mix = partial(experts.mix, experts=_FACTORY.make_experts([gate] * count, [up] * count, [down] * count))
    router = _FACTORY.make_router(random_tensor(count, hidden).float() / 50, None, moe.config, range(count))

    def make_calls(num_tokens: int) -> list[Call]:
        slots = torch.arange(num_tokens, dtype=torch.int32, device="cuda")
        batches = random_tensor(16, num_tokens, hidden)
        return [partial(mix, x, routing.route(x, router, slots), shared=None) for x in batches]

    return make_calls


def multiplications(layer: LayerSpec) -> dict[str, Callable[[str | None], MakeCalls]]:
    """Returns, for each of the layer's multiplications, a function that prepares it under a scheme."""
    attention = layer.mixer
    assert isinstance(attention, GroupedAttention)
    hidden = layer.hidden_size
    q_width = attention.total_heads * attention.head_dim
    kv_width = attention.total_kv_heads * attention.head_dim
    found: dict[str, Callable[[str | None], MakeCalls]] = {
        "qkv": partial(prepare_linear, outputs=q_width + 2 * kv_width, inputs=hidden, normed=True),
        "out": partial(prepare_linear, outputs=hidden, inputs=q_width),
    }
    if isinstance(layer.mlp, MoESpec):
        found["experts"] = partial(prepare_experts, moe=layer.mlp)
    elif isinstance(layer.mlp, MLPSpec):
        found["gate_up"] = partial(prepare_linear, outputs=2 * layer.mlp.width, inputs=hidden, normed=True, gated=True)
        found["down"] = partial(prepare_linear, outputs=hidden, inputs=layer.mlp.width)
    return found


def time_us(calls: list[Call]) -> float:
    calls[0]()  # This compiles the kernels, which must not happen during the capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    times_us = []
    for _ in range(_REPLAYS):
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times_us.append(start.elapsed_time(end) * 1000 / len(calls))
    return statistics.median(times_us)


@contextmanager
def changed_tiling(num_tokens: int, changes: dict[str, int]) -> Iterator[None]:
    chooser_name = "for_gemv" if num_tokens == 1 else "for_gemm"
    choose = getattr(tilings, chooser_name)
    with patch.object(tilings, chooser_name, lambda *args, **kwargs: replace(choose(*args, **kwargs), **changes)):
        yield


def read_values(text: str) -> list[tuple[str, int]]:
    name, values = text.split("=")
    return [(name, int(value)) for value in values.split(",")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scheme", choices=SCHEMES)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-8b")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 64, 256, 4096])
    parser.add_argument("--vary", nargs="+", type=read_values, default=[], metavar="FIELD=A,B")
    options = parser.parse_args()
    known_fields = [field.name for field in fields(tilings.GemvTiling if 1 in options.tokens else tilings.Tiling)]
    if any(name not in known_fields for values in options.vary for name, _ in values):
        parser.error(f"--vary takes {', '.join(known_fields)} for these numbers of tokens")
    variants: list[dict[str, int]] = [{}]
    if options.vary:
        variants += [dict(combination) for combination in itertools.product(*options.vary)]

    last_layer = read_config(SHAPES[options.shape]).layers[-1]  # A model's first layers may lack its experts.
    for name, prepare in multiplications(last_layer).items():
        make_plain_calls = prepare(None)
        make_quantized_calls = prepare(options.scheme)
        for num_tokens in options.tokens:
            baseline_us = time_us(make_plain_calls(num_tokens))
            for changes in variants:
                try:
                    with changed_tiling(num_tokens, changes):
                        took_us = time_us(make_quantized_calls(num_tokens))
                    result = f"{took_us:9.1f} us, {baseline_us / took_us:5.2f} times as fast as BF16"
                except triton.TritonError as error:
                    result = f"  {type(error).__name__}"
                print(f"{name:8}{num_tokens:6} tokens{result}  {changes or ''}", flush=True)


if __name__ == "__main__":
    main()
