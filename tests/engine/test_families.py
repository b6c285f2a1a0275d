"""Every checkpoint in tests/reference/families gives the logits of transformers, however its work is divided."""

import numpy as np
import pytest

from pdserve.engine.models.config import read_config
from tests.engine.test_backends import PROMPT, assert_close, logits_in_chunks
from tests.engine.test_sharding import distance, run_ranks
from tests.reference.checkpoints import POSITIONS, recorded_logits, tiny_config, write_tiny
from tests.reference.families import FILE_BY_CHECKPOINT
from tests.support.backends import CPU, EVERYWHERE, blocks_for, fill_with_nan, open_backend
from tests.support.oracle import all_logits
from tests.support.steps import Pool

# The keys are rows of the reference, and the values are where each sequence starts: four decodes, then two chunks.
STARTS = {1: 15, 6: 149, 2: 16, 4: 147, 3: 40, 5: 0}


@pytest.fixture(scope="module", params=FILE_BY_CHECKPOINT)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def folder(name, tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp(name), name)


def open_for_prompts(folder, where, *, num_prompts=1, **settings):
    num_blocks = num_prompts * blocks_for(folder, len(PROMPT), where | settings)
    return open_backend(folder, where, num_gpu_blocks_override=num_blocks, **settings)


@pytest.mark.parametrize("where", EVERYWHERE)
def test_chunks_and_mixed_steps_match_transformers(name, folder, where):
    backend = open_for_prompts(folder, where, num_prompts=len(STARTS) + 1)
    assert_close(logits_in_chunks(backend, PROMPT), name, backend)
    assert_close(all_logits(backend, PROMPT, first=POSITIONS[-3]), name, backend, slice(-3, None))

    fill_with_nan(backend.pool, range(backend.capacity.num_blocks))
    pool = Pool(backend)
    sequences = {row: pool.sequence(PROMPT) for row in STARTS}
    backend.logits([sequences[row].up_to(start, sampling=None) for row, start in STARTS.items() if start])
    step = [sequences[row].up_to(POSITIONS[row] + 1, in_place=False) for row in STARTS]
    step.insert(5, pool.sequence(PROMPT).up_to(30, sampling=None))
    assert_close(backend.logits(step), name, backend, list(STARTS))
    # Three decodes leave a row of padding in the graph for four.
    assert_close(backend.logits(step[:3]), name, backend, list(STARTS)[:3])


@pytest.mark.parametrize("where", EVERYWHERE)
def test_other_block_sizes_match_transformers(name, folder, where):
    # The checkpoints take turns, since each size costs a load and, on a GPU, a compilation.
    sizes = (24, 64, 4)
    block_size = sizes[list(FILE_BY_CHECKPOINT).index(name) % len(sizes)]
    backend = open_for_prompts(folder, where, block_size=block_size)
    assert_close(logits_in_chunks(backend, PROMPT, block_size), name, backend)


@pytest.mark.parametrize("size", [2, 4])
def test_ranks_match_transformers(name, folder, size):
    expert_parallel = size == 4 and read_config(tiny_config(name)).has_experts
    logits, _ = run_ranks(folder, size, expert_parallel)
    recorded, _ = recorded_logits(name)
    assert distance(logits, recorded[-1]) < 1e-4


def test_dummy_weights_give_logits_of_a_usual_size(folder):
    backend = open_for_prompts(folder, CPU, load_format="dummy")
    (logits,) = backend.logits([Pool(backend).sequence(PROMPT).up_to(70)])
    assert np.isfinite(logits).all()
    assert 0.1 < logits.std() < 100
