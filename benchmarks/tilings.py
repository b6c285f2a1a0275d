"""Times one layer's products on a GPU under a quantization scheme, beside BF16 and under other tilings.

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
from pdserve.engine.backends.cuda.ops import TorchTensors
from pdserve.engine.backends.cuda.quantized import tilings
from pdserve.engine.models.config import ModelSpec, read_config
from pdserve.engine.models.decoder import Tensor
from pdserve.engine.quantization.schemes import SCHEMES

_TENSORS = TorchTensors(torch.bfloat16)
_COLD_WEIGHTS = 400e6  # Copies of a matrix take turns until they hold so many, or the cache would be measured.

Calls = Callable[[int], list[Callable[[], Any]]]  # from the number of tokens, to one product with each copy


def draw(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def linear_calls(scheme: str | None, outputs: int, inputs: int, normed: bool, gated: bool) -> Calls:
    weight = draw(outputs, inputs) / 50
    gain = draw(inputs)
    copies = range(int(_COLD_WEIGHTS / outputs / inputs) + 1)
    if scheme:
        matrix = SCHEMES[scheme](weight.float(), _TENSORS)
        layers = [_TENSORS.make_quantized_linear(matrix, None) for _ in copies]
    else:
        layers = [_TENSORS.make_linear([weight.clone()], []) for _ in copies]

    def calls(tokens: int) -> list[Callable[[], Any]]:
        x = draw(tokens, inputs)
        if normed:
            return [partial(norm_linear, x, draw(*x.shape), gain, 1e-6, layer, gated=gated) for layer in layers]
        return [partial(apply_linear, x, layer) for layer in layers]

    return calls


def expert_calls(scheme: str | None, config: ModelSpec) -> Calls:
    mixture = config.mixture
    hidden = config.hidden_size
    count = mixture.num_experts
    gate_up = draw(2 * mixture.width, hidden) / 50
    down = draw(hidden, mixture.width) / 50
    if scheme:
        stacks = ([SCHEMES[scheme](weight.float(), _TENSORS)] * count for weight in (gate_up, down))
        mix = partial(_TENSORS.make_quantized_experts(*stacks).mix, shared=None)
    else:
        held = _TENSORS.make_experts(*([weight] * count for weight in (*gate_up.chunk(2), down)))
        mix = partial(experts.mix, experts=held, shared=None)
    router = _TENSORS.make_router(draw(count, hidden).float() / 50, None, mixture, range(count))

    def calls(tokens: int) -> list[Callable[[], Any]]:
        slots = torch.arange(tokens, dtype=torch.int32, device="cuda")
        inputs = draw(16, tokens, hidden)
        return [partial(mix, x, routing.route(x, router, slots)) for x in inputs]

    return calls


def products(config: ModelSpec) -> dict[str, Callable[[str | None], Calls]]:
    hidden = config.hidden_size
    width = config.intermediate_size
    queries = config.num_heads * config.head_dim

    def linear(outputs: int, inputs: int, *, normed: bool = False, gated: bool = False) -> Callable[[Any], Calls]:
        return lambda scheme: linear_calls(scheme, outputs, inputs, normed, gated)

    qkv = linear(queries + 2 * config.num_kv_heads * config.head_dim, hidden, normed=True)
    attention = {"qkv": qkv, "out": linear(hidden, queries)}
    if config.mixture:
        return attention | {"experts": partial(expert_calls, config=config)}
    return attention | {"gate_up": linear(2 * width, hidden, normed=True, gated=True), "down": linear(hidden, width)}


def time_us(calls: list[Callable[[], Any]]) -> float:
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    times_us = []
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    for _ in range(11):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times_us.append(start.elapsed_time(end) * 1000 / len(calls))
    return statistics.median(times_us)


@contextmanager
def changed(chooser: str, changes: dict[str, int]) -> Iterator[None]:
    choose = getattr(tilings, chooser)
    with patch.object(tilings, chooser, lambda *given, **named: replace(choose(*given, **named), **changes)):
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
    known = [field.name for field in fields(tilings.VectorTiling if 1 in options.tokens else tilings.Tiling)]
    if any(values[0][0] not in known for values in options.vary):
        parser.error(f"--vary takes {', '.join(known)} for these numbers of tokens")
    variants = [{}, *(dict(each) for each in itertools.product(*options.vary) if each)]
    for name, make in products(read_config(SHAPES[options.shape])).items():
        plain = make(None)
        quantized = make(options.scheme)
        for tokens in options.tokens:
            baseline_us = time_us(plain(tokens))
            for changes in variants:
                try:
                    with changed("for_vector" if tokens == 1 else "for_product", changes):
                        took_us = time_us(quantized(tokens))
                    result = f"{took_us:9.1f} us, {baseline_us / took_us:5.2f} times as fast as BF16"
                except triton.TritonError as error:
                    result = f"  {type(error).__name__}"
                print(f"{name:8}{tokens:6} tokens{result}  {changes or ''}", flush=True)


if __name__ == "__main__":
    main()
