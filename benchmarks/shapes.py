"""Model folders with published shapes and no weights, for `--load-format dummy`."""

import itertools
import json
import random
import string
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB = 151_936
_QWEN3 = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": VOCAB,
    "head_dim": 128,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40_960,
    "rope_theta": 1e6,
    "eos_token_id": 151_645,
}
_QWEN3_VL_TOKENS = {
    151_652: "<|vision_start|>",
    151_653: "<|vision_end|>",
    151_655: "<|image_pad|>",
    151_656: "<|video_pad|>",
}
_QWEN3_VL_TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}{% endfor %}"
)
_QWEN3_VL_PREPROCESSOR = {
    "size": {"shortest_edge": 65_536, "longest_edge": 16_777_216},
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
}
_QWEN3_5 = {
    "vocab_size": 248_320,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 262_144,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "mtp_num_hidden_layers": 1,
    "eos_token_id": 248_044,
}
_DEEPSEEK = {
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "max_position_embeddings": 163_840,
}
_YARN = {"rope_type": "yarn", "original_max_position_embeddings": 4096}
_BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def _sizes(*, layers: int, hidden: int, mlp: int | None, heads: int) -> dict[str, Any]:
    return {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp, "num_attention_heads": heads}


SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-8b": {**_QWEN3, **_sizes(layers=36, hidden=4096, mlp=12_288, heads=32)},
    "qwen3-0.6b": {**_QWEN3, **_sizes(layers=28, hidden=1024, mlp=3072, heads=16), "tie_word_embeddings": True},
    "qwen3-vl-8b": {
        "model_type": "qwen3_vl",
        "vocab_size": VOCAB,
        "image_token_id": 151_655,
        "text_config": {
            **_QWEN3,
            **_sizes(layers=36, hidden=4096, mlp=12_288, heads=32),
            "model_type": "qwen3_vl_text",
            "max_position_embeddings": 262_144,
            "rope_theta": 5e6,
            "rope_scaling": {"mrope_interleaved": True, "mrope_section": [24, 20, 20]},
        },
        "vision_config": {
            "depth": 27,
            "hidden_size": 1152,
            "intermediate_size": 4304,
            "num_heads": 16,
            "patch_size": 16,
            "out_hidden_size": 4096,
            "deepstack_visual_indexes": [8, 16, 24],
        },
    },
    "qwen3-30b-a3b": {
        **_QWEN3,
        **_sizes(layers=48, hidden=2048, mlp=6144, heads=32),
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "ernie-4.5-21b-a3b": {
        **_sizes(layers=28, hidden=2560, mlp=12_288, heads=20),
        "model_type": "ernie4_5_moe",
        "vocab_size": 103_424,
        "num_key_value_heads": 4,
        "moe_num_experts": 64,
        "moe_k": 6,
        "moe_num_shared_experts": 2,
        "moe_intermediate_size": 1536,
        "moe_layer_start_index": 1,
        "eos_token_id": 2,
    },
    "qwen3.5-9b": {
        **_QWEN3_5,
        **_sizes(layers=32, hidden=4096, mlp=12_288, heads=16),
        "model_type": "qwen3_5_text",
        "num_key_value_heads": 4,
    },
    "qwen3.5-35b-a3b": {
        **_QWEN3_5,
        **_sizes(layers=40, hidden=2048, mlp=None, heads=16),
        "model_type": "qwen3_5_moe_text",
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "quantization_config": _BLOCK_FP8,
    },
    "deepseek-v2-lite": {
        **_DEEPSEEK,
        **_sizes(layers=27, hidden=2048, mlp=10_944, heads=16),
        "model_type": "deepseek_v2",
        "vocab_size": 102_400,
        "q_lora_rank": None,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1408,
        "topk_method": "greedy",
        "rope_scaling": {**_YARN, "factor": 40, "mscale": 0.707, "mscale_all_dim": 0.707},
        "eos_token_id": 100_001,
    },
    # One dense layer and three with experts, whose weights take 39 GB.
    "deepseek-v3-4-layers": {
        **_DEEPSEEK,
        **_sizes(layers=4, hidden=7168, mlp=18_432, heads=128),
        "model_type": "deepseek_v3",
        "vocab_size": 129_280,
        "q_lora_rank": 1536,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "rope_scaling": {**_YARN, "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0},
        "quantization_config": _BLOCK_FP8,
        "eos_token_id": 1,
    },
    "gpt-oss-20b": {
        **_sizes(layers=24, hidden=2880, mlp=2880, heads=64),
        "model_type": "gpt_oss",
        "vocab_size": 201_088,
        "head_dim": 64,
        "num_key_value_heads": 8,
        "sliding_window": 128,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "max_position_embeddings": 131_072,
        "rope_theta": 150_000,
        "rope_scaling": {**_YARN, "factor": 32, "truncate": False},
        "quantization_config": {"quant_method": "mxfp4"},
        "eos_token_id": 200_002,
    },
}


def write_shape(name: str, parent: str | None = None, **changes: Any) -> Path:
    """Returns a new folder. Its tokenizer has a word for every id, so that a router has to detokenize in earnest."""
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=parent))
    (folder / "config.json").write_text(json.dumps(SHAPES[name] | changes))
    words = ("Ġ" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    vocabulary = itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    special_tokens = _QWEN3_VL_TOKENS if "vision_config" in SHAPES[name] else {}
    words_by_id = dict(zip(range(SHAPES[name]["vocab_size"]), vocabulary, strict=False)) | special_tokens
    ids_by_word = {word: token for token, word in words_by_id.items()}
    tokenizer = Tokenizer(models.BPE(ids_by_word, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.decoder = decoders.ByteLevel()
    if special_tokens:
        tokenizer.add_special_tokens(list(special_tokens.values()))
        (folder / "chat_template.jinja").write_text(_QWEN3_VL_TEMPLATE)
        (folder / "preprocessor_config.json").write_text(json.dumps(_QWEN3_VL_PREPROCESSOR))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def random_prompt(length: int, vocab_size: int = VOCAB) -> list[int]:
    return random.choices(range(256, vocab_size), k=length)
