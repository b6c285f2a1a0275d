"""Configs and checkpoints that cannot be run exactly are refused by name."""

import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from pdserve.common.errors import UserError
from pdserve.common.settings import EngineSettings
from pdserve.engine.backends.limits import check_cuda_limits
from pdserve.engine.layers.moe import MoESpec
from pdserve.engine.models.config import read_config
from pdserve.engine.models.families import FAMILIES, all_families
from tests.reference.checkpoints import TINY, save_bfloat16, tiny_config, write_tiny
from tests.support.backends import open_backend
from tests.support.plugins import install_plugin


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "mixtral"}, "mixtral"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        (
            {"model_type": "deepseek_v32", "architectures": ["DeepseekV32ForCausalLM"]},
            "architecture DeepseekV32ForCausalLM",
        ),
        ({"hidden_act": "gelu"}, "hidden_act to gelu"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2, "ramp": 1}}, "ramp"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"model_type": ["llama"]}, "is not supported"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
    ],
)
def test_an_unsupported_config_is_refused(change, words):
    with pytest.raises(UserError, match=words):
        read_config(TINY["llama"] | change)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 9}, "9 experts out of 8"),
        ("qwen3_moe", {"moe_intermediate_size": None}, "moe_intermediate_size"),
        ("qwen3_moe", {"mlp_only_layers": 1}, "mlp_only_layers"),
        ("ernie4_5_moe", {"use_bias": True}, "use_bias"),
        ("ernie4_5_moe", {"moe_gate_act": "sigmoid"}, "moe_gate_act"),
        ("glm4_moe", {"routed_scaling_factor": float("inf")}, "routed_scaling_factor"),
        ("glm4_moe", {"n_group": 5}, "2 of 5 equal groups"),
        ("glm4_moe", {"n_group": 12}, "2 of 12 equal groups"),
        ("glm4_moe", {"topk_group": 4}, "4 of 3 equal groups"),
        ("glm4_moe", {"num_experts_per_tok": 9}, "9 experts out of 8"),
        ("glm4_moe", {"partial_rotary_factor": 0.05}, "partial_rotary_factor"),
        ("glm4_moe", {"partial_rotary_factor": 0}, "partial_rotary_factor"),
        ("glm4_moe", {"partial_rotary_factor": 2}, "partial_rotary_factor"),
    ],
)
def test_an_unsupported_mixture_is_refused(name, change, words):
    with pytest.raises(UserError, match=words):
        read_config(TINY[name] | change)


@pytest.mark.parametrize(
    ("name", "change", "layers"),
    [
        ("qwen3_moe", {"decoder_sparse_step": 2}, (3, 5)),
        ("ernie4_5_moe", {"moe_layer_start_index": 2, "moe_layer_end_index": 4}, (2, 3, 4)),
        ("ernie4_5_moe", {"moe_layer_interval": 3}, (2, 5)),
        ("glm4_moe", {"first_k_dense_replace": 3}, (3, 4, 5)),
    ],
)
def test_each_family_says_in_its_own_way_which_layers_are_sparse(name, change, layers):
    spec = read_config(TINY[name] | {"num_hidden_layers": 6} | change)
    assert tuple(index for index, layer in enumerate(spec.layers) if isinstance(layer.mlp, MoESpec)) == layers


def test_the_manual_s_example_of_a_family_is_all_that_one_needs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/design/extending.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (example,) = [code for code in examples if "MINISTRAL = Family(" in code]
    entry_points = {"pdserve.families": {"ministral": "MINISTRAL"}}
    install_plugin(tmp_path, monkeypatch, name="ministral", source=textwrap.dedent(example), entry_points=entry_points)
    raw = TINY["llama"] | {"model_type": "ministral", "architectures": ["MinistralForCausalLM"]}
    assert read_config(raw | {"sliding_window": None}) == read_config(TINY["llama"])
    with pytest.raises(UserError, match="sliding_window to 4096"):
        read_config(raw)


