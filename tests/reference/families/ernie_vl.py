"""ERNIE-4.5-VL and PaddleOCR-VL, with the tensors that Baidu publishes."""

import json

from tests.reference.families import multimodal
from tests.reference.tensors import EOS, VOCAB, from_bfloat16, mlp_shapes
from tests.reference.vision import VISION_DISTRIBUTIONS, with_biases, write_media_tokenizer

# The last tokens of the vocabulary, by the names that the configs have for them.
TOKENS = {
    "image_start_token": "<|IMAGE_START|>",
    "image_end_token": "<|IMAGE_END|>",
    "video_start_token": "<|VIDEO_START|>",
    "video_end_token": "<|VIDEO_END|>",
    "image_token": "<|IMAGE_PLACEHOLDER|>",
    "video_token": "<|VIDEO_PLACEHOLDER|>",
}
TOKEN_IDS = {f"{name}_id": token for token, name in enumerate(TOKENS, VOCAB - len(TOKENS))}

_TEXT = {
    "vocab_size": VOCAB,
    "intermediate_size": 176,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "eos_token_id": EOS,
    "use_bias": False,
}
_PATCH_SIZE = 4

CONFIGS = {
    "ernie4_5_vl_moe": {
        "model_type": "ernie4_5_vl_moe",
        "architectures": ["Ernie4_5_VLMoeForConditionalGeneration"],
        **TOKEN_IDS,
        "tie_word_embeddings": True,
        "text_config": {
            **_TEXT,
            "model_type": "ernie4_5_vl_moe_text",
            "hidden_size": 256,
            "num_hidden_layers": 3,
            "mlp_layer_types": ["dense", "sparse", "sparse"],
            "moe_num_experts": 4,
            "moe_k": 2,
            "moe_intermediate_size": [96, 32],
            "moe_num_shared_experts": 2,
            "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [11, 11, 10]},
        },
        "vision_config": {
            "depth": 2,
            "hidden_size": 48,
            "intermediate_size": 96,
            "num_heads": 2,
            "patch_size": _PATCH_SIZE,
        },
    },
    "paddleocr_vl": {
        "model_type": "paddleocr_vl",
        "architectures": ["PaddleOCRVLForConditionalGeneration"],
        "image_token_id": TOKEN_IDS["image_token_id"],
        "video_token_id": TOKEN_IDS["video_token_id"],
        "vision_start_token_id": TOKEN_IDS["image_start_token_id"],
        "vision_end_token_id": TOKEN_IDS["image_end_token_id"],
        **_TEXT,
        "hidden_size": 128,
        "head_dim": 64,
        "num_hidden_layers": 2,
        "rope_theta": 100.0,
        "rope_scaling": {"type": "default", "rope_type": "default", "mrope_section": [8, 12, 12]},
        "tie_word_embeddings": False,
        "compression_ratio": 1.0,
        "use_3d_rope": True,
        "rope_is_neox_style": True,
        "vision_config": {
            "model_type": "paddleocr_vl",
            "hidden_size": 48,
            "intermediate_size": 60,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            # The table has 9 positions a side, so it is stretched along one side of an image and shrunk along another.
            "image_size": 38,
            "patch_size": _PATCH_SIZE,
        },
    },
}

DISTRIBUTIONS = VISION_DISTRIBUTIONS | {
    "ln.weight": (1, 0.2),
    "_linear.3.weight": (1, 0.2),
    "gate.weight": (0, 0.08),
    "gate.weight_1": (0, 0.08),
    # With these biases no recorded position has a near tie between experts, which BF16's rounding would decide.
    "correction_bias": (0, 0.13),
}


def shapes(config):
    if config["model_type"] == "paddleocr_vl":
        return _text_shapes(config, config) | _paddleocr_vision_shapes(config)
    return _text_shapes(config, config["text_config"]) | _ernie_vision_shapes(config)


def convert(config, tensors):
    """ERNIE's routers are stored in FP32."""
    routers = [name for name in tensors if ".gate." in name or ".moe_statics." in name]
    return tensors | {name: from_bfloat16(tensors[name]) for name in routers}


