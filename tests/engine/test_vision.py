"""Each multimodal family gives the logits of transformers, from the bytes of two images and a video on."""

import numpy as np
import pytest
from msgspec.structs import replace

from pdserve.engine.models.patch_grid import WindowRun
from pdserve.engine.step import MediaUse
from tests.engine.test_predictor import Rig
from tests.engine.test_sharding import distance, run_ranks
from tests.reference.checkpoints import write_tiny_multimodal
from tests.reference.drafts import MTP, write_predicting
from tests.reference.media import MULTIMODAL, process, recorded
from tests.support.backends import CPU, EVERYWHERE, blocks_for, fill_with_nan, open_backend
from tests.support.steps import Pool


@pytest.fixture(scope="module", params=MULTIMODAL)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def folder(name, tmp_path_factory):
    return write_tiny_multimodal(tmp_path_factory.mktemp(name), name)


@pytest.fixture(scope="module")
def prompt(name, folder):
    tokens, media = process(folder)
    assert tokens == recorded(name).tokens
    return tokens, media


def open_for(folder, where, tokens, **settings):
    backend = open_backend(
        folder, where, num_gpu_blocks_override=10 * blocks_for(folder, len(tokens), where), **settings
    )
    fill_with_nan(backend.pool, range(backend.capacity.num_blocks))
    return backend


@pytest.mark.parametrize("where", EVERYWHERE)
def test_chunks_decodes_and_mixed_steps_match_transformers(name, folder, prompt, where):
    tokens, media = prompt
    reference = recorded(name)
    ends = [position + 1 for position in reference.positions]
    backend = open_for(folder, where, tokens)
    tolerance = 1e-4 if backend.dtype == "float32" else 1.5 * reference.bf16_error
    pool = Pool(backend)

    # The chunks begin and end within spans. One of them is a single token of an image, and the last are decodes.
    sequence = pool.sequence(tokens, media)
    logits = np.concatenate([backend.logits([sequence.up_to(end)]) for end in ends])
    print(f"{name} on {backend.name}: error {distance(logits, reference.logits):.2g}, tolerance {tolerance:.2g}")
    assert distance(logits, reference.logits) <= tolerance

    # One step has all the rows: decodes, a single token of an image, chunks from within spans, and whole prompts.
    single_rows = [row for row in range(1, len(ends)) if ends[row - 1] + 1 == ends[row]]
    starts_by_row = {row: ends[row - 1] for row in single_rows}
    starts_by_row |= {row: ends[0] if row % 2 else 0 for row in range(len(ends)) if row not in single_rows}
    sequences = {row: pool.sequence(tokens, media) for row in starts_by_row}
    backend.logits([sequences[row].up_to(start, sampling=None) for row, start in starts_by_row.items() if start])
    logits = backend.logits([sequence.up_to(ends[row]) for row, sequence in sequences.items()])
    assert distance(logits, reference.logits[list(starts_by_row)]) <= tolerance


def test_two_ranks_match_transformers(name, folder, prompt):
    tokens, media = prompt
    logits, _ = run_ranks(folder, size=2, prompt=tokens, media=media)
    assert distance(logits, recorded(name).logits[-1]) < 1e-4


def test_dummy_weights_give_logits_of_a_usual_size(folder, prompt):
    tokens, media = prompt
    backend = open_for(folder, CPU, tokens, load_format="dummy")
    (logits,) = backend.logits([Pool(backend).sequence(tokens, media).up_to(len(tokens))])
    assert 0.1 < logits.std() < 100


@pytest.mark.parametrize("where", EVERYWHERE)
def test_evicted_items_make_room_for_others(tmp_path, where):
    folder = write_tiny_multimodal(tmp_path, "qwen3_vl")
    _, media = process(folder)
    (wide, wide_pixels), (frames, frames_pixels), *_, (tall, tall_pixels) = media
    # The cache is full whenever it has the first item, and the others' slots are scattered by then.
    num_slots = wide.num_tokens + frames.num_tokens
    backend = open_backend(folder, where, max_model_len=num_slots)
    pool = Pool(backend)

    def logits_after(span, pixels=None, evicted=()):
        item = pool.sequence([7] * span.num_tokens).up_to(span.num_tokens)
        span = replace(span, start=0, time=0, origin=0)
        item.media = [MediaUse(span.hash, span, pixels, [each.hash for each in evicted])]
        return backend.logits([item])

    first_tall = logits_after(tall, tall_pixels)
    first_frames = logits_after(frames, frames_pixels)
    first_wide = logits_after(wide, wide_pixels, evicted=[tall])
    assert (logits_after(frames) == first_frames).all()
    assert (logits_after(wide) == first_wide).all()
    assert (logits_after(tall, tall_pixels, evicted=[frames, wide]) == first_tall).all()


@pytest.mark.parametrize("where", EVERYWHERE)
def test_drafts_follow_the_shift_of_positions(tmp_path, monkeypatch, where):
    """RoPE depends on distances alone, so the recorded drafts are right under any shift that is the same throughout."""
    rig = Rig(monkeypatch, "qwen3_5", write_predicting(tmp_path, "qwen3_5"), where)
    text = rig.texts[0]
    for item in (text.item(0, text.prompt_len), text.decode(0, right=1, wrong=1)):
        rig.run(replace(item, rope_shift=300))
    rig.assert_close()


def test_drafts_after_a_chunk_with_media_are_those_after_a_decode(tmp_path, monkeypatch):
    from pdserve.engine.backends.paddle import proposer

    folder = write_tiny_multimodal(tmp_path, "qwen3_5")
    tokens, media = process(folder)
    backend = open_for(folder, CPU, tokens, speculative_config=MTP)
    draft_logits = []

    def keep_logits(logits, *_):
        draft_logits.append(logits)
        return logits

    monkeypatch.setattr(proposer, "scores", keep_logits)
    pool = Pool(backend)
    backend.logits([pool.sequence(tokens, media).up_to(len(tokens), propose=2)])
    sequence = pool.sequence(tokens, media)
    backend.logits([sequence.up_to(len(tokens) - 1, sampling=None, following=tokens[-1])])
    backend.logits([sequence.up_to(len(tokens), propose=2)])
    assert len(draft_logits) == 4
    assert distance(np.array(draft_logits[:2]), np.array(draft_logits[2:])) < 1e-4


@pytest.mark.parametrize(("max_scores", "first_tile"), [(40, [1, 4, 10]), (400, [4, 10, 10])])
def test_a_large_item_attends_with_fewer_heads_before_fewer_queries(monkeypatch, max_scores, first_tile):
    from pdserve.engine.backends.paddle import encoder_ops
    from pdserve.engine.backends.paddle.library import from_host, paddle

    qkv = np.random.default_rng(0).normal(size=(20, 3, 3, 4)).astype(np.float32)
    q, k, v = qkv.reshape(2, 10, 3, 3, 4).transpose(2, 0, 3, 1, 4)  # Each is [window, head, patch, dim].
    weights = np.exp(q @ k.swapaxes(2, 3) / 2)
    expected = (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(20, -1)

    tiles = []
    softmax = paddle.nn.functional.softmax
    monkeypatch.setattr(paddle.nn.functional, "softmax", lambda scores: tiles.append(scores.shape) or softmax(scores))
    monkeypatch.setattr(encoder_ops, "_MAX_SCORES", max_scores)
    outputs = encoder_ops.PaddleEncoderOps("float32").attend(from_host(qkv), None, [WindowRun(2, 10)])
    assert outputs.numpy() == pytest.approx(expected, abs=1e-5)
    assert list(tiles[0]) == first_tile
