"""What the files of a multimodal checkpoint say of its encoder: its sizes, its identity, and what is refused."""

import json

import numpy as np
import pytest

from benchmarks.shapes import SHAPES
from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.common.media import MediaSpan, Pixels
from pdserve.engine.models.config import read_config
from pdserve.engine.models.pixel_scaling import read_pixel_scaling
from pdserve.node.download_checks import check_before_download
from tests.engine.test_quantized_families import FORMATS, draw_block_fp8, stored
from tests.engine.test_sharding import distance, run_ranks
from tests.reference.checkpoints import tiny_config, write_tiny, write_tiny_multimodal
from tests.reference.media import process
from tests.support.quantized import leave_inputs_unrounded, rewrite


def changed(name, section, **keys):
    config = tiny_config(name)
    return config | ({section: config[section] | keys} if section else keys)


def test_the_encoder_of_qwen3_vl_8b_has_its_published_size():
    encoder = read_config(SHAPES["qwen3-vl-8b"]).encoder
    assert round(encoder.num_weights / 1e6) == 576
    assert encoder.multiplies(1024) == pytest.approx(2.9e12, rel=0.01)


@pytest.mark.parametrize(
    ("name", "section", "keys", "words"),
    [
        ("qwen3_vl", "vision_config", {"hidden_act": "relu"}, "vision_config.hidden_act to relu"),
        ("qwen3_vl", "vision_config", {"in_channels": 1}, "vision_config.in_channels to 1"),
        ("qwen3_vl", "vision_config", {"num_heads": 8}, "hidden_size that is a multiple of 32"),
        ("qwen3_vl", "vision_config", {"depth": 10**9}, "no valid vision_config.depth"),
        ("qwen3_vl", "vision_config", {"patch_size": [4, 8]}, "no valid vision_config.patch_size"),
        ("qwen3_vl", "vision_config", {"out_hidden_size": 64}, "out_hidden_size to 64"),
        ("qwen3_vl", "vision_config", {"num_position_embeddings": 24}, "must be a square"),
        ("qwen3_vl", "vision_config", {"deepstack_visual_indexes": [1, 0]}, "must rise"),
        ("qwen3_vl", "vision_config", {"deepstack_visual_indexes": [0, 1, 2]}, "fewer deepstack_visual_indexes"),
        ("qwen3_vl", "vision_config", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type to yarn"),
        ("qwen3_vl", "text_config", {"rope_scaling": {"mrope_section": [1, 2, 3]}}, "must add up to the 32 pairs"),
        ("qwen3_vl", "text_config", {"rope_scaling": {"mrope_interleaved": False}}, "mrope_interleaved to False"),
        ("qwen3_vl_moe", "text_config", {"norm_topk_prob": False}, "norm_topk_prob to False"),
        ("qwen3_5", "vision_config", {"deepstack_visual_indexes": [0]}, "deepstack_visual_indexes to"),
        ("qwen2_5_vl", "vision_config", {"window_size": 4}, "a window must hold a token"),
        ("qwen2_5_vl", "vision_config", {"hidden_act": "gelu"}, "vision_config.hidden_act to gelu"),
        ("idefics3", None, {"scale_factor": 5}, "scale_factor must divide the 12 patches"),
        ("idefics3", "text_config", {"model_type": "mistral"}, "text_config.model_type to mistral"),
    ],
)
def test_an_unsupported_option_is_refused_by_name(name, section, keys, words):
    with pytest.raises(UserError, match=words):
        read_config(changed(name, section, **keys))


def test_qwen2_5_vl_runs_in_bf16_whatever_its_checkpoint_stores():
    assert read_config(changed("qwen2_5_vl", None, torch_dtype="float16")).dtype == "bfloat16"


def test_the_encoder_and_the_axes_are_part_of_the_identity():
    configs = [
        tiny_config("qwen2_5_vl"),
        changed("qwen2_5_vl", "vision_config", window_size=16),
        changed("qwen2_5_vl", "vision_config", fullatt_block_indexes=[0]),
        changed("qwen2_5_vl", "rope_scaling", mrope_section=[12, 8, 12]),
    ]
    assert len({read_config(config).digest() for config in configs}) == len(configs)


def test_qwen2_5_vl_is_the_same_model_as_transformers_5_saves_it(tmp_path):
    def rename(tensors):
        return {
            name.replace("model.", "model.language_model.").replace("visual.", "model.visual."): bits
            for name, bits in tensors.items()
        }

    flat = tiny_config("qwen2_5_vl")
    nested = {key: flat[key] for key in ("model_type", "vision_config")}
    nested["text_config"] = flat | {"model_type": "qwen2_5_vl_text"}
    resaved = write_tiny(tmp_path / "resaved", "qwen2_5_vl", change=rename)
    (resaved / "config.json").write_text(json.dumps(nested))
    assert read_config(nested).digest() == read_config(flat).digest()
    assert (run_ranks(resaved, size=1)[0] == run_ranks(write_tiny(tmp_path / "flat", "qwen2_5_vl"), size=1)[0]).all()


def test_an_unknown_tensor_of_the_encoder_is_refused(tmp_path):
    extra = {"model.visual.extra.weight": np.zeros(1, np.uint16)}
    with pytest.raises(UserError, match=r"does not call for: model\.visual\.extra"):
        run_ranks(write_tiny(tmp_path, "qwen3_vl", change=lambda tensors: tensors | extra), size=1)


@pytest.mark.parametrize(
    ("name", "grid", "size", "words"),
    [
        ("qwen3_vl", (2, 3), (2, 16, 24, 2304), None),
        ("qwen3_vl", (3, 2), (1, 16, 24, 1152), "do not give 2 x 3 tokens"),
        ("qwen3_vl", (2, 3), (3, 16, 24, 3456), "3 frames"),
        ("qwen3_vl", (2, 3), (2, 16, 24, 1152), "1152 bytes"),
        ("idefics3", (3, 3), (1, 48, 48, 6912), None),
        ("idefics3", (3, 2), (1, 48, 32, 4608), "only tiles of 48 x 48"),
        ("idefics3", (3, 2), (1, 48, 48, 6912), "do not give 6 tokens"),
    ],
)
def test_pixels_must_give_their_span(name, grid, size, words):
    *shape, num_bytes = size
    encoder = read_config(tiny_config(name)).encoder
    problem = encoder.problem_with(MediaSpan(b"", 0, *grid), Pixels(*shape, bytes(num_bytes)))
    assert words in problem if words else problem is None


def test_the_scaling_of_pixels_is_part_of_the_weights_identity(tmp_path):
    folder = write_tiny_multimodal(tmp_path, "qwen2_5_vl")
    _, first_identity = run_ranks(folder, size=1)
    options = {"image_mean": 0.5, "image_std": [0.5, 0.25, 1], "rescale_factor": 0.01}
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": options}))
    scaling = read_pixel_scaling(ModelFiles(folder, ""), read_config(tiny_config("qwen2_5_vl")).encoder)
    assert scaling.factors == (0.02, 0.04, 0.01)
    assert scaling.offsets == (-1, -2, -0.5)
    assert run_ranks(folder, size=1)[1] != first_identity


@pytest.mark.parametrize(
    ("file", "options", "words"),
    [
        ("preprocessor_config.json", {"image_std": [1, 0, 1]}, "preprocessor_config.json has no valid image_std"),
        ("preprocessor_config.json", {"image_mean": [1, 1]}, "preprocessor_config.json has no valid image_mean"),
        ("video_preprocessor_config.json", {"image_mean": 0.1}, "give video another image_mean"),
    ],
)
def test_a_bad_scaling_stops_the_download(tmp_path, file, options, words):
    (write_tiny_multimodal(tmp_path, "qwen3_vl") / file).write_text(json.dumps(options))
    with pytest.raises(UserError, match=words):
        check_before_download(ModelFiles(tmp_path, ""), read_config(tiny_config("qwen3_vl")))


def write_fp8_twin(folder, *, quantized):
    """It quantizes the experts, in transposed stacks as they are published, and one matrix of the encoder."""

    def change(tensors):
        random = np.random.RandomState(0)
        for name in [name for name in tensors if ".experts." in name]:
            count, *shape = tensors[name][1]
            # Each block of scales must lie within the gate or within the up projection.
            shape[1 if "gate_up" in name else 0] *= 4
            weights, parts = zip(*(draw_block_fp8(random, shape, size=0.1) for _ in range(count)), strict=True)
            tensors[name] = stored("F32", np.stack(weights))
            for key, suffix in (("weight", ""), ("weight_scale_inv", "_scale_inv")) if quantized else ():
                dtype, part_shape, _ = parts[0][key]
                tensors[name + suffix] = dtype, [count, *part_shape], b"".join(part[key][2] for part in parts)
        module = "model.visual.blocks.0.attn.proj"
        weights, parts = draw_block_fp8(random, (48, 48), size=0.2)
        parts = parts if quantized else {"weight": stored("F32", weights)}
        tensors |= {f"{module}.{key}": tensor for key, tensor in parts.items()}

    config = changed("qwen3_vl_moe", "text_config", moe_intermediate_size=128)
    quantization, _ = FORMATS["block-fp8"]
    write_tiny_multimodal(folder, "qwen3_vl_moe", **config, quantization_config=quantization if quantized else None)
    rewrite(folder / "model.safetensors", change)
    return folder


def test_an_fp8_checkpoint_has_the_weights_of_its_twin(tmp_path, monkeypatch):
    leave_inputs_unrounded(monkeypatch)
    floats = write_fp8_twin(tmp_path / "floats", quantized=False)
    tokens, media = process(floats)
    expected, _ = run_ranks(floats, size=1, prompt=tokens, media=media)
    logits, _ = run_ranks(write_fp8_twin(tmp_path / "codes", quantized=True), size=1, prompt=tokens, media=media)
    assert distance(logits, expected) < 1e-4
