"""The model cut into ranks, which are threads here, against transformers and against the whole."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.common.sampling import Sampling
from pdserve.common.settings import EngineSettings
from pdserve.engine.models.config import read_config
from pdserve.engine.models.loader import load_decoder
from pdserve.engine.models.shard import Shard
from pdserve.engine.step import ScheduledSequence
from tests.engine.test_backends import REFERENCE
from tests.reference.checkpoints import TINY, reference_prompt, write_tiny


@dataclass
class Threads:
    rank: int
    parts: list
    barrier: threading.Barrier

    def all_reduce(self, x):
        first, *others = self._exchange(x)
        return sum(others, first)

    def all_gather(self, x):
        from pdserve.engine.backends.paddle.library import paddle

        return paddle.concat(self._exchange(x), axis=1)

    def _exchange(self, x):
        self.parts[self.rank] = x
        self.barrier.wait()
        parts = list(self.parts)
        self.barrier.wait()
        return parts


def run_ranks(folder, size, expert_parallel=False, **settings):
    """The logits after the reference's prompt, on which the ranks agree, and the identity of the weights."""
    from pdserve.engine.backends.paddle.library import paddle
    from pdserve.engine.backends.paddle.ops import PaddleOps, PaddleTensors, apply_linear
    from pdserve.engine.backends.paddle.pool import Rows

    files, parts, barrier = ModelFiles(folder, ""), [None] * size, threading.Barrier(size, timeout=60)
    step = [ScheduledSequence(0, 0, reference_prompt(256), list(range(10)), Sampling())]
    configs = [
        read_config(files.read_json("config.json")).sharded(Shard(n, size, expert_parallel)) for n in range(size)
    ]
    groups = [Threads(rank, parts, barrier) if size > 1 else None for rank in range(size)]
    loaded = [
        load_decoder(files, config, EngineSettings(**settings), PaddleTensors("float32"), group)
        for config, group in zip(configs, groups, strict=True)
    ]

    def run(rank):
        config, (decoder, _) = configs[rank], loaded[rank]
        rows = Rows(paddle.zeros([10 * np.prod(config.block_shape(16)[:-1]), config.head_dim]))
        ops = PaddleOps(step, config, config.rope.table(config.head_dim, 160), rows, 16)
        return decoder.logits(decoder.forward(ops, sample=True), apply_linear).numpy()[0]

    with ThreadPoolExecutor(size) as pool:
        first, *others = pool.map(run, range(size))
    assert all((first == other).all() for other in others)
    return first, loaded[0][1]


def distance(logits, expected):
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)


SPARSE = ["qwen3_moe", "ernie4_5_moe", "glm4_moe"]


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(
    ("name", "whole_experts"), [("llama-biased", False), *((name, whole) for name in SPARSE for whole in (False, True))]
)
def test_ranks_match_transformers(tmp_path, name, whole_experts, size):
    logits, weights = run_ranks(write_tiny(tmp_path, name), size, whole_experts)
    assert distance(logits, REFERENCE[name][-1]) < 1e-4
    assert weights == run_ranks(tmp_path, 1)[1]


@pytest.mark.parametrize(("size", "whole_experts", "vocab_size"), [(2, False, 256), (4, True, 258)])
def test_dummy_weights_are_one_model_at_every_size(tmp_path, size, whole_experts, vocab_size):
    folder = write_tiny(tmp_path, "glm4_moe", vocab_size=vocab_size)
    whole, identity = run_ranks(folder, 1, load_format="dummy")
    logits, weights = run_ranks(folder, size, whole_experts, load_format="dummy")
    assert distance(logits, whole) < 1e-5
    assert weights == identity


def test_a_rank_has_its_own_heads_and_the_whole_model_s_digest():
    whole = read_config(TINY["llama"] | {"num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536})
    part = whole.sharded(Shard(2, 3))
    assert (part.num_heads, part.block_shape(16)) == (3, (1, 2, 2, 16, 64))
    assert (part.digest(), part.attention_share) == (whole.digest(), whole.attention_share)


@pytest.mark.parametrize(
    ("name", "change", "shard", "words"),
    [
        ("llama", {}, Shard(0, 3), "3 does not divide this model's 4 attention heads; these sizes work: 1, 2, 4$"),
        ("llama", {"num_attention_heads": 12, "num_key_value_heads": 3}, Shard(0, 2), "3 KV heads"),
        ("llama", {"intermediate_size": 178}, Shard(0, 4), "MLP width of 178; these sizes work: 1, 2$"),
        ("llama", {}, Shard(0, 2, expert_parallel=True), "this model is dense"),
        ("qwen3_moe", {"moe_intermediate_size": 50}, Shard(0, 4), "expert width of 50"),
        ("qwen3_moe", {"num_experts": 6}, Shard(0, 4, expert_parallel=True), "6 experts; these sizes work: 1, 2$"),
    ],
)
def test_a_size_that_does_not_divide_the_model_is_refused(name, change, shard, words):
    with pytest.raises(UserError, match=words):
        read_config(TINY[name] | change).sharded(shard)
