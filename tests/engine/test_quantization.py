"""The schemes of --quantization: their rounding, Paddle's products, and whole models under them."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from pdserve.common.errors import UserError
from pdserve.engine.backends.paddle import quantized
from pdserve.engine.backends.paddle.library import paddle
from pdserve.engine.backends.paddle.quantized import Packed, PaddleCodes, gemm
from pdserve.engine.quantization.matrix import E2M1, E4M3
from pdserve.engine.quantization.schemes import SCHEMES
from tests.engine.test_backends import REFERENCE
from tests.engine.test_sharding import distance, run_ranks
from tests.reference.checkpoints import write_tiny, write_tiny_paddle
from tests.support.backends import open_backend
from tests.support.quantized import leave_inputs_unrounded

# A little above what each gives on normal weights, and the bits that it keeps for a weight, scales included.
ERRORS = {"wint8": 0.009, "w8a8": 0.009, "fp8": 0.028, "block_wise_fp8": 0.027, "wint4": 0.105, "nvfp4": 0.1}
BITS = {"wint8": 8.1, "w8a8": 8.3, "fp8": 8.1, "block_wise_fp8": 8.3, "wint4": 4.4, "nvfp4": 4.6}


def normal(*shape, seed=0):
    return np.random.RandomState(seed).standard_normal(shape).astype(np.float32)


def quantize(scheme, weight):
    return SCHEMES[scheme](paddle.to_tensor(weight), PaddleCodes())


def weights_of(matrix):
    return matrix.apply(lambda tensor: tensor.numpy()).weights(matrix.shape[1])


def nearest(values, table):
    table = table[np.isfinite(table)]
    return table[np.abs(values[..., None] - table).argmin(-1)]


def test_the_small_floats_have_the_values_of_their_specification():
    assert E2M1.tolist() == [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]
    as_paddle_has_it = paddle.to_tensor(np.arange(256, dtype=np.uint8)).view("float8_e4m3fn").astype("float32")
    np.testing.assert_array_equal(E4M3, as_paddle_has_it.numpy())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_row_is_kept_as_well_as_the_codes_allow_whatever_its_size(scheme):
    weight = normal(12, 1024) * np.logspace(-8, 3, 12, dtype=np.float32)[:, None]
    weight[3], weight[4, :256] = 0, 0
    kept = weights_of(quantize(scheme, weight))
    assert (np.linalg.norm(kept - weight, axis=1) <= 1.1 * ERRORS[scheme] * np.linalg.norm(weight, axis=1)).all()
    assert not kept[4, :256].any()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_codes_stay_small_in_memory(scheme):
    pieces = Packed.of(quantize(scheme, normal(64, 1024))).pieces
    tensors = [each for piece in pieces for each in (piece.codes, piece.scales, piece.zeros, piece.factors)]
    assert 8 * sum(each.numpy().nbytes for each in tensors if each is not None) / (64 * 1024) <= BITS[scheme]


@pytest.mark.parametrize(("inputs", "group"), [(4096, 128), (576, 64), (960, 64), (176, 16)])
def test_groups_are_the_largest_part_of_128_that_divides_the_width(inputs, group):
    assert quantize("wint4", normal(2, inputs)).group == group


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_cutting_through_groups_changes_no_weight(scheme, ranks):
    whole, width = quantize(scheme, normal(4, 384)), 384 // ranks
    parts = [weights_of(whole.columns(slice(first, first + width))) for first in range(0, 384, width)]
    np.testing.assert_array_equal(np.concatenate(parts, 1), weights_of(whole))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("inputs", [256, 33])
def test_paddle_s_product_is_that_of_the_weights_and_the_rounded_inputs(monkeypatch, scheme, inputs):
    monkeypatch.setattr(quantized, "_MAX_DEQUANTIZED_VALUES", 7 * inputs)
    matrix, x = quantize(scheme, normal(20, inputs)), normal(5, inputs, seed=1)
    x[2], x[3, 7] = 0, 500
    rounded = x
    if matrix.activations:
        table = E4M3 if matrix.activations == "fp8" else np.arange(-127, 128, dtype=np.float32)
        groups = x.reshape(5, -1, matrix.group)
        scales = np.maximum(np.abs(groups).max(-1, keepdims=True), 1e-30) / np.nanmax(table)
        rounded = (nearest(groups / scales, table) * scales).reshape(x.shape)
    found = gemm(paddle.to_tensor(x), Packed.of(matrix)).numpy()
    np.testing.assert_allclose(found, rounded @ weights_of(matrix).T, rtol=1e-4, atol=1e-4)


def write_rounded(folder, name, scheme):
    """An FP32 checkpoint of the weights that the scheme should give, which takes the loader's plain path."""

    def round_projections(tensors):
        wide = {key: (bits.astype(np.uint32) << 16).view(np.float32) for key, bits in tensors.items()}
        kept.update(
            {
                key: weights_of(quantize(scheme, each)) if key.endswith("_proj.weight") else each
                for key, each in wide.items()
            }
        )
        return tensors

    kept = {}
    save_file(kept, write_tiny(folder, name, change=round_projections) / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("scheme", "name", "size", "whole_experts"),
    [
        ("wint8", "glm4_moe", 4, False),
        ("wint4", "ernie4_5_moe", 4, False),
        ("wint4", "qwen3_moe", 2, True),
        ("fp8", "llama-biased", 2, False),
        ("block_wise_fp8", "qwen3_moe", 2, False),
        ("w8a8", "glm4_moe", 2, True),
        ("nvfp4", "ernie4_5_moe", 2, False),
    ],
)
def test_a_model_has_the_scheme_s_weights_at_every_size(tmp_path, monkeypatch, scheme, name, size, whole_experts):
    leave_inputs_unrounded(monkeypatch)
    expected, _ = run_ranks(write_rounded(tmp_path / "rounded", name, scheme), 1)
    whole, identity = run_ranks(write_tiny(tmp_path, name), 1, quantization=scheme)
    logits, weights = run_ranks(tmp_path, size, whole_experts, quantization=scheme)
    assert max(distance(whole, expected), distance(logits, expected)) < 1e-4 < distance(whole, REFERENCE[name][-1])
    assert weights == identity


