"""Qwen2.5-VL, Qwen3-VL and SmolVLM, whose checkpoints have an encoder of images."""

from tests.reference.tensors import EOS, VOCAB, mlp_shapes
from tests.reference.vision import (
    IDEFICS_TOKEN_IDS,
    QWEN3_VISION,
    QWEN_TOKEN_IDS,
    QWEN_VISION,
    VISION_DISTRIBUTIONS,
    qwen3_vision_shapes,
    with_biases,
    write_idefics_media_files,
    write_qwen_media_files,
)

_TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 176,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "bos_token_id": 1,
    "eos_token_id": EOS,
    # With a small base even the lowest frequencies turn within an image, so a frequency on the wrong axis shows.
    "rope_theta": 100.0,
}
_QWEN3_TEXT = {
    **_TEXT,
    "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [14, 10, 8]},
}

CONFIGS = {
    "idefics3": {
        "model_type": "idefics3",
        "architectures": ["Idefics3ForConditionalGeneration"],
        **IDEFICS_TOKEN_IDS,
        "scale_factor": 4,
        "tie_word_embeddings": False,
        "text_config": {**_TEXT, "model_type": "llama", "architectures": ["VLlama3ForCausalLM"], "pad_token_id": 0},
        "vision_config": {
            "hidden_size": 48,
            "intermediate_size": 60,
            "num_hidden_layers": 2,
            "num_attention_heads": 3,
            "image_size": 48,
            "patch_size": 4,
        },
    },
    "qwen2_5_vl": {
        "model_type": "qwen2_5_vl",
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        **QWEN_TOKEN_IDS,
        **{key: value for key, value in _TEXT.items() if key != "head_dim"},
        "hidden_size": 256,
        "rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]},
        "tie_word_embeddings": True,
        "vision_config": {
            **QWEN_VISION,
            "out_hidden_size": 256,
            "window_size": 24,
            "fullatt_block_indexes": [1],
            "tokens_per_second": 2,
        },
    },
    "qwen3_vl": {
        "model_type": "qwen3_vl",
        "architectures": ["Qwen3VLForConditionalGeneration"],
        **QWEN_TOKEN_IDS,
        "tie_word_embeddings": False,
        "text_config": {**_QWEN3_TEXT, "model_type": "qwen3_vl_text", "num_hidden_layers": 3},
        "vision_config": {**QWEN3_VISION, "depth": 3, "deepstack_visual_indexes": [0, 1]},
    },
    "qwen3_vl_moe": {
        "model_type": "qwen3_vl_moe",
        "architectures": ["Qwen3VLMoeForConditionalGeneration"],
        **QWEN_TOKEN_IDS,
        "tie_word_embeddings": False,
        "text_config": {
            **_QWEN3_TEXT,
            "model_type": "qwen3_vl_moe_text",
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
        },
        "vision_config": {**QWEN3_VISION, "deepstack_visual_indexes": [1]},
    },
}

DISTRIBUTIONS = VISION_DISTRIBUTIONS | {"experts.gate_up_proj": (0, 0.11), "experts.down_proj": (0, 0.23)}


def shapes(config):
    match config["model_type"]:
        case "idefics3":
            return _text_shapes(config, "model.text_model") | _idefics_vision_shapes(config)
        case "qwen2_5_vl":
            return _text_shapes(config, "model") | _qwen2_5_vision_shapes(config["vision_config"])
    return _text_shapes(config, "model.language_model") | qwen3_vision_shapes(config["vision_config"])


def write_media_files(folder, config):
    write = write_idefics_media_files if config["model_type"] == "idefics3" else write_qwen_media_files
    write(folder, config)


def load(folder, dtype):
    import transformers

    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=dtype, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model


def _text_shapes(config, root):
    text = config.get("text_config", config)
    hidden = text["hidden_size"]
    head_dim = _TEXT["head_dim"]
    q_width = text["num_attention_heads"] * head_dim
    kv_width = text["num_key_value_heads"] * head_dim
    qkv = {f"self_attn.{part}_proj": (q_width if part == "q" else kv_width, hidden) for part in "qkv"}
    modules = qkv | {"self_attn.o_proj": (hidden, q_width)}
    modules |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    layer = with_biases(qkv) if config["model_type"] == "qwen2_5_vl" else {}
    if config["model_type"].startswith("qwen3"):
        modules |= {"self_attn.q_norm": (head_dim,), "self_attn.k_norm": (head_dim,)}
    if count := text.get("num_experts"):
        width = text["moe_intermediate_size"]
        modules["mlp.gate"] = (count, hidden)
        layer["mlp.experts.gate_up_proj"] = (count, hidden, 2 * width)
        layer["mlp.experts.down_proj"] = (count, width, hidden)
    else:
        modules |= mlp_shapes("mlp", hidden, text["intermediate_size"])
    layer |= {f"{name}.weight": shape for name, shape in modules.items()}

    found = {f"{root}.embed_tokens.weight": (VOCAB, hidden), f"{root}.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        found["lm_head.weight"] = (VOCAB, hidden)
    for index in range(text["num_hidden_layers"]):
        found |= {f"{root}.layers.{index}.{name}": shape for name, shape in layer.items()}
    return found


def siglip_shapes(vision):
    hidden = vision["hidden_size"]
    width = vision["intermediate_size"]
    patch_size = vision["patch_size"]
    block = {f"self_attn.{part}_proj": (hidden, hidden) for part in ("q", "k", "v", "out")}
    block |= {
        "layer_norm1": (hidden,),
        "layer_norm2": (hidden,),
        "mlp.fc1": (width, hidden),
        "mlp.fc2": (hidden, width),
    }
    modules = {"embeddings.patch_embedding": (hidden, 3, patch_size, patch_size), "post_layernorm": (hidden,)}
    for index in range(vision["num_hidden_layers"]):
        modules |= {f"encoder.layers.{index}.{name}": shape for name, shape in block.items()}
    found = with_biases(modules)
    found["embeddings.position_embedding.weight"] = ((vision["image_size"] // patch_size) ** 2, hidden)
    return found


def _idefics_vision_shapes(config):
    vision = config["vision_config"]
    projection = (config["text_config"]["hidden_size"], vision["hidden_size"] * config["scale_factor"] ** 2)
    found = {f"model.vision_model.{name}": shape for name, shape in siglip_shapes(vision).items()}
    return found | {"model.connector.modality_projection.proj.weight": projection}


def _qwen2_5_vision_shapes(vision):
    hidden = vision["hidden_size"]
    merged = 4 * hidden
    block = {"attn.qkv": (3 * hidden, hidden), "attn.proj": (hidden, hidden)}
    block = with_biases(block | mlp_shapes("mlp", hidden, vision["intermediate_size"]))
    block |= {"norm1.weight": (hidden,), "norm2.weight": (hidden,)}
    found = with_biases({"merger.mlp.0": (merged, merged), "merger.mlp.2": (vision["out_hidden_size"], merged)})
    found["merger.ln_q.weight"] = (hidden,)
    found["patch_embed.proj.weight"] = (hidden, 3, 2, vision["patch_size"], vision["patch_size"])
    for index in range(vision["depth"]):
        found |= {f"blocks.{index}.{name}": shape for name, shape in block.items()}
    return {f"visual.{name}": shape for name, shape in found.items()}
