"""Each backend gives the logits that were recorded from transformers."""

import gc
from pathlib import Path

import numpy as np
import pytest

from pdserve.common.arithmetic import ceil_div
from pdserve.common.sampling import Sampling
from pdserve.engine.step import ScheduledSequence
from tests.reference.checkpoints import (
    POSITIONS,
    TINY,
    VOCAB,
    recorded_logits,
    reference_prompt,
    smollm2_slice,
    write_tiny,
)
from tests.support.backends import CUDA, EVERYWHERE, fill_with_nan, open_backend
from tests.support.steps import Pool

REFERENCE = np.load(Path(__file__).parents[1] / "reference" / "logits.npz")
PROMPT = reference_prompt(VOCAB)


def item(tokens, start, end, blocks, block_size=16, **fields):
    """Schedules `tokens[start:end]`, with only the blocks that it needs. It samples unless `sampling` is None."""
    needed_blocks = blocks[: ceil_div(end, block_size)]
    return ScheduledSequence(0, start, tokens[start:end], needed_blocks, **{"sampling": Sampling(), **fields})


def interleaved_tables(num_tables, num_blocks):
    return [list(range(first, num_blocks, num_tables)) for first in range(num_tables)]


def assert_close(logits, name, backend, rows=slice(None)):
    recorded, bf16_error = recorded_logits(name)
    expected = recorded[rows]
    error = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
    # In 16 bits we may be half again as far from FP32 as transformers is in BF16.
    tolerance = 1e-4 if backend.dtype == "float32" else 1.5 * bf16_error
    print(f"{name} on {backend.name}: relative error {error:.2g}, tolerance {tolerance:.2g}")
    assert error <= tolerance


def logits_in_chunks(backend, prompt, block_size=16):
    """A chunk ends at each recorded position, so the last ones are decodes. The blocks are scattered and hold NaN."""
    fill_with_nan(backend.pool, range(backend.capacity.num_blocks))
    sequence = Pool(backend, block_size).sequence(prompt)
    return np.concatenate([backend.logits([sequence.up_to(position + 1)]) for position in POSITIONS])


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize("name", [*TINY, "slice"])
def test_logits_match_transformers(tmp_path, name, where):
    backend = open_backend(smollm2_slice() if name == "slice" else write_tiny(tmp_path, name), where)
    prompt = reference_prompt(vocab_size=REFERENCE[name].shape[1])
    assert_close(logits_in_chunks(backend, prompt), name, backend)


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize("block_size", [1, 24, 64])
def test_other_block_sizes_and_shards_give_the_same_logits(tmp_path, where, block_size):
    backend = open_backend(write_tiny(tmp_path, shards=3), where, block_size=block_size, num_gpu_blocks_override=160)
    assert_close(logits_in_chunks(backend, PROMPT, block_size), "llama", backend)


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize("name", ["llama", "ernie4_5_moe"])
def test_decodes_and_chunks_of_different_lengths_share_a_step(tmp_path, name, where):
    backend = open_backend(write_tiny(tmp_path, name), where, num_gpu_blocks_override=80)
    fill_with_nan(backend.pool, range(80))
    tables = interleaved_tables(8, num_blocks=80)
    # The keys are rows of the reference, and the values are where each sequence starts: four decodes, then two chunks.
    starts = {1: 15, 6: 149, 2: 16, 4: 147, 3: 40, 5: 0}
    backend.logits([item(PROMPT, 0, start, tables[row], sampling=None) for row, start in starts.items() if start])
    step = [item(PROMPT, start, POSITIONS[row] + 1, tables[row]) for row, start in starts.items()]
    step.insert(5, item(PROMPT, 0, 30, tables[7], sampling=None))
    assert_close(backend.logits(step), name, backend, list(starts))
    # Three decodes leave a row of padding in the graph for four.
    assert_close(backend.logits(step[:3]), name, backend, list(starts)[:3])


@pytest.mark.parametrize("where", EVERYWHERE)
def test_tables_with_ids_give_the_same_logits_as_they_grow_and_take_turns(tiny_model, where):
    """There are more tables than a backend with this --max-num-seqs keeps on its device."""
    backend = open_backend(tiny_model, where, max_num_seqs=2)
    fill_with_nan(backend.pool, range(64))
    tables = interleaved_tables(6, num_blocks=60)
    start = 0
    for row, position in enumerate(POSITIONS):
        pairs = [(0, 1), (2, 3), (4, 5)] if row % 2 else [(5, 4), (3, 0), (1, 2)]
        for pair in pairs:
            step = [item(PROMPT, start, position + 1, tables[number], table_id=number + 1) for number in pair]
            logits = backend.logits(step)
            assert_close(logits, "llama", backend, [row, row])
        start = position + 1


@pytest.mark.parametrize("where", EVERYWHERE)
def test_a_lent_partial_block_carries_nothing_of_its_previous_owner(tiny_model, where):
    backend = open_backend(tiny_model, where)
    fill_with_nan(backend.pool, [4, 5])
    backend.launch([item(PROMPT, 0, 19, [4, 5], sampling=None, seal=True)]).result()
    content = bytearray(backend.pool.block_bytes)
    backend.pool.read([5], memoryview(content))
    by_token = np.frombuffer(content, np.uint8).reshape(2, 2, 2, 16, -1)  # [kv_head, layer, k|v, token, byte]
    assert not by_token[..., 3:, :].any()
    assert by_token[..., :3, :].any(axis=-1).all()


