"""Qwen3.5 and Qwen3-Next, whose recurrent layers have the gated delta rule."""

import json

from tests.reference.tensors import EOS, VOCAB, mlp_shapes
from tests.reference.vision import (
    QWEN3_VISION,
    QWEN_TOKEN_IDS,
    VISION_DISTRIBUTIONS,
    qwen3_vision_shapes,
    write_qwen_media_files,
)

_FULL = "full_attention"
_RECURRENT = "linear_attention"
_TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 4096,
    "eos_token_id": EOS,
}
_MROPE = {
    "rope_type": "default",
    "rope_theta": 1e5,
    "partial_rotary_factor": 0.25,
    "mrope_section": [3, 3, 2],
    "mrope_interleaved": True,
}
_DENSE = {**_TEXT, "model_type": "qwen3_5_text", "intermediate_size": 176, "rope_parameters": _MROPE}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
_VISION = {**QWEN_TOKEN_IDS, "vision_config": QWEN3_VISION}

CONFIGS = {
    "qwen3_5": {
        "model_type": "qwen3_5",
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "text_config": {**_DENSE, "num_hidden_layers": 3, "full_attention_interval": 3, "mtp_num_hidden_layers": 1},
        **_VISION,
    },
    # A step that samples nothing ends within this one's recurrent last layer.
    "qwen3_5_text": {
        **_DENSE,
        "architectures": ["Qwen3_5ForCausalLM"],
        "num_hidden_layers": 2,
        "layer_types": [_FULL, _RECURRENT],
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_conv_kernel_dim": 3,
        "attention_bias": True,
        "tie_word_embeddings": True,
        "mtp_num_hidden_layers": 0,
    },
    "qwen3_5_moe": {
        "model_type": "qwen3_5_moe",
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "text_config": {
            **_TEXT,
            **_EXPERTS,
            "model_type": "qwen3_5_moe_text",
            "num_hidden_layers": 2,
            "layer_types": [_RECURRENT, _FULL],
            "rope_parameters": _MROPE,
            "mtp_num_hidden_layers": 1,
        },
        **_VISION,
    },
    "qwen3_next": {
        **_TEXT,
        **_EXPERTS,
        "model_type": "qwen3_next",
        "architectures": ["Qwen3NextForCausalLM"],
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "intermediate_size": 176,
        "mlp_only_layers": [1],
        "norm_topk_prob": False,
        "linear_num_value_heads": 12,
        "rope_theta": 1e5,
        "partial_rotary_factor": 0.5,
    },
}

DISTRIBUTIONS = {
    **VISION_DISTRIBUTIONS,
    "linear_attn.norm.weight": (1, 0.2),
    # All the other norms add 1 to their weights.
    "norm.weight": (0, 0.2),
    "norm_embedding.weight": (0, 0.2),
    "norm_hidden.weight": (0, 0.2),
    # A head's state halves within 5 to 200 tokens, so a wrong state shows long after.
    "A_log": (-3.5, 1),
    "dt_bias": (-0.5, 0.5),
}


