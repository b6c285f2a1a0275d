"""GPT-OSS's experts load whole and in parts, from floats, from MXFP4 and as dummy weights."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.common.settings import EngineSettings
from pdserve.engine.backends.paddle.experts import Router, route, run_experts
from pdserve.engine.backends.paddle.library import paddle
from pdserve.engine.backends.paddle.ops import PaddleWeightFactory
from pdserve.engine.layers.activation import clamped_swiglu
from pdserve.engine.layers.moe import InterleavedExpertsTarget, MoESpec
from pdserve.engine.layers.routing import MoEConfig
from pdserve.engine.models.checkpoint import Checkpoint
from pdserve.engine.models.dummy import DummyWeights
from pdserve.engine.models.interleaved_experts import load_interleaved_experts
from pdserve.engine.models.shard import Shard
from pdserve.engine.quantization import mxfp4
from pdserve.engine.quantization.choice import Quantization, choose_quantization
from pdserve.engine.quantization.formats.mxfp4 import Mxfp4Format
from pdserve.engine.quantization.matrix import E2M1

EXPERTS = 4
HIDDEN = 64
WIDTH = 160  # Its five groups do not divide among two or four ranks.
CONFIG = MoEConfig(
    layers=(0,),
    num_experts=EXPERTS,
    top_k=2,
    width=WIDTH,
    least_sum=0.0,
    interleaved=True,
    activation=clamped_swiglu(alpha=1.702, limit=1.5),
)
FACTORY = PaddleWeightFactory("float32")
STORED_MXFP4 = Quantization(format=Mxfp4Format())
SHARDINGS = [(1, False), (2, False), (4, False), (2, True)]
X = np.random.default_rng(0).standard_normal((9, HIDDEN), np.float32)
ROUTER = np.random.default_rng(1).standard_normal((EXPERTS, HIDDEN), np.float32) / 8


def dequantize(blocks, scales):
    values = np.stack([E2M1[blocks & 15], E2M1[blocks >> 4]], -1).reshape(*scales.shape, 32)
    return np.ldexp(values, scales[..., None].astype(int) - 127).reshape(*scales.shape[:-1], -1)


def draw_tensors():
    """Returns the same experts in MXFP4 and in floats."""
    random = np.random.default_rng(2)
    packed = {}
    floats = {}
    for name, outputs, inputs in [("gate_up_proj", 2 * WIDTH, HIDDEN), ("down_proj", HIDDEN, WIDTH)]:
        blocks = random.integers(0, 256, (EXPERTS, outputs, inputs // 32, 16), np.uint8)
        scales = random.integers(120, 124, blocks.shape[:-1], np.uint8)
        bias = random.standard_normal((EXPERTS, outputs), np.float32)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales, f"{name}_bias": bias}
        floats |= {name: dequantize(blocks, scales).transpose(0, 2, 1).copy(), f"{name}_bias": bias}
    return packed, floats


PACKED, FLOATS = draw_tensors()


def expected_output():
    chosen, weights = CONFIG.choose(X @ ROUTER.T, None)
    gate_up = X @ FLOATS["gate_up_proj"] + FLOATS["gate_up_proj_bias"][:, None]
    gate = np.minimum(gate_up[..., 0::2], 1.5)
    inner = gate / (1 + np.exp(-1.702 * gate)) * (gate_up[..., 1::2].clip(-1.5, 1.5) + 1)
    outputs = inner @ FLOATS["down_proj"] + FLOATS["down_proj_bias"][:, None]
    return (outputs[chosen, np.arange(len(X))[:, None]] * weights[..., None]).sum(1)


def open_checkpoint(folder, tensors):
    save_file({f"mlp.experts.{name}": tensor for name, tensor in tensors.items()}, folder / "model.safetensors")
    return Checkpoint(ModelFiles(folder, ""), FACTORY, identify=False)


def load(source, quantization, shard):
    maps = [
        each for each in MoESpec(HIDDEN, CONFIG).weights(shard) if isinstance(each.target, InterleavedExpertsTarget)
    ]
    experts = load_interleaved_experts(maps[0].target, maps, source=source, quantization=quantization, factory=FACTORY)
    source.finish(unused_prefixes=())
    return experts


def sum_over_ranks(source, quantization, size=1, expert_parallel=False):
    x = paddle.to_tensor(X)
    total = 0
    for rank in range(size):
        shard = Shard(rank, size, expert_parallel)
        local_experts = shard.indices(EXPERTS) if expert_parallel else range(EXPERTS)
        routes = route(x, Router(paddle.to_tensor(ROUTER), None, CONFIG, local_experts))
        total += run_experts(x, routes, load(source, quantization, shard), None).numpy()
    return total


@pytest.mark.parametrize(("size", "expert_parallel"), SHARDINGS)
@pytest.mark.parametrize(("tensors", "quantization"), [(FLOATS, Quantization()), (PACKED, STORED_MXFP4)])
def test_the_ranks_outputs_add_up_to_the_mixture(tmp_path, tensors, quantization, size, expert_parallel):
    actual = sum_over_ranks(open_checkpoint(tmp_path, tensors), quantization, size, expert_parallel)
    np.testing.assert_allclose(actual, expected_output(), atol=1e-4)


def test_a_scheme_gives_the_same_weights_at_every_size(tmp_path):
    source = open_checkpoint(tmp_path, FLOATS)
    whole = sum_over_ranks(source, Quantization(scheme="wint8"))
    assert 1e-4 < np.linalg.norm(whole - expected_output()) / np.linalg.norm(whole) < 2e-2
    np.testing.assert_allclose(sum_over_ranks(source, Quantization(scheme="wint8"), size=2), whole, atol=1e-4)


def test_mxfp4_stays_in_four_bits_and_dummy_weights_are_the_same_at_every_size(tmp_path):
    dummy = (DummyWeights(0, FACTORY, has_experts=True), Quantization(scheme="mxfp4"))
    for source, quantization in [dummy, (open_checkpoint(tmp_path, PACKED), STORED_MXFP4)]:
        experts = load(source, quantization, Shard())
        matrices = [*experts.gate_ups, *experts.downs]
        num_bytes = sum(matrix.codes.numpy().nbytes + matrix.exponents.numpy().nbytes for matrix in matrices)
        assert 8 * num_bytes == 4.25 * EXPERTS * 3 * WIDTH * HIDDEN
    np.testing.assert_allclose(sum_over_ranks(*dummy, size=2), sum_over_ranks(*dummy), atol=1e-5)


def test_rounding_to_mxfp4_keeps_what_it_can_represent():
    weights = FLOATS["down_proj"][0].T.copy()
    weights[0] = 0
    matrix = mxfp4.quantize(paddle.to_tensor(weights), FACTORY)
    np.testing.assert_array_equal(dequantize(matrix.codes.numpy(), matrix.exponents.numpy()), weights)


@pytest.mark.parametrize(
    ("changed", "quantization", "size", "message"),
    [
        ({}, Quantization(), 1, "gate_up_proj_blocks, for which config.json has no quantization_config"),
        ({}, STORED_MXFP4, 8, "less than one MXFP4 group"),
        ({"down_proj_scales": PACKED["down_proj_scales"] | 255}, STORED_MXFP4, 1, "down_proj_scales .* not finite"),
        ({"down_proj_scales": PACKED["down_proj_scales"][:2]}, STORED_MXFP4, 1, "down_proj_scales has shape"),
    ],
)
def test_experts_that_cannot_be_loaded_are_refused(tmp_path, changed, quantization, size, message):
    with pytest.raises(UserError, match=message):
        load(open_checkpoint(tmp_path, PACKED | changed), quantization, Shard(0, size))


def test_mxfp4_is_taken_for_gpt_oss_only(tmp_path):
    def choose(model_type, **settings):
        config = {"model_type": model_type, "quantization_config": {"quant_method": "mxfp4"}}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return choose_quantization(ModelFiles(tmp_path, ""), EngineSettings(**settings))

    assert choose("gpt_oss") == choose("gpt_oss", quantization="mxfp4") == STORED_MXFP4
    assert choose("gpt_oss", load_format="dummy") == Quantization(scheme="mxfp4")
    with pytest.raises(UserError, match="only for gpt_oss"):
        choose("qwen3_moe")


def test_a_linear_bias_chooses_and_weights_as_a_softmax_over_the_chosen_logits():
    config = MoEConfig((), num_experts=4, top_k=2, width=8, least_sum=0.0, bias=("", (4,)), bias_in_logits=True)
    chosen, weights = config.choose(np.float32([[3, 0, 2, 1]]), np.float32([-3, 0, 0, 2]))
    assert chosen.tolist() == [[3, 2]]
    np.testing.assert_allclose(weights, [[np.e / (np.e + 1), 1 / (np.e + 1)]], rtol=1e-6)


@pytest.mark.parametrize(("group_score_experts", "expected"), [(1, [0, 1]), (2, [2, 3])])
def test_a_group_is_scored_by_its_best_expert_or_by_its_best_two(group_score_experts, expected):
    config = MoEConfig((), 4, top_k=2, width=8, num_groups=2, group_score_experts=group_score_experts)
    chosen, _ = config.choose(np.float32([[2, -5, 1.9, 1.8]]), None)
    assert chosen.tolist() == [expected]
