"""Each format's reader against files that the format's own library wrote, and the variants that are refused."""

import json

import numpy as np
import pytest

from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.common.settings import EngineSettings
from pdserve.engine.quantization.choice import choose_quantization
from pdserve.engine.quantization.matrix import E4M3
from tests.engine.test_backends import logits_in_chunks
from tests.engine.test_sharding import distance, run_ranks
from tests.reference.checkpoints import VOCAB, reference_prompt, write_tiny, write_tiny_paddle
from tests.support.backends import ON_GPUS, open_backend
from tests.support.quantized import (
    CHECKPOINTS,
    FOLDER,
    copy_checkpoint,
    leave_inputs_unrounded,
    recorded_logits,
    rewrite,
)

LAYER = "model.layers.0"
Q, K, DOWN = f"{LAYER}.self_attn.q_proj", f"{LAYER}.self_attn.k_proj", f"{LAYER}.mlp.down_proj"


def floats(*values):
    return "F32", [len(values)], np.array(values, np.float32).tobytes()


def choose(folder, flag=None):
    return choose_quantization(ModelFiles(folder, ""), EngineSettings(quantization=flag))


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_has_the_weights_that_its_library_reads_from_it(monkeypatch, name):
    leave_inputs_unrounded(monkeypatch)
    expected = recorded_logits(name)[-1]
    for size, whole_experts in [(1, False), (2, False), *[(2, True)] * ("experts" in name)]:
        assert distance(run_ranks(FOLDER / name, size, whole_experts)[0], expected) < 1e-4


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_inputs_are_rounded_where_the_checkpoint_is_w8a8_and_nowhere_else(name):
    error = distance(run_ranks(FOLDER / name, 1)[0], recorded_logits(name)[-1])
    assert 1e-3 < error < 0.15 if any(word in name for word in ("fp8", "int8", "mixed")) else error < 1e-4


@pytest.mark.parametrize("where", ON_GPUS)
@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.gpu
def test_a_checkpoint_runs_on_a_gpu(name, where):
    logits = logits_in_chunks(open_backend(FOLDER / name, where), reference_prompt(VOCAB))
    assert distance(logits, recorded_logits(name)) < (0.15 if "fp8" in name or "mixed" in name else 0.05)