def shapes(config):
    text = config.get("text_config", config)
    hidden = text["hidden_size"]
    root = "model.language_model" if "text_config" in config else "model"
    found = {f"{root}.embed_tokens.weight": (VOCAB, hidden), f"{root}.norm.weight": (hidden,)}
    if not text.get("tie_word_embeddings"):
        found["lm_head.weight"] = (VOCAB, hidden)
    if "vision_config" in config:
        found |= qwen3_vision_shapes(config["vision_config"])

    has_experts = "num_experts" in text
    for index in range(text["num_hidden_layers"]):
        if "layer_types" in text:
            is_full = text["layer_types"][index] == _FULL
        else:
            is_full = (index + 1) % text["full_attention_interval"] == 0
        mixer = _attention_shapes(text) if is_full else _recurrent_shapes(text)
        if has_experts and index not in text.get("mlp_only_layers", []):
            mlp = _moe_shapes(text, stacked=config["model_type"] == "qwen3_5_moe")
        else:
            mlp = _dense_shapes(text)
        found |= _layer_shapes(f"{root}.layers.{index}", hidden, mixer | mlp)

    if text.get("mtp_num_hidden_layers", 1):
        # Published checkpoints have this layer's experts one by one, even if the decoder's are stacked.
        mlp = _moe_shapes(text, stacked=False) if has_experts else _dense_shapes(text)
        found |= _layer_shapes("mtp.layers.0", hidden, _attention_shapes(text) | mlp)
        found |= {f"mtp.{name}.weight": (hidden,) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
        found["mtp.fc.weight"] = (hidden, 2 * hidden)
    return found


def write_media_files(folder, config):
    write_qwen_media_files(folder, config)
    # The prompt with media has near ties between experts, and one flip in BF16 moves a row's logits by a fifth. The
    # choice of experts is checked on text.
    if num_experts := config["text_config"].get("num_experts"):
        written = json.loads((folder / "config.json").read_text())
        written["text_config"]["num_experts_per_tok"] = num_experts
        (folder / "config.json").write_text(json.dumps(written))


def _layer_shapes(prefix, hidden, parts):
    norms = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    return {f"{prefix}.{name}": shape for name, shape in (norms | parts).items()}


def _weights(modules):
    return {f"{name}.weight": shape for name, shape in modules.items()}


def _attention_shapes(text):
    hidden = text["hidden_size"]
    dim = text["head_dim"]
    q_width = text["num_attention_heads"] * dim
    kv_width = text["num_key_value_heads"] * dim
    linears = {
        "self_attn.q_proj": (2 * q_width, hidden),
        "self_attn.k_proj": (kv_width, hidden),
        "self_attn.v_proj": (kv_width, hidden),
        "self_attn.o_proj": (hidden, q_width),
    }
    biases = {f"{name}.bias": shape[:1] for name, shape in linears.items() if text.get("attention_bias")}
    return _weights(linears | {"self_attn.q_norm": (dim,), "self_attn.k_norm": (dim,)}) | biases


def _recurrent_shapes(text):
    hidden = text["hidden_size"]
    dim = text["linear_key_head_dim"]
    heads = text["linear_num_value_heads"]
    channels = (2 * text["linear_num_key_heads"] + heads) * dim
    if text["model_type"] == "qwen3_next":
        outputs = {"qkvz": channels + heads * dim, "ba": 2 * heads}
    else:
        outputs = {"qkv": channels, "z": heads * dim, "b": heads, "a": heads}
    modules = {f"in_proj_{name}": (width, hidden) for name, width in outputs.items()}
    modules |= {"conv1d": (channels, 1, text["linear_conv_kernel_dim"]), "norm": (dim,)}
    modules["out_proj"] = (hidden, heads * dim)
    found = _weights(modules) | {"A_log": (heads,), "dt_bias": (heads,)}
    return {f"linear_attn.{name}": shape for name, shape in found.items()}


def _dense_shapes(text):
    return _weights(mlp_shapes("mlp", text["hidden_size"], text["intermediate_size"]))


def _moe_shapes(text, *, stacked):
    hidden = text["hidden_size"]
    width = text["moe_intermediate_size"]
    count = text["num_experts"]
    modules = {"mlp.gate": (count, hidden), "mlp.shared_expert_gate": (1, hidden)}
    modules |= mlp_shapes("mlp.shared_expert", hidden, text["shared_expert_intermediate_size"])
    if stacked:
        stacks = {
            "mlp.experts.gate_up_proj": (count, 2 * width, hidden),
            "mlp.experts.down_proj": (count, hidden, width),
        }
        return _weights(modules) | stacks
    for expert in range(count):
        modules |= mlp_shapes(f"mlp.experts.{expert}", hidden, width)
    return _weights(modules)
