"""Has each format's own library quantize a tiny seeded model and save it. Run it with `make reference`.

Beside each checkpoint go the logits of transformers, in FP32, on the weights that the library reads back from it.
The libraries need different versions of transformers, so each has an environment of its own.
"""

import contextlib
import importlib.metadata
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.reference.checkpoints import (
    POSITIONS,
    TINY,
    VOCAB,
    reference_prompt,
    save_bfloat16,
    seeded_tensors,
    write_tokenizer,
)

FOLDER = Path(__file__).resolve().parent / "quantized"

# Groups of 32 make five in the MLP, so two ranks cut through one.
_SMALL = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 1, "tie_word_embeddings": True}
LLAMA = TINY["llama"] | _SMALL | {"num_attention_heads": 2, "num_key_value_heads": 1}
# Qwen2 has biases.
QWEN2 = LLAMA | {
    "model_type": "qwen2",
    "architectures": ["Qwen2ForCausalLM"],
    "hidden_size": 128,
    "intermediate_size": 192,
}
BLOCKS = LLAMA | {"hidden_size": 128, "intermediate_size": 256, "head_dim": 128}
SPARSE = TINY["qwen3_moe"] | _SMALL | {"num_attention_heads": 2, "num_key_value_heads": 1}
SPARSE |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "mlp_only_layers": []}
CALIBRATION = torch.tensor(np.random.RandomState(1).randint(4, VOCAB, (8, 64)))


def write_base(config):
    folder = Path(tempfile.mkdtemp(dir=SCRATCH.name))
    (folder / "config.json").write_text(json.dumps(config))
    save_bfloat16(folder / "model.safetensors", seeded_tensors(config))
    write_tokenizer(folder, VOCAB)
    tokens = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "t2", "pad_token": "t0"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokens))
    return folder, folder.with_suffix(".quantized")


def load(folder, dtype=torch.float32, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, torch_dtype=dtype, **options)


def record(name, base, saved, weights):
    """`weights` replace those of the `base` folder."""
    tensors = {key: weights[key].detach().float().contiguous().clone() for key in load_file(base / "model.safetensors")}
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    with torch.no_grad():
        logits = load(base)(torch.tensor([reference_prompt(VOCAB)])).logits[0, POSITIONS].numpy()
    folder = FOLDER / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for file in ("config.json", "hf_quant_config.json", "model.safetensors"):
        if (saved / file).exists():
            shutil.copy(saved / file, folder)
    np.savez(folder / "logits.npz", logits=logits, made_with=f"{LIBRARY} {importlib.metadata.version(LIBRARY)}")
    print("wrote", folder)


def by_llmcompressor():
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    def group(preset, target="Linear", **weights):
        scheme = preset_name_to_scheme(preset, [target])
        scheme.weights = scheme.weights.model_copy(update=weights)
        return scheme

    fp8_kv = {"kv_cache_scheme": {"num_bits": 8, "type": "float", "strategy": "tensor"}}
    mixed = [group("W8A16", group_size=32), group("W4A16_ASYM", "re:.*(gate|up)_proj", group_size=32)]
    mixed += [group("FP8_DYNAMIC", "model.layers.0.mlp.down_proj")]
    cases = {
        "int4-experts": (SPARSE, [group("W4A16", group_size=32)], {"ignore": ["lm_head", "re:.*mlp.gate$"]}),
        "int8": (LLAMA, [group("W8A8")], {}),
        "fp8-static": (LLAMA, [group("FP8")], fp8_kv),
        "fp8-blocks": (LLAMA, [group("FP8_BLOCK", block_structure=[48, 32])], {}),
        "nvfp4": (LLAMA, [group("NVFP4")], {}),
        "mixed": (LLAMA, mixed, {"ignore": ["lm_head", "re:.*o_proj"]}),
    }
    data = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in CALIBRATION]
    for name, (config, groups, options) in cases.items():
        base, saved = write_base(config)
        for each in groups:
            if each.input_activations and each.input_activations.group_size == 128:
                each.input_activations.group_size = 32
        groups = {f"group_{index}": each for index, each in enumerate(groups)}
        recipe = QuantizationModifier(config_groups=groups, **{"ignore": ["lm_head"], **options})
        oneshot(
            str(base),
            recipe=recipe,
            dataset=torch.utils.data.DataLoader(data),
            output_dir=str(saved),
            precision="bfloat16",
        )
        record(f"compressed-tensors-{name}", base, saved, _decompressed(saved))


def _decompressed(saved):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationConfig, dequantize
    from compressed_tensors.utils.match import match_name

    config = QuantizationConfig.model_validate(json.loads((saved / "config.json").read_text())["quantization_config"])
    tensors = load_file(saved / "model.safetensors")
    for layer, own in _layers(tensors, "weight_scale"):
        named = [each for each in config.config_groups.values() if any(match_name(layer, t) for t in each.targets)]
        scheme = named[0] if named else config.config_groups["group_0"]
        own = {key: each.float() if each.dtype == torch.bfloat16 else each for key, each in own.items()}
        weight = BaseCompressor.get_value_from_registry(scheme.format).decompress(own, scheme)["weight"]
        if "weight_global_scale" in own:  # That was rounded to BF16. These are the same steps in FP32.
            codes = unpack_fp4_from_uint8(own["weight_packed"], *weight.shape, torch.float32)
            scales = {"scale": own["weight_scale"].float(), "global_scale": own["weight_global_scale"]}
            weight = dequantize(codes, args=scheme.weights, **scales)
        tensors[f"{layer}.weight"] = weight
    return tensors