def test_a_pool_on_a_paddle_device_moves_blocks_through_host_memory():
    from pdserve.engine.backends.paddle.pool import DevicePool, view_as_rows

    pool = DevicePool(num_blocks=6, values_per_block=32, dtype="float32")
    rows = view_as_rows(pool, width=8, fp8=False)
    data = np.arange(1, 65, dtype=np.float32)
    pool.write([4, 1], memoryview(data).cast("B"))
    assert pool.blocks.numpy()[[4, 1]].reshape(-1).tolist() == data.tolist()
    rows.wipe(np.array([4]))  # This is the first row of block 1.
    out = bytearray(pool.block_bytes)
    pool.read([1], memoryview(out))
    assert np.frombuffer(out, np.float32).tolist() == [0] * 8 + data[40:].tolist()


def test_the_tiny_model_changes_its_output_when_any_one_block_is_swapped(tiny_model):
    """Otherwise the tests that compare its text could not notice a wrong block."""
    backend = open_backend(tiny_model)
    prompt = PROMPT[:129]
    right_blocks = list(range(8))
    wrong_blocks = list(range(20, 28))
    backend.logits([item(prompt[::-1], 0, 128, wrong_blocks, sampling=None)])
    backend.logits([item(prompt, 0, 128, right_blocks, sampling=None)])

    def answer(blocks):
        tokens = list(prompt)
        for _ in range(8):
            tokens += backend.launch([item(tokens, len(tokens) - 1, len(tokens), [*blocks, 8])]).result().tokens
        return tokens

    right_answer = answer(right_blocks)
    for index in range(8):
        blocks = list(right_blocks)
        blocks[index] = wrong_blocks[index]
        assert answer(blocks) != right_answer


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "ernie4_5_moe"])
@pytest.mark.parametrize("settings", [{"max_num_seqs": 4}, {"max_num_seqs": 256}, {"enforce_eager": True}], ids=str)
def test_steps_of_every_size_give_the_same_logits_whichever_graph_takes_them(tmp_path, name, settings):
    backend = open_backend(write_tiny(tmp_path, name), CUDA, **settings)
    tables = interleaved_tables(4, num_blocks=64)
    for rows in ([6, 5, 4, 3], [1], [6], [2, 3], [0, 1, 2], [3, 6, 4]):
        fill_with_nan(backend.pool, range(64))
        step = [item(PROMPT, 0, POSITIONS[row] + 1, table) for row, table in zip(rows, tables, strict=False)]
        assert_close(backend.logits(step), name, backend, rows)


@pytest.mark.gpu
@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_gathered_contexts_give_the_logits_of_paged_ones_and_a_bad_one_spoils_only_itself(
    tmp_path, monkeypatch, name, kv_cache_dtype
):
    from pdserve.engine.backends.cuda import flashinfer_chunks

    folder = write_tiny(tmp_path, name)
    tables = interleaved_tables(4, num_blocks=64)

    def run(min_reads_to_gather):
        monkeypatch.setattr(flashinfer_chunks, "_MIN_READS_TO_GATHER", min_reads_to_gather)
        monkeypatch.setattr(flashinfer_chunks, "_MIN_READS_TO_GATHER_FP8", min_reads_to_gather)
        backend = open_backend(folder, CUDA, kv_cache_dtype=kv_cache_dtype, max_num_seqs=4)
        fill_with_nan(backend.pool, range(64))
        backend.logits([item(PROMPT, 0, 15, tables[0], sampling=None), item(PROMPT, 0, 37, tables[1], sampling=None)])
        spans = [(15, 16), (37, 150), (0, 100), (16, 50)]  # Nothing has written the last one's first block.
        step = [item(PROMPT, start, end, table) for (start, end), table in zip(spans, tables, strict=True)]
        return backend, backend.logits(step)

    backend, gathered = run(min_reads_to_gather=0)
    _, paged = run(min_reads_to_gather=np.inf)
    assert np.isnan(gathered[3]).all()
    if kv_cache_dtype == "auto":
        assert_close(gathered[:3], name, backend, [1, 6, 3])
    assert np.linalg.norm(gathered[:3] - paged[:3]) < 0.05 * np.linalg.norm(paged[:3])


@pytest.mark.gpu
def test_a_backend_loads_while_the_graphs_of_the_last_await_collection(tiny_model, monkeypatch):
    import torch

    open_backend(tiny_model, CUDA)
    was_gc_enabled = []
    capture_begin = torch.cuda.CUDAGraph.capture_begin

    def note_and_begin(graph, **options):
        was_gc_enabled.append(gc.isenabled())
        capture_begin(graph, **options)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", note_and_begin)
    open_backend(tiny_model, CUDA)
    assert set(was_gc_enabled) == {False}
    assert gc.isenabled()


@pytest.mark.gpu
@pytest.mark.parametrize("eager", [False, True])
def test_a_step_launched_before_the_last_has_ended_is_fed_its_token_and_its_new_block(tiny_model, eager):
    backend = open_backend(tiny_model, CUDA, enforce_eager=eager)
    fill_with_nan(backend.pool, range(9))
    tables = interleaved_tables(3, num_blocks=9)
    prompts = [item(PROMPT[number:], 0, 32, tables[number], table_id=number + 1) for number in range(3)]
    order = (2, 0, 1)
    fed = [ScheduledSequence(0, 32, [0], tables[row], Sampling(), feed=row, table_id=row + 1) for row in order]
    first = backend.launch(prompts)
    second = backend.launch(fed)
    samples = first.result().tokens
    overlapped = second.result().tokens
    told = [ScheduledSequence(0, 32, [samples[row]], tables[row], Sampling()) for row in order]
    assert overlapped == backend.launch(told).result().tokens
