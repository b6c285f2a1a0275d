"""Each backend against transformers' recorded logits."""

import gc
from pathlib import Path

import numpy as np
import pytest

from pdserve.common.sampling import Sampling
from pdserve.engine.step import ScheduledSequence
from tests.reference.checkpoints import POSITIONS, TINY, reference_prompt, smollm2_slice, write_tiny
from tests.support.backends import CUDA, EVERYWHERE, fill_with_nan, open_backend

REFERENCE = np.load(Path(__file__).parents[1] / "reference" / "logits.npz")


def item(tokens, start, end, blocks, block_size=16, **fields):
    return ScheduledSequence(
        0, start, tokens[start:end], blocks[: -(-end // block_size)], **{"sampling": Sampling(), **fields}
    )


def assert_close(logits, name, backend, rows=slice(None)):
    expected = REFERENCE[name][rows]
    error = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
    # In 16 bits we may be half again as far from FP32 as transformers is in BF16.
    tolerance = 1e-4 if backend.dtype == "float32" else 1.5 * REFERENCE[f"{name}.bf16_error"]
    print(f"{name} on {backend.name}: relative error {error:.2g}, tolerance {tolerance:.2g}")
    assert error <= tolerance


def logits_in_chunks(backend, prompt, block_size=16):
    """Chunks end at each kept position, so the last ones are decode steps. The blocks are scattered and hold NaN."""
    fill_with_nan(backend.pool, range(backend.capacity.num_blocks))
    blocks = np.random.RandomState(1).permutation(backend.capacity.num_blocks).tolist()
    ends = [position + 1 for position in POSITIONS]
    spans = zip([0, *ends], ends, strict=False)
    return np.concatenate([backend.logits([item(prompt, start, end, blocks, block_size)]) for start, end in spans])


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize("name", [*TINY, "slice"])
def test_logits_match_transformers(tmp_path, name, where):
    backend = open_backend(smollm2_slice() if name == "slice" else write_tiny(tmp_path, name), where)
    assert_close(logits_in_chunks(backend, reference_prompt(REFERENCE[name].shape[1])), name, backend)


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize("block_size", [1, 24, 64])
def test_other_block_sizes_and_shards_give_the_same_logits(tmp_path, where, block_size):
    backend = open_backend(write_tiny(tmp_path, shards=3), where, block_size=block_size, num_gpu_blocks_override=160)
    assert_close(logits_in_chunks(backend, reference_prompt(256), block_size), "llama", backend)


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize("name", ["llama", "ernie4_5_moe"])
def test_decodes_and_chunks_of_different_lengths_share_a_step(tmp_path, name, where):
    backend, prompt = open_backend(write_tiny(tmp_path, name), where, num_gpu_blocks_override=80), reference_prompt(256)
    fill_with_nan(backend.pool, range(80))
    blocks = [list(range(first, 80, 8)) for first in range(8)]
    # Rows of the reference, and where each sequence's part of the step starts: four decodes, then two chunks.
    starts = {1: 15, 6: 149, 2: 16, 4: 147, 3: 40, 5: 0}
    backend.logits([item(prompt, 0, start, blocks[row], sampling=None) for row, start in starts.items() if start])
    step = [item(prompt, start, POSITIONS[row] + 1, blocks[row]) for row, start in starts.items()]
    step.insert(5, item(prompt, 0, 30, blocks[7], sampling=None))
    assert_close(backend.logits(step), name, backend, list(starts))
    # Three decodes leave a graph of four with a row of padding.
    assert_close(backend.logits(step[:3]), name, backend, list(starts)[:3])


@pytest.mark.parametrize("where", EVERYWHERE)
def test_a_lent_partial_block_carries_nothing_of_its_previous_owner(tmp_path, where):
    backend = open_backend(write_tiny(tmp_path), where)
    fill_with_nan(backend.pool, [4, 5])
    backend.launch([item(reference_prompt(256), 0, 19, [4, 5], sampling=None, seal=True)]).result()
    content = bytearray(backend.pool.block_bytes)
    backend.pool.read([5], memoryview(content))
    by_token = np.frombuffer(content, np.uint8).reshape(2, 2, 2, 16, -1)  # kv_head, layer, k|v, token
    assert not by_token[..., 3:, :].any()
    assert by_token[..., :3, :].any(axis=-1).all()


def test_a_pool_on_a_paddle_device_moves_blocks_through_host_memory():
    from pdserve.engine.backends.paddle.pool import DevicePool

    pool, data = DevicePool(6, 4, 8, "float32"), np.arange(64, dtype=np.float32)
    pool.write([4, 1], memoryview(data).cast("B"))
    assert pool.rows.numpy().reshape(6, 32)[[4, 1]].reshape(-1).tolist() == data.tolist()
    out = bytearray(pool.block_bytes)
    pool.read([1], memoryview(out))
    assert np.frombuffer(out, np.float32).tolist() == data[32:].tolist()


def test_the_tiny_model_changes_its_output_when_any_one_block_is_swapped(tiny_model):
    """Otherwise the tests that compare its text could not notice a wrong block."""
    backend, prompt = open_backend(tiny_model), reference_prompt(256)[:129]
    backend.logits([item(prompt[::-1], 0, 128, list(range(20, 28)), sampling=None)])
    backend.logits([item(prompt, 0, 128, list(range(8)), sampling=None)])

    def answer(blocks):
        tokens = list(prompt)
        for _ in range(8):
            tokens += backend.launch([item(tokens, len(tokens) - 1, len(tokens), [*blocks, 8])]).result().tokens
        return tokens

    right = answer(list(range(8)))
    for swapped in range(8):
        assert answer([block + 20 * (block == swapped) for block in range(8)]) != right


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "ernie4_5_moe"])
@pytest.mark.parametrize("settings", [{"max_num_seqs": 4}, {"max_num_seqs": 256}, {"enforce_eager": True}], ids=str)
def test_steps_of_every_size_give_the_same_logits_whichever_graph_takes_them(tmp_path, name, settings):
    backend, prompt = open_backend(write_tiny(tmp_path, name), CUDA, **settings), reference_prompt(256)
    blocks = [list(range(first, 64, 4)) for first in range(4)]
    for rows in ([6, 5, 4, 3], [1], [6], [2, 3], [0, 1, 2], [3, 6, 4]):
        fill_with_nan(backend.pool, range(64))
        step = [item(prompt, 0, POSITIONS[row] + 1, held) for row, held in zip(rows, blocks, strict=False)]
        assert_close(backend.logits(step), name, backend, rows)


