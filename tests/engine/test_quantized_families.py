"""A quantized checkpoint of each kind of model gives the logits of its twin, which holds the same weights as floats."""

import re

import numpy as np
import pytest

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.quantization.matrix import E2M1, E4M3
from pdserve.engine.quantization.schemes import SCHEMES
from tests.engine.test_backends import PROMPT, logits_in_chunks
from tests.engine.test_families import open_for_prompts
from tests.engine.test_sharding import distance, run_ranks
from tests.reference.checkpoints import write_tiny
from tests.reference.tensors import from_bfloat16, mlp_shapes
from tests.support.backends import ON_GPUS
from tests.support.quantized import leave_inputs_unrounded, rewrite

# Published checkpoints leave the routers, a recurrent layer's small projections and the MTP layer's input as they are.
QUANTIZED = re.compile(r"(?!.*vis).*\.(\w+(?<!eh)_proj|kv_a_proj_with_mqa|in_proj_(qkv|z|qkvz))\.weight")
FP8_BLOCK = 128
INT4_GROUP = 32
FP4_GROUP = 16


def stored(dtype, array):
    return dtype, list(array.shape), array.tobytes()


def pack_nibbles(codes):
    return codes[:, 0::2] | codes[:, 1::2] << 4


# Each of these draws a quantized matrix whose weights are of about this size. It returns them, and its tensors.
def draw_block_fp8(random, shape, size):
    codes = random.randint(0x20, 0x40, shape, np.uint8) | random.choice(np.uint8([0, 0x80]), shape)
    scales = np.float32(size * random.uniform(0.8, 1.6, [ceil_div(length, FP8_BLOCK) for length in shape]))
    weights = E4M3[codes] * scales.repeat(FP8_BLOCK, 0).repeat(FP8_BLOCK, 1)[: shape[0], : shape[1]]
    return weights, {"weight": stored("F8_E4M3", codes), "weight_scale_inv": stored("F32", scales)}


def draw_int4(random, shape, size):
    codes = random.randint(1, 16, shape, np.uint8)
    scales = np.float32(size * random.uniform(0.1, 0.3, (shape[0], ceil_div(shape[1], INT4_GROUP))))
    weights = (np.float32(codes) - 8) * scales.repeat(INT4_GROUP, 1)[:, : shape[1]]
    return weights, {
        "weight_packed": stored("I32", pack_nibbles(codes).view(np.int32)),
        "weight_scale": stored("F32", scales),
        "weight_shape": stored("I32", np.int32(shape)),
    }


