"""The model families. Each is a few switches on the one decoder, and the defaults that its config may leave out."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]
    defaults: dict[str, Any]
    # Each bias is fixed, or follows the config key named here.
    qkv_bias: str | bool = False
    out_bias: str | bool = False
    mlp_bias: str | bool = False
    qk_norm: bool = False
    rope_interleaved: bool = False


_QWEN_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 32768, "num_key_value_heads": 32}

FAMILIES = {
    "llama": Family(
        ("LlamaForCausalLM",),
        {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 2048},
        qkv_bias="attention_bias",
        out_bias="attention_bias",
        mlp_bias="mlp_bias",
    ),
    "qwen2": Family(("Qwen2ForCausalLM",), _QWEN_DEFAULTS, qkv_bias=True),
    "qwen3": Family(
        ("Qwen3ForCausalLM",),
        {**_QWEN_DEFAULTS, "head_dim": 128},
        qkv_bias="attention_bias",
        out_bias="attention_bias",
        qk_norm=True,
    ),
    "ernie4_5": Family(
        ("Ernie4_5ForCausalLM", "Ernie4_5_ForCausalLM"),
        {
            "rms_norm_eps": 1e-5,
            "rope_theta": 5e5,
            "max_position_embeddings": 131072,
            "num_key_value_heads": 2,
            "head_dim": 128,
            "tie_word_embeddings": True,
        },
        qkv_bias="use_bias",
        out_bias="use_bias",
        mlp_bias="use_bias",
        rope_interleaved=True,
    ),
}