@pytest.mark.gpu
@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_gathered_contexts_give_the_logits_of_paged_ones_and_a_bad_one_spoils_only_itself(
    tmp_path, monkeypatch, name, kv_cache_dtype
):
    from pdserve.engine.backends.cuda import attention

    folder, prompt, results = write_tiny(tmp_path, name), reference_prompt(256), []
    blocks = [list(range(first, 64, 4)) for first in range(4)]
    for readers in (0, np.inf):
        monkeypatch.setattr(attention, "_LEAST_READERS", dict.fromkeys((False, True), readers))
        backend = open_backend(folder, CUDA, kv_cache_dtype=kv_cache_dtype, max_num_seqs=4)
        fill_with_nan(backend.pool, range(64))
        backend.logits([item(prompt, 0, end, blocks[n], sampling=None) for n, end in enumerate([15, 37])])
        spans = [(15, 16), (37, 150), (0, 100), (16, 50)]  # Nothing has written the last one's first block.
        *logits, spoiled = backend.logits([item(prompt, *span, held) for span, held in zip(spans, blocks, strict=True)])
        assert readers or np.isnan(spoiled).all()
        results.append(np.array(logits))
    if kv_cache_dtype == "auto":
        assert_close(results[0], name, backend, [1, 6, 3])
    assert np.linalg.norm(results[0] - results[1]) < 0.05 * np.linalg.norm(results[1])


@pytest.mark.gpu
def test_a_backend_loads_while_the_graphs_of_the_last_await_collection(tiny_model, monkeypatch):
    from pdserve.engine.backends.cuda.graphs import PiecewiseGraph

    open_backend(tiny_model, CUDA)
    enabled, begin = [], PiecewiseGraph._begin
    monkeypatch.setattr(PiecewiseGraph, "_begin", lambda self: (enabled.append(gc.isenabled()), begin(self)))
    open_backend(tiny_model, CUDA)
    assert enabled and not any(enabled) and gc.isenabled()


@pytest.mark.gpu
@pytest.mark.parametrize("eager", [False, True])
def test_a_step_launched_before_the_last_has_ended_is_fed_its_token(tmp_path, eager):
    backend = open_backend(write_tiny(tmp_path), CUDA, enforce_eager=eager)
    prompts, blocks = [reference_prompt(256)[n : n + 20] for n in range(3)], [[0, 1], [2, 3], [4, 5]]
    first = [item(prompt, 0, 20, held) for prompt, held in zip(prompts, blocks, strict=True)]
    fed = [ScheduledSequence(0, 20, [0], blocks[row], Sampling(), feed=row) for row in (2, 0, 1)]
    samples, overlapped = (future.result().tokens for future in [backend.launch(first), backend.launch(fed)])
    told = [ScheduledSequence(0, 20, [samples[row]], blocks[row], Sampling()) for row in (2, 0, 1)]
    assert overlapped == backend.launch(told).result().tokens