def write_media_files(folder, config):
    """An image becomes 4 to 64 tokens."""
    image = "<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>"
    write_media_tokenizer(folder, list(TOKENS.values()), image=image, video=image.replace("IMAGE", "VIDEO"), **TOKENS)
    family = "PaddleOCRVL" if config["model_type"] == "paddleocr_vl" else "Ernie4_5_VLMoe"
    shared = {
        "processor_class": f"{family}Processor",
        "patch_size": _PATCH_SIZE,
        "merge_size": 2,
        "size": {"shortest_edge": 256, "longest_edge": 4096},
    }
    images = shared | {"image_processor_type": f"{family}ImageProcessor"}
    if config["model_type"] == "paddleocr_vl":
        images |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    else:
        # Drawing the time on frames needs a font, which only the real checkpoints have.
        videos = {"video_processor_type": f"{family}VideoProcessor", "min_frames": 4, "draw_on_frames": False}
        (folder / "video_preprocessor_config.json").write_text(json.dumps(shared | videos))
    (folder / "preprocessor_config.json").write_text(json.dumps(images))


def load(folder, dtype):
    """transformers leaves it to its processor to mark ERNIE's vision tokens, and the prompt of text has some."""
    model = multimodal.load(folder, dtype)
    if model.config.model_type == "paddleocr_vl":
        return model
    forward = model.forward
    model.forward = lambda tokens: forward(tokens, moe_mm_token_type_ids=tokens >= min(TOKEN_IDS.values()))
    return model


def _text_shapes(config, text):
    hidden = text["hidden_size"]
    found = {"model.embed_tokens.weight": (VOCAB, hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        found["lm_head.weight"] = (VOCAB, hidden)
    for index, kind in enumerate(text.get("mlp_layer_types", ["dense"] * text["num_hidden_layers"])):
        modules = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
        modules |= {f"self_attn.{part}_proj": (256 if part == "q" else 128, hidden) for part in "qkv"}
        modules["self_attn.o_proj"] = (hidden, 256)
        layer = {}
        if kind == "dense":
            modules |= mlp_shapes("mlp", hidden, text["intermediate_size"])
        else:
            count = text["moe_num_experts"]
            widths = text["moe_intermediate_size"]
            for expert in range(2 * count):
                modules |= mlp_shapes(f"mlp.experts.{expert}", hidden, widths[expert // count])
            modules |= mlp_shapes("mlp.shared_experts", hidden, text["moe_num_shared_experts"] * widths[0])
            layer = {"mlp.gate.weight": (hidden, count), "mlp.gate.weight_1": (hidden, count)}
            layer["mlp.moe_statics.e_score_correction_bias"] = (2, count)
        layer |= {f"{name}.weight": shape for name, shape in modules.items()}
        found |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return found


def _ernie_vision_shapes(config):
    vision = config["vision_config"]
    hidden = vision["hidden_size"]
    width = vision["intermediate_size"]
    merged = 4 * hidden
    text_hidden = config["text_config"]["hidden_size"]
    block = {"norm1": (hidden,), "attn.qkv": (3 * hidden, hidden), "attn.proj": (hidden, hidden)}
    block |= {"norm2": (hidden,), "mlp.fc1": (width, hidden), "mlp.fc2": (hidden, width)}
    modules = {"vision_model.ln": (hidden,), "model.resampler_model.mlp": (text_hidden, merged)}
    for index in range(vision["depth"]):
        modules |= {f"vision_model.blocks.{index}.{name}": shape for name, shape in block.items()}
    for name, num_inputs in (("spatial_linear", merged), ("temporal_linear", 2 * merged)):
        stages = {0: (merged, num_inputs), 2: (merged, merged), 3: (merged,)}
        modules |= {f"model.resampler_model.{name}.{stage}": shape for stage, shape in stages.items()}
    return with_biases(modules) | {
        "vision_model.patch_embed.proj.weight": (hidden, 3 * _PATCH_SIZE**2),
        "model.resampler_model.after_norm.weight": (text_hidden,),
    }


def _paddleocr_vision_shapes(config):
    vision = config["vision_config"]
    hidden = vision["hidden_size"]
    merged = 4 * hidden
    tower = multimodal.siglip_shapes(vision)
    tower |= {"embeddings.packing_position_embedding.weight": (16, hidden), "head.probe": (1, 1, hidden)}
    projector = {"pre_norm": (hidden,), "linear_1": (merged, merged), "linear_2": (config["hidden_size"], merged)}
    found = {f"visual.vision_model.{name}": shape for name, shape in tower.items()}
    return found | {f"mlp_AR.{name}": shape for name, shape in with_biases(projector).items()}
