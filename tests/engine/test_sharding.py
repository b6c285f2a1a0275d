"""A model that is cut into ranks gives the logits of transformers and of the whole model. Ranks are threads here."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.common.settings import EngineSettings
from pdserve.engine.backends.base import load_backend
from pdserve.engine.cache.groups import BlockLayout
from pdserve.engine.models.config import read_config
from pdserve.engine.models.shard import Shard
from tests.engine.test_backends import REFERENCE
from tests.reference.checkpoints import TINY, VOCAB, reference_prompt, write_tiny
from tests.support.backends import CPU, blocks_for
from tests.support.steps import Pool

WITH_EXPERTS = ["qwen3_moe", "ernie4_5_moe", "glm4_moe"]


@dataclass
class ThreadRanks:
    """Stands in for a `HostGroup`."""

    rank: int
    size: int
    arrays: list
    barrier: threading.Barrier

    def all_reduce(self, x):
        first, *others = self._exchange(x)
        return sum(others, first)

    def all_gather(self, x):
        return np.concatenate(self._exchange(x), axis=1)

    def _exchange(self, x):
        self.arrays[self.rank] = x
        self.barrier.wait()
        arrays = list(self.arrays)
        self.barrier.wait()
        return arrays


def run_ranks(folder, size, expert_parallel=False, *, prompt=None, media=(), **settings):
    """Returns the logits after the prompt, on which all ranks agree, and the identity of the weights."""
    files = ModelFiles(folder, "")
    spec = read_config(files.read_json("config.json"))
    prompt = prompt or reference_prompt(VOCAB)
    settings = EngineSettings(**CPU, num_gpu_blocks_override=blocks_for(folder, len(prompt), CPU), **settings)
    arrays = [None] * size
    barrier = threading.Barrier(size, timeout=60)
    backends = []
    for rank in range(size):
        ranks = ThreadRanks(rank, size, arrays, barrier)
        backends.append(load_backend(files, spec.sharded(Shard(rank, size, expert_parallel)), settings, ranks))

    step = [Pool(backends[0]).sequence(prompt, media).up_to(len(prompt))]
    with ThreadPoolExecutor(size) as threads:
        first, *others = threads.map(lambda backend: backend.logits(step)[0], backends)
    assert all((first == other).all() for other in others)
    return first, backends[0].weights


def distance(logits, expected):
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(
    ("name", "expert_parallel"),
    [("llama-biased", False), *((name, parallel) for name in WITH_EXPERTS for parallel in (False, True))],
)
def test_ranks_match_transformers(tmp_path, name, expert_parallel, size):
    logits, weights = run_ranks(write_tiny(tmp_path, name), size, expert_parallel)
    assert distance(logits, REFERENCE[name][-1]) < 1e-4
    _, weights_of_one_rank = run_ranks(tmp_path, size=1)
    assert weights == weights_of_one_rank


@pytest.mark.parametrize(("size", "expert_parallel", "vocab_size"), [(2, False, 256), (4, True, 258)])
def test_dummy_weights_are_one_model_at_every_size(tmp_path, size, expert_parallel, vocab_size):
    folder = write_tiny(tmp_path, "glm4_moe", vocab_size=vocab_size)
    expected_logits, expected_weights = run_ranks(folder, size=1, load_format="dummy")
    logits, weights = run_ranks(folder, size, expert_parallel, load_format="dummy")
    assert distance(logits, expected_logits) < 1e-5
    assert weights == expected_weights


def test_a_rank_has_its_own_heads_and_the_whole_model_s_digest():
    whole = read_config(TINY["llama"] | {"num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536})
    part = whole.sharded(Shard(rank=2, size=3))
    (group,) = part.cache_groups()
    assert group.layers == (0, 1)
    assert group.cache.shards == range(2, 3)
    assert BlockLayout([group], block_size=16, value_bytes=2).block_bytes == 2 * 2 * 16 * 64 * 2
    assert part.layers[0].mixer.num_heads(part.shard) == 3
    assert part.digest() == whole.digest()
    assert part.attention_share == whole.attention_share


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
