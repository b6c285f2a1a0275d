"""Steps on Paddle leak nothing, although each of Paddle's own ways to make a tensor from an array leaks a list."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest

from pdserve.common.sampling import Sampling
from pdserve.engine.backends.paddle.collectives import PaddleCollectives
from pdserve.engine.backends.paddle.library import from_host
from pdserve.engine.step import ScheduledSequence
from tests.reference.checkpoints import write_tiny
from tests.support.backends import open_backend

ROUNDS = 20


def lists_left_by(work):
    work()
    gc.disable()
    try:
        gc.collect(1)  # Whatever is in generation 1 after the next collection is then new.
        for _ in range(ROUNDS):
            work()
        gc.collect(0)
        return sum(type(each) is list for each in gc.get_objects(1))
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("glm4_moe", {"kv_cache_dtype": "fp8", "speculative_config": '{"method": "mtp"}'}),
        ("llama", {"quantization": "nvfp4"}),
    ],
)
def test_a_step_leaves_nothing(tmp_path, name, settings):
    backend = open_backend(write_tiny(tmp_path, name), **settings)
    step = [
        ScheduledSequence(n, start, [7], list(range(8 * n, 8 * n + 8)), Sampling(), propose=1)
        for n, start in enumerate([3, 99, 98])
    ]
    step.append(ScheduledSequence(3, 0, [1, 2, 3], [30], following=4, seal=True))
    assert lists_left_by(lambda: backend.launch(step).result()) < ROUNDS


def test_a_collective_leaves_nothing():
    group = PaddleCollectives(SimpleNamespace(all_reduce=np.copy, all_gather=np.copy))
    x = from_host(np.ones((2, 3), np.float32))
    assert lists_left_by(lambda: group.all_gather(group.all_reduce(x))) < ROUNDS
