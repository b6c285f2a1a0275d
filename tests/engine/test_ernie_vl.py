"""What ERNIE-4.5-VL and PaddleOCR-VL have of their own. test_vision.py compares both with transformers."""

import json
import math
import re

import numpy as np
import pytest

from pdserve.common.errors import UserError
from pdserve.common.sampling import Rules, Sampling
from pdserve.engine.models.config import read_config
from tests.engine.test_sharding import distance, run_ranks
from tests.engine.test_vision import open_for
from tests.reference.checkpoints import tiny_config, write_tiny, write_tiny_multimodal
from tests.reference.families.ernie_vl import TOKEN_IDS
from tests.reference.media import process, recorded
from tests.support.backends import CPU, EVERYWHERE
from tests.support.engines import Engines
from tests.support.steps import Pool

ERNIE = "ernie4_5_vl_moe"
OCR = "paddleocr_vl"
MARKER = TOKEN_IDS["image_start_token_id"]

# The sizes of ERNIE-4.5-VL-28B-A3B, in Baidu's spelling.
BAIDU_CONFIG = {
    "model_type": "ernie4_5_moe_vl",
    "architectures": ["Ernie4_5_VLMoeForConditionalGeneration"],
    "vocab_size": 103424,
    "hidden_size": 2560,
    "intermediate_size": 12288,
    "num_hidden_layers": 28,
    "num_attention_heads": 20,
    "num_key_value_heads": 4,
    "im_patch_id": 100295,
    "rope_3d": True,
    "freq_allocation": 20,
    "rope_scaling": {"type": "default", "mrope_section": [22, 22, 20]},
    "moe_num_experts": [64, 64],
    "moe_intermediate_size": [1536, 512],
    "moe_layer_start_index": [1, 1],
    "moe_layer_end_index": [29, 28],
    "moe_k": 6,
    "moe_num_shared_experts": 2,
    "moe_use_hard_gate": True,
    "pixel_hidden_size": 1280,
    "spatial_conv_size": 2,
    "temporal_conv_size": 2,
    "vision_config": {"depth": 32, "embed_dim": 1280, "hidden_size": 1280, "mlp_ratio": 4, "num_heads": 16},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_multimodal(tmp_path_factory.mktemp(ERNIE), ERNIE)


def distance_from_transformers(folder, name, size=1, **settings):
    tokens, media = process(folder)
    logits, _ = run_ranks(folder, size, prompt=tokens, media=media, **settings)
    return distance(logits, recorded(name).logits[-1])


def test_the_published_shape_has_28_billion_weights_of_which_3_billion_are_active():
    spec = read_config(BAIDU_CONFIG)
    assert spec.num_weights // 10**9 == 28
    assert spec.multiplies_per_token // 10**9 == 3
    assert spec.vision_token_ids == {100295, 101304, 101305, 101306, 101307}
    assert 0.7e9 < sum(math.prod(weight_map.shape) for weight_map in spec.encoder.weights()) < 0.8e9


def test_baidus_flat_config_gives_the_same_model(tmp_path):
    config = tiny_config(ERNIE)
    sizes = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "moe_intermediate_size", "moe_k"]
    sizes += ["num_attention_heads", "num_key_value_heads", "max_position_embeddings"]
    flat = BAIDU_CONFIG | TOKEN_IDS | {key: config["text_config"][key] for key in sizes}
    flat |= {"moe_num_experts": [4, 4], "rope_theta": 100, "rope_scaling": None, "freq_allocation": 10}
    flat["im_patch_id"] = flat.pop("image_token_id")
    flat["pixel_hidden_size"] = 48
    flat["vision_config"] = {"depth": 2, "embed_dim": 48, "mlp_ratio": 2, "num_heads": 2, "patch_size": 4}
    folder = write_tiny_multimodal(tmp_path, ERNIE)
    (folder / "config.json").write_text(json.dumps(flat))
    assert distance_from_transformers(folder, ERNIE) < 1e-4


def as_in_transformers(tensors):
    """Returns the tensors that transformers saves with `save_original_format=False`."""
    for mlp in [name.removesuffix(".gate.weight_1") for name in tensors if name.endswith(".gate.weight_1")]:
        biases = tensors.pop(f"{mlp}.moe_statics.e_score_correction_bias")
        for index, (module, router) in enumerate([("text_moe", "weight"), ("vision_moe", "weight_1")]):
            tensors[f"{mlp}.{module}.gate.weight"] = tensors.pop(f"{mlp}.gate.{router}").T
            tensors[f"{mlp}.{module}.gate.moe_statics.e_score_correction_bias"] = biases[index : index + 1]
            gates, ups, downs = (
                np.stack([tensors.pop(f"{mlp}.experts.{4 * index + expert}.{part}_proj.weight") for expert in range(4)])
                for part in ("gate", "up", "down")
            )
            tensors[f"{mlp}.{module}.experts.gate_up_proj"] = np.concatenate([gates, ups], axis=1)
            tensors[f"{mlp}.{module}.experts.down_proj"] = downs
    renames = {
        r"^model\.(?!resampler)": "model.language_model.",
        r"^vision_model": "model.vision_tower",
        r"^visual": "model.visual",
        r"^mlp_AR": "model.projector",
        r"_linear\.0": "_linear.fc1",
        r"_linear\.2": "_linear.fc2",
        r"_linear\.3": "_linear.ln",
    }
    for pattern, replacement in renames.items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors


@pytest.mark.parametrize("name", [ERNIE, OCR])
def test_the_layout_of_transformers_gives_the_same_model(tmp_path, name):
    assert distance_from_transformers(write_tiny_multimodal(tmp_path, name, change=as_in_transformers), name) < 1e-4


def test_ranks_with_whole_experts_match_transformers(folder):
    assert distance_from_transformers(folder, ERNIE, size=2, expert_parallel=True) < 1e-4


@pytest.mark.parametrize("where", EVERYWHERE)
def test_only_a_prompts_markers_take_the_vision_experts(folder, tmp_path, where):
    def without_vision_experts(tensors):
        return tensors | {name: 0 * bits for name, bits in tensors.items() if re.search(r"experts\.[4-7]\.", name)}

    def logits(folder):
        """The marker is a prompt's last token, a generated token, and a generated token that is computed again."""
        tokens = [10, 11, 12, MARKER]
        backend = open_for(folder, where, tokens)
        pool = Pool(backend)
        rows = [backend.logits([pool.sequence(tokens).up_to(4)])]
        generating = pool.sequence(tokens)
        backend.logits([generating.up_to(3, prompt_len=3)])
        rows.append(backend.logits([generating.up_to(4, prompt_len=3)]))
        rows.append(backend.logits([pool.sequence(tokens).up_to(4, prompt_len=3)]))
        return rows

    altered = write_tiny(tmp_path, ERNIE, change=without_vision_experts)
    in_prompt, generated, computed_again = map(distance, logits(folder), logits(altered))
    assert in_prompt > 0.1
    assert generated < 1e-6
    assert computed_again < 1e-6


def test_the_scheduler_tells_generated_markers_from_a_prompts(folder):
    engines = Engines(folder)
    answer = engines.ask([10, MARKER, 12], 2, Sampling(logprobs=0), rules=Rules(allowed_tokens=(MARKER,)))
    assert answer.result() == [MARKER, MARKER]

    tokens = [*answer.prompt, MARKER]
    backend = open_for(folder, CPU, tokens)
    (logits,) = backend.logits([Pool(backend).sequence(tokens).up_to(4, prompt_len=3)])
    assert answer.logprobs[-1].logprob == pytest.approx(logits[MARKER] - np.logaddexp.reduce(logits), abs=1e-3)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"moe_num_experts": [64, 32]}, "moe_num_experts"),
        ({"moe_layer_end_index": [27, 26]}, "moe_layer_end_index"),
        ({"moe_intermediate_size": 1536}, "moe_intermediate_size"),
        ({"mlp_layer_types": ["sparse"]}, "mlp_layer_types"),
        ({"moe_gate_act": "sigmoid"}, "moe_gate_act"),
        ({"use_bias": True}, "use_bias"),
        ({"rope_3d": False}, "rope_3d"),
        ({"freq_allocation": 16}, "freq_allocation"),
        ({"freq_allocation": 21, "rope_scaling": None}, "freq_allocation"),
        ({"rope_scaling": {"mrope_section": [16, 28, 20]}}, "mrope_section"),
        ({"use_temporal_conv": False}, "use_temporal_conv"),
        ({"temporal_conv_size": 4}, "temporal_conv_size"),
        ({"spatial_conv_size": 4}, "spatial_conv_size"),
        ({"vision_config": {"temporal_merge_size": 1}}, "vision_config.temporal_merge_size"),
    ],
)
def test_ernies_other_options_are_refused_by_name(change, words):
    with pytest.raises(UserError, match=words):
        read_config(BAIDU_CONFIG | change)


@pytest.mark.parametrize("key", ["use_3d_rope", "rope_is_neox_style"])
def test_paddleocrs_other_options_are_refused_by_name(key):
    with pytest.raises(UserError, match=key):
        read_config(tiny_config(OCR) | {key: False})


def test_the_vision_experts_are_part_of_the_identity():
    changes = [{}, {"moe_intermediate_size": [1536, 256]}, {"image_end_token_id": 7}]
    assert len({read_config(BAIDU_CONFIG | change).identity for change in changes}) == len(changes)


ROUTER = "model.layers.1.mlp.gate.weight_1"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors: {name.replace("model.", "ernie.", 1): bits for name, bits in tensors.items()}, "-PT"),
        (lambda tensors: tensors | {ROUTER: tensors[ROUTER].T}, r"gate\.weight_1\.T has shape"),
        (lambda tensors: tensors | {"model.vision_tower.ln.bias": tensors["vision_model.ln.bias"]}, "twice"),
    ],
)
def test_a_checkpoint_of_another_layout_is_refused(tmp_path, change, words):
    with pytest.raises(UserError, match=words):
        run_ranks(write_tiny(tmp_path, ERNIE, change=change), size=1)