def test_each_family_is_registered_under_its_model_type():
    assert [family.model_type for family in all_families()] == FAMILIES.names()


def test_describing_a_model_imports_no_tensor_library():
    code = (
        "import sys; from pdserve.engine.models import config, families; families.all_families(); "
        "print({'paddle', 'torch', 'triton'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_only_the_experts_that_a_token_takes_count_as_its_arithmetic():
    sparse = TINY["qwen3_moe"] | {"num_experts": 48, "mlp_only_layers": []}
    as_much = TINY["llama"] | {"intermediate_size": 3 * 48 + 48 // 3}  # three experts, and the router
    assert read_config(sparse).attention_share == pytest.approx(read_config(as_much).attention_share)


@pytest.mark.parametrize("name", ["gemma3_text", "gpt_oss", "deepseek_v2", "deepseek_v3"])
def test_a_family_with_huge_activations_never_runs_in_float16(name):
    spec = read_config(tiny_config(name) | {"dtype": "float16"})
    assert spec.dtype == "bfloat16"
    with pytest.raises(UserError, match="exceed the range of --dtype float16"):
        check_cuda_limits(spec, EngineSettings(dtype="float16"))


def test_yarn_extends_the_context_as_qwen_s_instructions_expect():
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    assert read_config(TINY["qwen2"] | {"rope_scaling": scaling}).max_positions == 16384


def test_the_fingerprint_follows_rope_and_every_weight(tmp_path):
    plain = read_config(TINY["llama"])
    assert plain.digest() != read_config(TINY["llama"] | {"rope_theta": 2e4}).digest()
    assert plain.digest() == read_config(TINY["llama"] | {"_name_or_path": "x", "rope_theta": 10000}).digest()

    one = write_tiny(tmp_path / "one")
    two = write_tiny(tmp_path / "two")
    assert open_backend(one).weights == open_backend(two).weights
    content = bytearray((two / "model.safetensors").read_bytes())
    content[len(content) // 2] ^= 1
    (two / "model.safetensors").write_bytes(content)
    assert open_backend(one).weights != open_backend(two).weights


def test_dummy_weights_need_no_file_and_follow_their_seed(tmp_path):
    (write_tiny(tmp_path) / "model.safetensors").unlink()
    assert len({open_backend(tmp_path, load_format="dummy", seed=seed).weights for seed in (0, 0, 1)}) == 2
    with pytest.raises(UserError, match=r"neither model\.safetensors"):
        open_backend(tmp_path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "does not call for: model.layers.1"),
        ({"intermediate_size": 100}, r"has shape \[176, 128\]; config.json implies \[100, 128\]"),
    ],
)
def test_a_checkpoint_that_does_not_fit_its_config_is_refused(tmp_path, change, words):
    with pytest.raises(UserError, match=words):
        open_backend(write_tiny(tmp_path, **change))


def test_experts_that_the_config_does_not_count_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"gate.weight has shape \[8, 128\]"):
        open_backend(write_tiny(tmp_path, "qwen3_moe", num_experts=6))


def test_a_broken_file_is_named(tmp_path):
    shard = write_tiny(tmp_path, shards=2) / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(UserError, match=f"cannot read .*{shard.name}: it is damaged or incomplete"):
        open_backend(tmp_path)
    shard.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 269060552\n")
    with pytest.raises(UserError, match=f"cannot read .*{shard.name}: it is only a Git LFS pointer"):
        open_backend(tmp_path)
    shard.unlink()
    with pytest.raises(UserError, match=f"cannot read .*{shard.name}"):
        open_backend(tmp_path)
    save_bfloat16(shard, {"other": np.zeros(1, np.uint16)})
    with pytest.raises(UserError, match="has no tensor"):
        open_backend(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(TINY["llama"])[:-1])
    with pytest.raises(UserError, match=r"config\.json is not valid JSON"):
        open_backend(tmp_path)