def draw_nvfp4(random, shape, size):
    codes = random.randint(0, 16, shape, np.uint8)
    scales = random.randint(0x30, 0x3C, (shape[0], shape[1] // FP4_GROUP), np.uint8)
    factor = np.array(size / 3, np.float32)
    weights = E2M1[codes] * E4M3[scales].repeat(FP4_GROUP, 1) * factor
    return weights, {
        "weight": stored("U8", pack_nibbles(codes)),
        "weight_scale": stored("F8_E4M3", scales),
        "weight_scale_2": stored("F32", factor),
        "input_scale": stored("F32", factor),
    }


def draw_tensor_fp8(random, shape, size):
    codes = random.randint(0x20, 0x40, shape, np.uint8) | random.choice(np.uint8([0, 0x80]), shape)
    scale = np.array(size, np.float32)
    return E4M3[codes] * scale, {"weight": stored("F8_E4M3", codes), "weight_scale": stored("F32", scale)}


def int4_config(target):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": INT4_GROUP}
    groups = {"group_0": {"targets": [target], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


# Each format's quantization_config, and how it draws the matrices whose names have a word.
FORMATS = {
    "block-fp8": (
        {"quant_method": "fp8", "weight_block_size": [FP8_BLOCK] * 2, "scale_fmt": "ue8m0"},
        {"": draw_block_fp8},
    ),
    "int4-experts": (int4_config("Linear"), {".experts.": draw_int4}),
    # A 4-bit checkpoint may leave the matrix that makes the latent in 16 bits.
    "int4-queries": (int4_config("Linear"), {"self_attn.q_": draw_int4}),
    "int4": (int4_config(r"re:(model\.language_model|language_model\.model)\.layers"), {"language_model": draw_int4}),
    "nvfp4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, {"": draw_nvfp4}),
    "fp8-and-nvfp4": (
        {
            "quant_method": "modelopt",
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {"attention": {"quant_algo": "FP8"}, "mlp": {"quant_algo": "W4A16_NVFP4"}},
        },
        {"attn": draw_tensor_fp8, "mlp": draw_nvfp4},
    ),
}
CASES = [
    ("deepseek_v3", "block-fp8"),
    ("deepseek_v3", "int4-experts"),
    ("deepseek_v3", "nvfp4"),
    ("deepseek_v3", "int4-queries"),
    ("qwen3_5_moe", "block-fp8"),
    ("qwen3_5", "fp8-and-nvfp4"),
    ("qwen3_next", "block-fp8"),
    ("gemma3", "int4"),
    ("ernie4_5_vl_moe", "int4-experts"),
]


def matrix_shapes(tensors):
    """Removes any stacks of experts, which quantized checkpoints never have, and lists their matrices instead."""
    shapes = {name: tuple(shape) for name, (_, shape, _) in tensors.items() if QUANTIZED.fullmatch(name)}
    for name in [name for name in tensors if name.endswith("experts.down_proj")]:
        experts = name.removesuffix(".down_proj")
        del tensors[f"{experts}.gate_up_proj"]
        _, (count, hidden, width), _ = tensors.pop(name)
        for expert in range(count):
            modules = mlp_shapes(f"{experts}.{expert}", hidden, width)
            shapes |= {f"{module}.weight": shape for module, shape in modules.items()}
    return shapes


def write_twin(folder, name, format_name, *, quantized):
    config, draw_by_word = FORMATS[format_name]

    def change(tensors):
        random = np.random.RandomState(0)
        for key, shape in matrix_shapes(tensors).items():
            if draw := next((draw for word, draw in draw_by_word.items() if word in key), None):
                # With stronger matrices, a tiny model would magnify the rounding of FP8 inputs many times.
                weights, parts = draw(random, shape, size=0.5 / np.sqrt(shape[1]))
                tensors.pop(key, None)
                for suffix, tensor in (parts if quantized else {"weight": stored("F32", weights)}).items():
                    tensors[key.removesuffix("weight") + suffix] = tensor

    write_tiny(folder, name, quantization_config=config if quantized else None)
    rewrite(folder / "model.safetensors", change)
    return folder


@pytest.mark.parametrize(("name", "format_name"), CASES)
def test_a_quantized_checkpoint_has_the_weights_of_its_twin(tmp_path, monkeypatch, name, format_name):
    leave_inputs_unrounded(monkeypatch)
    expected, _ = run_ranks(write_twin(tmp_path / "floats", name, format_name, quantized=False), size=1)
    logits, _ = run_ranks(write_twin(tmp_path / "codes", name, format_name, quantized=True), size=2)
    assert distance(logits, expected) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("where", ON_GPUS)
@pytest.mark.parametrize(("name", "format_name"), CASES)
def test_a_quantized_checkpoint_is_near_its_twin_on_a_gpu(tmp_path, name, format_name, where):
    def logits(quantized):
        folder = write_twin(tmp_path / str(quantized), name, format_name, quantized=quantized)
        return logits_in_chunks(open_for_prompts(folder, where, enforce_eager=True), PROMPT)

    # Rounding changes some choices of experts, so rows are compared one by one.
    distances = list(map(distance, logits(quantized=True), logits(quantized=False)))
    print(name, format_name, np.round(distances, 3))
    assert np.median(distances) < (0.12 if "fp8" in format_name else 0.05)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", ["gemma3_text", "deepseek_v3", "qwen3_5", "ernie4_5_vl_moe"])
def test_a_scheme_rounds_the_large_matrices_and_no_others(tmp_path, monkeypatch, name, scheme):
    from pdserve.engine.backends.paddle.quantized import PaddleCodes

    def round_matrices(tensors):
        codes = PaddleCodes()
        for key, bits in tensors.items():
            # Latent attention's kernels take kv_b_proj as floats.
            if QUANTIZED.fullmatch(key) and "kv_b_proj" not in key:
                matrix = SCHEMES[scheme](codes.place(from_bfloat16(bits)), codes)
                tensors[key] = matrix.apply(lambda tensor: tensor.numpy()).weights(bits.shape[1])
        return tensors

    leave_inputs_unrounded(monkeypatch)
    logits, _ = run_ranks(write_tiny(tmp_path / "whole", name), size=1, quantization=scheme)
    expected, _ = run_ranks(write_tiny(tmp_path / "rounded", name, change=round_matrices), size=1)
    assert distance(logits, expected) < 1e-4