@pytest.mark.parametrize(("scheme", "most"), [("fp8", 0.3), ("w8a8", 0.1)])
def test_rounded_inputs_leave_a_model_near_the_unquantized_one(tmp_path, monkeypatch, scheme, most):
    logits, _ = run_ranks(write_tiny(tmp_path), 2, quantization=scheme)
    assert distance(logits, REFERENCE["llama"][-1]) < most
    leave_inputs_unrounded(monkeypatch)
    assert distance(logits, run_ranks(tmp_path, 2, quantization=scheme)[0]) > 1e-3


def test_paddle_s_layout_is_quantized_as_its_twin_is(tmp_path):
    logits, _ = run_ranks(write_tiny_paddle(tmp_path / "paddle", "ernie4_5_moe"), 2, quantization="wint4")
    assert distance(logits, run_ranks(write_tiny(tmp_path, "ernie4_5_moe"), 1, quantization="wint4")[0]) < 1e-4


def test_quantized_dummy_weights_are_one_model_at_every_size(tmp_path):
    folder, settings = write_tiny(tmp_path, "qwen3_moe"), {"load_format": "dummy", "quantization": "wint4"}
    whole, _ = run_ranks(folder, 1, **settings)
    assert distance(run_ranks(folder, 2, **settings)[0], whole) < 1e-5
    assert distance(run_ranks(folder, 1, load_format="dummy")[0], whole) > 1e-5


def test_each_scheme_gives_weights_of_another_identity_and_its_other_names_do_not(tmp_path):
    folder = write_tiny(tmp_path)
    found = {name: open_backend(folder, quantization=name).weights for name in (None, *SCHEMES)}
    assert len(set(found.values())) == len(found)
    for name, meaning in {"wfp8afp8": "fp8", "WINT8": "wint8", "None": None}.items():
        assert open_backend(folder, quantization=name).weights == found[meaning]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("wint2", "wint2 is not supported; these .*: wint8, wint4"),
        ("awq_marlin", "ready-made checkpoints, and this one"),
    ],
)
def test_a_name_that_is_no_scheme_is_refused(tmp_path, name, words):
    with pytest.raises(UserError, match=words):
        open_backend(write_tiny(tmp_path), quantization=name)