def _layers(tensors, mark):
    """Returns the names of the layers that have the tensor `mark`, each with that layer's tensors."""
    names = [key.removesuffix(f".{mark}") for key in tensors if key.endswith(f".{mark}")]
    return [
        (name, {key[len(name) + 1 :]: each for key, each in tensors.items() if key.startswith(f"{name}.")})
        for name in names
    ]


def by_transformers():
    """`from_pretrained` quantizes only on a GPU, so this calls the operation that it would, and loads the result."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    base, saved = write_base(BLOCKS)
    settings = transformers.FineGrainedFP8Config(modules_to_not_convert=["lm_head", "model.layers.0.self_attn.o_proj"])
    tensors = load_file(base / "model.safetensors")
    matrices = {key: each for key, each in tensors.items() if "_proj" in key and "o_proj" not in key}
    config = transformers.AutoConfig.from_pretrained(base)
    config.quantization_config = settings
    config.save_pretrained(saved)
    tensors |= Fp8Quantize(FineGrainedFP8HfQuantizer(settings)).convert(matrices)
    save_file(tensors, saved / "model.safetensors", {"format": "pt"})
    record("fp8-blocks", base, saved, load(saved).state_dict())


def by_autoawq():
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    base, saved = write_base(QWEN2)
    model = AutoAWQForCausalLM.from_pretrained(str(base))
    model.quantize(
        None, {"q_group_size": 32, "w_bit": 4, "version": "GEMM"}, CALIBRATION.tolist(), max_calib_seq_len=64
    )
    model.save_quantized(str(saved))
    tensors = load_file(saved / "model.safetensors")
    for layer, own in _layers(tensors, "qweight"):
        tensors[f"{layer}.weight"] = dequantize_gemm(own["qweight"], own["qzeros"], own["scales"].float(), 4, 32).T
    record("awq", base, saved, tensors)


def by_gptqmodel():
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # It cannot start with the one that it chooses on two cores.
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    down_in_8_bits = {r"+:.*down_proj": {"bits": 8, "group_size": -1}, r"-:.*o_proj": {}}
    cases = {
        "act-order": (LLAMA, {"bits": 4, "desc_act": True}),
        "v1-zeros": (LLAMA, {"bits": 4, "sym": False, "desc_act": False, "dynamic": down_in_8_bits}),
        "v2-8-bits": (LLAMA, {"bits": 8, "sym": False, "desc_act": True, "format": "gptq_v2"}),
    }
    data = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in CALIBRATION]
    for name, (config, options) in cases.items():
        base, saved = write_base(config)
        model = GPTQModel.load(
            str(base),
            QuantizeConfig(group_size=32, act_group_aware=False, device="cpu", offload_to_disk=False, **options),
        )
        model.quantize(data, backend=BACKEND.TORCH)
        model.save(str(saved))
        model = GPTQModel.load(str(saved), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16).model
        tensors = load_file(saved / "model.safetensors")
        for layer, _ in _layers(tensors, "qweight"):
            tensors[f"{layer}.weight"] = model.get_submodule(layer).float().dequantize_weight().T
        record(f"gptq-{name}", base, saved, tensors)


def by_modelopt():
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    fp8_kv = mtq.update_quant_cfg_with_kv_cache_quant(mtq.NVFP4_DEFAULT_CFG, mtq.FP8_KV_CFG["quant_cfg"])
    for name, settings in {"nvfp4": fp8_kv, "fp8": mtq.FP8_DEFAULT_CFG}.items():
        base, saved = write_base(LLAMA)
        export_hf_checkpoint(
            mtq.quantize(load(base, torch.bfloat16), settings, lambda model: model(CALIBRATION)), export_dir=saved
        )
        tensors = load_file(saved / "model.safetensors")
        plain = load_file(base / "model.safetensors")
        for layer, own in _layers(tensors, "weight_scale"):
            stored = (NVFP4QTensor if name == "nvfp4" else FP8QTensor)(
                plain[f"{layer}.weight"].shape, torch.float32, own["weight"]
            )
            blocks = {"double_scale": own["weight_scale_2"], "block_sizes": {-1: 16}} if name == "nvfp4" else {}
            tensors[f"{layer}.weight"] = stored.dequantize(scale=own["weight_scale"], **blocks)
        record(f"modelopt-{name}", base, saved, tensors)


if __name__ == "__main__":
    LIBRARY = sys.argv[1]
    SCRATCH = tempfile.TemporaryDirectory()
    with SCRATCH, contextlib.chdir(SCRATCH.name):  # Some libraries leave logs where they run.
        globals()[f"by_{LIBRARY.removeprefix('nvidia-')}"]()
