"""Whole clusters on a GPU, on each backend that is installed."""

import json
import random

import pytest

from pdserve.common.sampling import Sampling
from tests.reference.checkpoints import smollm2_slice, write_tiny
from tests.support.backends import ON_GPUS
from tests.support.cluster import pdctl, up
from tests.support.oracle import Oracle

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1500)]

# In logit units: a few BF16 steps at these models' logits. A wrong block costs several units.
BF16_TOLERANCE = 0.25


@pytest.fixture(params=["tiny", "slice"])
def model(request, tiny_model):
    """The slice has real weights, whose outliers are hard in 16 bits. The tiny model needs no download."""
    return smollm2_slice() if request.param == "slice" else tiny_model


def read_config(model):
    return json.loads((model / "config.json").read_text())


def flags_for(where):
    return [f"--{name}={value}" for name, value in where.items()]


def run_and_check(cluster, oracle, vocab, lengths):
    """Each prompt runs twice, so the second round starts from the prefix cache. Half of them are sampled."""
    rng = random.Random(0)
    prompts = [rng.choices(range(vocab), k=length) for length in lengths]
    for _ in range(2):
        answers = [cluster.ask(p, 20 + 3 * i, Sampling(float(i % 2), seed=i)) for i, p in enumerate(prompts)]
        for answer in answers:
            assert max(oracle.shortfalls(answer.prompt, answer.result(), answer.sampling)) <= BF16_TOLERANCE
    return cluster.settled()


@pytest.mark.parametrize("where", ON_GPUS)
@pytest.mark.parametrize("protocol", ["ipc", "tcp"])
def test_two_nodes_serve_the_reference_text(tmp_path, model, where, protocol):
    if protocol == "ipc" and where["backend"] != "cuda":
        pytest.skip("only the cuda backend's pools can be mapped")
    flags = [f"--model={model}", f"--cache-transfer-protocol={protocol}", "--remote-prefill-min-tokens=0"]
    flags += ["--num-gpu-blocks-override=400", "--max-num-batched-tokens=512", "--poison-freed-blocks"]
    with up(tmp_path, *flags, *flags_for(where), timeout_s=1200) as cluster:
        run_and_check(
            cluster, Oracle(model, where), read_config(model)["vocab_size"], [1, 15, 16, 17, 33, 100, 700, 2000]
        )
        assert set(cluster.node("decode")["paths"].values()) == {{"ipc": "cuda_ipc", "tcp": "tcp"}[protocol]}
        assert "failed" not in cluster.process.log
        assert pdctl("doctor", f"--url={cluster.url}").returncode == 0


@pytest.mark.parametrize("where", [each for each in ON_GPUS if each.id == "cuda"])
def test_two_nodes_serve_with_fp8_kv_and_move_half_the_bytes(tmp_path, model, where):
    flags = [f"--model={model}", "--kv-cache-dtype=fp8", "--remote-prefill-min-tokens=0"]
    flags += ["--num-gpu-blocks-override=400", "--max-num-batched-tokens=512", "--poison-freed-blocks"]
    with up(tmp_path, *flags, *flags_for(where), timeout_s=1200) as cluster:
        oracle = Oracle(model, where | {"kv_cache_dtype": "fp8"}, 2 * BF16_TOLERANCE)
        tokens = list(range(97))
        assert oracle.agrees(tokens, cluster.ask(tokens, 20).result())
        cluster.settled()
        config = read_config(model)
        values_per_token = config["num_hidden_layers"] * 2 * config["num_key_value_heads"] * 64
        assert cluster.node("decode")["kv_bytes_received"] == 96 * values_per_token


@pytest.mark.parametrize("where", ON_GPUS)
@pytest.mark.parametrize(
    "flags",
    [
        "--gpu-memory-utilization=0.05",
        "--gpu-memory-utilization=0.05 --enforce-eager",
        "--gpu-memory-utilization=0.05 --no-enable-prefix-caching",
        "--gpu-memory-utilization=0.05 --enforce-eager --no-enable-prefix-caching",
        "--num-gpu-blocks-override=40 --swap-space=0.01 --poison-freed-blocks",
    ],
)
def test_graphs_the_memory_profile_and_the_cache_work_in_every_combination(tmp_path, where, flags):
    model = write_tiny(tmp_path / "model")
    with up(tmp_path, model, *flags.split(), *flags_for(where), command="serve", timeout_s=1200) as cluster:
        run_and_check(cluster, Oracle(model, where), 256, range(1, 300, 15))
