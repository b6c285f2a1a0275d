"""Tests a pool of FP8 KV on each backend that has one."""

import numpy as np
import pytest

from pdserve.engine.quantization.matrix import E4M3
from tests.engine.test_backends import REFERENCE, item, logits_in_chunks
from tests.reference.checkpoints import reference_prompt, write_tiny
from tests.support.backends import EVERYWHERE, fill_with_nan, open_backend

pytestmark = pytest.mark.parametrize("where", [each for each in EVERYWHERE if each.id != "paddle-gpu"])

PROMPT = reference_prompt(256)
# These are powers of two for each layer's keys and values. They all lie far outside E4M3's range.
POWERS = [(10, -12), (-9, 11)]


def open_fp8(folder, where, **settings):
    return open_backend(folder, where, kv_cache_dtype="fp8", **settings)


def write_stretched(folder, *, with_scales):
    """Writes the tiny model with its keys and values multiplied by `POWERS`. Its other weights undo that exactly."""

    def change(tensors):
        for layer, (keys, values) in enumerate(POWERS):
            prefix = f"model.layers.{layer}.self_attn"
            for name, power in {"q": -keys, "k": keys, "v": values, "o": -values}.items():
                bits = tensors[f"{prefix}.{name}_proj.weight"]
                tensors[f"{prefix}.{name}_proj.weight"] = np.where(bits & 0x7FFF, bits + np.int32(power * 128), 0)
            if with_scales:
                tensors[f"{prefix}.k_scale"] = np.array([(127 + keys) << 7])
                tensors[f"{prefix}.v_scale"] = np.array([(127 + values) << 7])
        return {name: bits.astype(np.uint16) for name, bits in tensors.items()}

    return write_tiny(folder, change=change)


def read_block(backend, block, dtype=np.uint8):
    """Returns [kv_head, layer, k|v, token, dim]"""
    content = bytearray(backend.pool.block_bytes)
    backend.pool.read([block], memoryview(content))
    return np.frombuffer(content, dtype).reshape(2, 2, 2, 16, 64)


def read_floats(backend, block):
    if backend.dtype == "float32":
        return read_block(backend, block, np.float32)
    bfloat16_bits = read_block(backend, block, np.uint16)
    return (bfloat16_bits.astype(np.uint32) << 16).view(np.float32)


def distance(logits, expected):
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_logits_stay_near_those_of_transformers(tmp_path, where, name):
    logits = logits_in_chunks(open_fp8(write_tiny(tmp_path, name), where), PROMPT)
    error = distance(logits, REFERENCE[name])
    assert 0.01 < error < 0.11  # Three bits of mantissa cost these random models about 0.07.


def test_the_pool_has_a_byte_for_each_value_and_a_sealed_block_nothing_else(tiny_model, where):
    exact = open_backend(tiny_model, where)
    backend = open_fp8(tiny_model, where)
    for each in (exact, backend):
        fill_with_nan(each.pool, [4, 5])
        each.launch([item(PROMPT, 0, 19, [4, 5], sampling=None, seal=True)]).result()
    # Only the first layer's KV depends on no rounded KV. The slack is for a backend that computes in 16 bits.
    wanted = read_floats(exact, 4)[:, 0]
    stored = E4M3[read_block(backend, 4)[:, 0]]
    nearest_error = np.nanmin(np.abs(wanted[..., None] - E4M3), axis=-1)
    assert (
        np.abs(stored - wanted) <= nearest_error + (1e-6 if backend.dtype == "float32" else 0.05 * wanted.std())
    ).all()
    assert not read_block(backend, 5)[..., 3:, :].any()


def test_each_layer_takes_the_checkpoints_scales_and_without_them_saturates(tmp_path, tiny_model, where):
    def run(backend):
        return np.concatenate([backend.logits([item(PROMPT, *span, [2, 0, 1])]) for span in ((0, 40), (40, 41))])

    scaled, unscaled = (
        open_fp8(write_stretched(tmp_path / str(has), with_scales=has), where, max_num_seqs=2) for has in (True, False)
    )
    usual = run(open_fp8(tiny_model, where, max_num_seqs=2))
    assert distance(run(scaled), usual) < 1e-6
    assert 0.5 < distance(run(unscaled), usual) < np.inf
    assert np.abs(E4M3[read_block(unscaled, 2)]).max() == 448
    assert scaled.weights != unscaled.weights  # This is how the scales get into the fingerprint.


def test_a_poisoned_block_shows(tiny_model, where):
    backend = open_fp8(tiny_model, where)
    backend.logits([item(PROMPT, 0, 16, [0], sampling=None)])
    right = backend.logits([item(PROMPT, 16, 17, [0, 1])])
    fill_with_nan(backend.pool, [0])
    assert not distance(backend.logits([item(PROMPT, 16, 17, [0, 1])]), right) < 0.5
