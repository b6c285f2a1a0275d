"""The standard loads on mini-sglang, in process and with no HTTP. It is imported from a checkout of its own."""

import sys
import tempfile
import time
from pathlib import Path

from benchmarks.loads import Figures, measure
from benchmarks.shapes import random_prompt, write_shape


def measure_peer(checkout: Path, shape: str, names: list[str], repeats: int) -> Figures:
    """Takes the GPU for the rest of the process's life."""
    sys.path.insert(0, str(checkout / "python"))
    from minisgl.core import SamplingParams
    from minisgl.llm import LLM

    with tempfile.TemporaryDirectory() as folder:
        engine = LLM(str(write_shape(shape, folder)), use_dummy_weight=True, attention_backend="fi")
    # Its own random weights are 50 times as large as ours, and a GPU's clock depends on the values it multiplies.
    for name, weight in engine.engine.model.state_dict().items():
        weight.normal_(1.0 if name.endswith("norm.weight") else 0.0, 0.02)

    def run(count: int, input_len: int, output_len: int) -> float:
        prompts = [random_prompt(input_len) for _ in range(count)]
        began = time.perf_counter()
        answers = engine.generate(prompts, SamplingParams(ignore_eos=True, max_tokens=output_len))
        duration_s = time.perf_counter() - began
        assert all(len(answer["token_ids"]) >= output_len - 1 for answer in answers)  # It drops a final EOS.
        return duration_s

    print(f"{shape} with random weights, on the peer")
    return measure(run, names, repeats)