@pytest.mark.parametrize("name", ["modelopt-nvfp4", "modelopt-fp8"])
def test_modelopt_s_own_file_is_enough(tmp_path, name):
    config = json.loads((copy_checkpoint(tmp_path, name) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": None}))
    assert choose(tmp_path) == choose(FOLDER / name)


def test_fp8_with_a_scale_for_each_tensor_is_read_under_its_plain_name_too(tmp_path):
    """AutoFP8's checkpoints have the tensors that compressed-tensors has."""
    name = "compressed-tensors-fp8-static"
    copy_checkpoint(tmp_path, name, quant_method="fp8", activation_scheme="static")
    assert (run_ranks(tmp_path, 1)[0] == run_ranks(FOLDER / name, 1)[0]).all()


def test_a_head_and_a_router_may_be_quantized_too(tmp_path, monkeypatch):
    random, shapes = np.random.RandomState(0), {"lm_head": [VOCAB, 128], f"{LAYER}.mlp.gate": [8, 128]}
    codes = {
        name: random.randint(0, 120, shape, np.uint8) | random.choice(np.uint8([0, 128]), shape)
        for name, shape in shapes.items()
    }

    def as_codes(tensors):
        for name, shape in shapes.items():
            tensors[f"{name}.weight"] = "F8_E4M3", shape, codes[name].tobytes()
            tensors[f"{name}.weight_scale"] = floats(0.002)

    def as_floats(tensors):
        for name, shape in shapes.items():
            tensors[f"{name}.weight"] = "F32", shape, (E4M3[codes[name]] * np.float32(0.002)).tobytes()

    leave_inputs_unrounded(monkeypatch)
    for change in (as_codes, as_floats):
        folder = write_tiny(tmp_path / change.__name__, "qwen3_moe", quantization_config={"quant_method": "fp8"})
        rewrite(folder / "model.safetensors", change)
    assert distance(run_ranks(tmp_path / "as_codes", 2)[0], run_ranks(tmp_path / "as_floats", 1)[0]) < 1e-4


def test_biases_that_the_model_lacks_pass_only_if_they_are_zeros(tmp_path):
    copy_checkpoint(tmp_path, "gptq-act-order", lambda tensors: tensors.update({f"{DOWN}.bias": floats(*[0] * 64)}))
    assert distance(run_ranks(tmp_path, 1)[0], recorded_logits("gptq-act-order")[-1]) < 1e-4
    copy_checkpoint(tmp_path, "gptq-act-order", lambda tensors: tensors.update({f"{DOWN}.bias": floats(*[1] * 64)}))
    with pytest.raises(UserError, match=r"does not call for: .*down_proj\.bias"):
        run_ranks(tmp_path, 1)


def test_a_config_that_has_the_same_files_read_another_way_gives_another_identity(tmp_path):
    copy_checkpoint(tmp_path, "gptq-v2-8-bits", checkpoint_format="gptq", format="gptq")
    assert open_backend(tmp_path).weights != open_backend(FOLDER / "gptq-v2-8-bits").weights


@pytest.mark.parametrize(
    ("name", "agree", "conflict"),
    [
        ("awq", ["awq", "awq_marlin", "wint4"], ["gptq", "wint8"]),
        ("gptq-v2-8-bits", ["gptq", "gptq_marlin", "wint8"], ["wint4", "awq"]),
        ("fp8-blocks", ["fp8", "block_wise_fp8"], ["wint4", "modelopt"]),
        ("compressed-tensors-int8", ["compressed-tensors", "w8a8"], ["fp8", "wint8"]),
        ("modelopt-nvfp4", ["modelopt", "modelopt_fp4", "nvfp4"], ["fp8", "wint2"]),
    ],
)
def test_the_flag_may_describe_a_checkpoint_but_not_change_it(name, agree, conflict):
    assert {choose(FOLDER / name, flag) for flag in agree} == {choose(FOLDER / name)}
    for flag in conflict:
        with pytest.raises(UserError, match=f"--quantization {flag} does not describe this checkpoint"):
            choose(FOLDER / name, flag)


@pytest.mark.parametrize(
    ("name", "scheme"), [("awq", "wint4"), ("fp8-blocks", "block_wise_fp8"), ("modelopt-nvfp4", "nvfp4")]
)
def test_dummy_weights_take_the_scheme_nearest_to_the_config_s(name, scheme):
    assert open_backend(FOLDER / name, load_format="dummy").weights.decoder.endswith(f"-{scheme}")


def group(weights=None, **others):
    weights = {"num_bits": 4, "strategy": "group", "group_size": 128} | (weights or {})
    return {"config_groups": {"a": {"targets": ["Linear"], "weights": weights, **others}}}


@pytest.mark.parametrize(
    ("method", "options", "words"),
    [
        ("bitsandbytes", {}, "quant_method to bitsandbytes, which is not supported; these are: fp8, awq"),
        (None, {"quantization": "wint2"}, "quantization_config.quantization to wint2"),
        (None, {"bits": 4}, "no valid quantization_config.quant_method"),
        ("fp8", {"fmt": "e5m2"}, "fmt to e5m2"),
        ("fp8", {"weight_block_size": [128, 0]}, "weight_block_size"),
        ("awq", {"version": "gemv"}, "version to gemv"),
        ("awq", {"bits": 3}, "bits to 3"),
        ("awq", {"bits": "4"}, 'bits to the text "4"'),
        ("awq", {"zero_point": False}, "zero_point to False"),
        ("awq", {"group_size": 0}, "group_size to 0"),
        ("gptq", {"bits": 3}, "bits to 3"),
        ("gptq", {"bits": 4, "checkpoint_format": "marlin"}, "checkpoint_format to marlin"),
        ("gptq", {"bits": 4, "dynamic": {"+:.*": {"bits": 2}}}, "bits to 2"),
        ("modelopt", {"quant_algo": "W4A8_AWQ"}, "quant_algo to W4A8_AWQ"),
        ("modelopt", {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "MXFP8"}}}, "MXFP8"),
        ("modelopt", {"quant_algo": "NVFP4", "group_size": 32}, "group_size to 32"),
        ("compressed-tensors", group({"num_bits": 2}), r"config_groups\.a\.weights\.num_bits to 2"),
        ("compressed-tensors", group({"type": "float", "group_size": 32}), "strategy to group"),
        ("compressed-tensors", group(input_activations={"num_bits": 8}), "input_activations"),
        ("compressed-tensors", group(output_activations={"num_bits": 8}), "output_activations"),
        ("compressed-tensors", group(targets=["re:("]), "targets"),
        ("compressed-tensors", group() | {"format": "marlin-24"}, "format to marlin-24"),
        ("compressed-tensors", group() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("compressed-tensors", group() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
    ],
)
def test_an_unsupported_variant_is_refused_by_name(tmp_path, method, options, words):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": method, **options}}))
    with pytest.raises(UserError, match=words):
        choose(tmp_path)


def unquantized_k(tensors):
    del tensors[f"{K}.weight_scale"]
    tensors[f"{K}.weight"] = "F32", [64, 64], bytes(4 * 64 * 64)


def k_in_order(tensors):
    tensors[f"{K}.g_idx"] = "I32", [64], (np.arange(64, dtype=np.int32) // 32).tobytes()


@pytest.mark.parametrize(
    ("name", "change", "options", "words"),
    [
        ("awq", lambda t: t.pop(f"{Q}.qzeros"), {}, r"no tensor .*q_proj\.qzeros"),
        ("awq", None, {"group_size": 64}, r"q_proj\.qzeros has shape \[4, 16\]; config.json implies \[2, 16\]"),
        ("awq", None, {"quant_method": "gptq"}, r"q_proj\.qweight has shape"),
        ("awq", None, {"quant_method": "fp8"}, r"q_proj\.qweight, for which config.json has no"),
        ("gptq-act-order", None, {"checkpoint_format": "gptq_v2"}, "not those of symmetric GPTQ in version 2"),
        ("gptq-act-order", lambda t: t.update({f"{Q}.g_idx": ("I32", [64], b"\1" * 256)}), {}, "groups beyond the 2"),
        ("gptq-act-order", k_in_order, {}, "group their inputs differently"),
        ("compressed-tensors-int8", unquantized_k, {}, "k_proj is not quantized"),
        ("modelopt-fp8", lambda t: t.update({f"{Q}.weight_scale": floats(np.inf)}), {}, "not finite"),
        ("modelopt-fp8", lambda t: t.pop(f"{Q}.weight_scale"), {}, r"q_proj\.weight is of type F8_E4M3"),
        ("modelopt-nvfp4", lambda t: t.update({f"{Q}.pre_quant_scale": floats(1)}), {}, "pre_quant_scale"),
        ("modelopt-nvfp4", lambda t: t.update({f"{K}.k_scale": floats(0)}), {}, "k_scale must be positive"),
    ],
)
def test_tensors_that_do_not_fit_their_config_are_refused(tmp_path, name, change, options, words):
    with pytest.raises(UserError, match=words):
        open_backend(copy_checkpoint(tmp_path, name, change, **options))


def test_a_quantized_checkpoint_in_paddle_s_layout_is_refused(tmp_path):
    with pytest.raises(UserError, match="quantized checkpoint in Paddle's layout"):
        open_backend(write_tiny_paddle(tmp_path, "ernie4_5", quantization_config={"quant_method": "fp8"}))


def test_a_checkpoint_with_only_kv_scales_takes_a_scheme(tmp_path):
    options = {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": {"num_bits": 8}}
    folder = write_tiny(tmp_path, quantization_config=options)
    assert choose(folder, "compressed-tensors") == choose(folder)
    assert choose(folder, "wint8").scheme == "wint8"
