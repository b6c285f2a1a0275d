"""The families with sliding windows. No window is a multiple of a block, and the prompt is several windows long."""

import json

import numpy as np

from tests.reference.tensors import EOS, VOCAB, from_bfloat16, mlp_shapes, to_bfloat16

_COMMON = {
    "vocab_size": VOCAB,
    "eos_token_id": EOS,
    "max_position_embeddings": 4096,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
# Three layers have a window and two have none. So a window page is two blocks, of which the second has a spare slot.
_GEMMA3 = {
    **_COMMON,
    "model_type": "gemma3_text",
    "num_hidden_layers": 5,
    "sliding_window": 24,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 40,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_GPT_OSS = {
    **_COMMON,
    "model_type": "gpt_oss",
    "architectures": ["GptOssForCausalLM"],
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "sliding_window": 35,
    "swiglu_limit": 1.5,
    "rope_theta": 150000,
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 128, "truncate": False},
}
CONFIGS = {
    "mistral": {
        **_COMMON,
        "model_type": "mistral",
        "architectures": ["MistralForCausalLM"],
        "num_hidden_layers": 2,
        "head_dim": 128,
        "sliding_window": 40,
    },
    "qwen2-window": {
        **_COMMON,
        "model_type": "qwen2",
        "architectures": ["Qwen2ForCausalLM"],
        "num_hidden_layers": 3,
        "use_sliding_window": True,
        "sliding_window": 21,
        "max_window_layers": 2,
    },
    "gemma3_text": {
        **_GEMMA3,
        "architectures": ["Gemma3ForCausalLM"],
        "num_hidden_layers": 3,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "query_pre_attn_scalar": 168,
        "attention_bias": True,
        "rope_theta": 5e5,
        "rope_local_base_freq": 500,
    },
    "gemma3": {
        "model_type": "gemma3",
        "architectures": ["Gemma3ForConditionalGeneration"],
        "eos_token_id": EOS,
        "mm_tokens_per_image": 1,
        "text_config": _GEMMA3,
        "vision_config": {
            "model_type": "siglip_vision_model",
            "hidden_size": 8,
            "num_attention_heads": 1,
            "num_hidden_layers": 0,
            "image_size": 2,
            "patch_size": 2,
            "vision_use_head": False,
        },
    },
    "gpt_oss": _GPT_OSS,
    "gpt_oss-mxfp4": {
        **_GPT_OSS,
        "layer_types": ["full_attention", "sliding_attention"],
        "quantization_config": {
            "quant_method": "mxfp4",
            "modules_to_not_convert": [
                "model.layers.*.self_attn",
                "model.layers.*.mlp.router",
                "model.embed_tokens",
                "lm_head",
            ],
        },
    },
}
DISTRIBUTIONS = {
    "sinks": (2.5, 1.5),  # A sink then takes a good share of the softmax from a window's keys.
    "gate_up_proj": (0, 0.1),
    "down_proj": (0, 0.1),
}
# Without these, a tiny Gemma repeats one token whatever the context. Its embedding is scaled up and tied to the head,
# and the norm after attention amplifies what is nearly the same mean of the values at every position.
_GEMMA3_FACTORS = {
    "embed_tokens.weight": 1 / 8,
    "model.norm.weight": 5,
    "q_norm.weight": 2,
    "post_attention_layernorm.weight": 1 / 3,
}
_VISION_SHAPES = {
    "vision_tower.vision_model.embeddings.patch_embedding.weight": (8, 3, 2, 2),
    "vision_tower.vision_model.embeddings.patch_embedding.bias": (8,),
    "vision_tower.vision_model.embeddings.position_embedding.weight": (1, 8),
    "vision_tower.vision_model.post_layernorm.weight": (8,),
    "vision_tower.vision_model.post_layernorm.bias": (8,),
    "multi_modal_projector.mm_input_projection_weight": (8, 128),
    "multi_modal_projector.mm_soft_emb_norm.weight": (8,),
}


def shapes(config):
    if "text_config" in config:
        text_shapes = shapes(config["text_config"])
        return {f"language_model.{name}": shape for name, shape in text_shapes.items()} | _VISION_SHAPES
    hidden = config["hidden_size"]
    tensors = {"model.embed_tokens.weight": (VOCAB, hidden), "model.norm.weight": (hidden,)}
    if config["model_type"] != "gemma3_text":
        tensors["lm_head.weight"] = (VOCAB, hidden)
    layer_shapes = _attention_shapes(config) | _feed_forward_shapes(config)
    for index in range(config["num_hidden_layers"]):
        tensors |= {f"model.layers.{index}.{name}": shape for name, shape in layer_shapes.items()}
    return tensors


def _attention_shapes(config):
    family = config["model_type"]
    hidden = config["hidden_size"]
    query_width = config["num_attention_heads"] * config["head_dim"]
    kv_width = config["num_key_value_heads"] * config["head_dim"]
    matrices = {
        "q": (query_width, hidden),
        "k": (kv_width, hidden),
        "v": (kv_width, hidden),
        "o": (hidden, query_width),
    }
    tensors = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    for name, shape in matrices.items():
        tensors[f"self_attn.{name}_proj.weight"] = shape
        if family == "gpt_oss" or config.get("attention_bias") or (family == "qwen2" and name != "o"):
            tensors[f"self_attn.{name}_proj.bias"] = shape[:1]
    if family == "gpt_oss":
        tensors["self_attn.sinks"] = (config["num_attention_heads"],)
    if family == "gemma3_text":
        tensors |= {f"self_attn.{name}_norm.weight": (config["head_dim"],) for name in "qk"}
    return tensors


def _feed_forward_shapes(config):
    hidden = config["hidden_size"]
    width = config["intermediate_size"]
    if experts := config.get("num_local_experts"):
        return {
            "mlp.router.weight": (experts, hidden),
            "mlp.router.bias": (experts,),
            "mlp.experts.gate_up_proj": (experts, hidden, 2 * width),
            "mlp.experts.gate_up_proj_bias": (experts, 2 * width),
            "mlp.experts.down_proj": (experts, width, hidden),
            "mlp.experts.down_proj_bias": (experts, hidden),
        }
    tensors = {f"{module}.weight": shape for module, shape in mlp_shapes("mlp", hidden, width).items()}
    if config["model_type"] == "gemma3_text":
        tensors |= {f"{place}_feedforward_layernorm.weight": (hidden,) for place in ("pre", "post")}
    return tensors


def _for_gemma3(name, values):
    values = values * next((factor for suffix, factor in _GEMMA3_FACTORS.items() if name.endswith(suffix)), 1)
    return values - 1 if name.endswith("norm.weight") else values  # Its norms add 1 to their weight.


def convert(config, tensors):
    if config["model_type"].startswith("gemma3"):
        tensors = {name: to_bfloat16(_for_gemma3(name, from_bfloat16(bits))) for name, bits in tensors.items()}
    if "quantization_config" in config:
        random = np.random.RandomState(0)
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            # A block has 32 codes in 16 bytes. Its scale is a power of two, with an exponent's bias of 127.
            blocks_shape = (experts, outputs, inputs // 32)
            tensors[f"{name}_blocks"] = random.randint(0, 256, (*blocks_shape, 16), np.uint8)
            tensors[f"{name}_scales"] = random.randint(120, 124, blocks_shape, np.uint8)
    return tensors


def load(folder, dtype):
    from transformers import Mxfp4Config

    from tests.reference import make_reference

    if "quantization_config" not in json.loads((folder / "config.json").read_text()):
        return make_reference.load(folder, dtype)
    # transformers unpacks the experts to BF16, which holds them exactly, whatever type the rest is loaded in.
    model = make_reference.load(folder, dtype, quantization_config=Mxfp4Config(dequantize=True))
    for name, parameter in model.named_parameters():
        if name.endswith("_proj"):
            parameter.data = parameter.data.to(dtype)
    return model
