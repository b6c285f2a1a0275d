"""The model families. Each is a few switches on the one decoder, and the defaults that its config may leave out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pdengine.model.mixture import Mixture, read_ernie, read_glm, read_qwen3
from pdengine.model.options import Options


@dataclass(frozen=True)
class PredictorNames:
    """The parts of the first layer for multi-token prediction. {} stands for the decoder's number of layers."""

    token_norm: str
    hidden_norm: str
    projection: str  # of those two norms side by side
    layer: str
    final_norm: str | None  # None shares the decoder's
    like_layer: int | None  # It has experts if this layer of the decoder has; with None, always.


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]
    defaults: dict[str, Any]
    # Each of these is fixed, or follows the config key named here.
    qkv_bias: str | bool = False
    out_bias: str | bool = False
    mlp_bias: str | bool = False
    qk_norm: str | bool = False
    rope_interleaved: bool = False
    read_mixture: Callable[[Options, int], Mixture] | None = None
    # How the names of multi-token prediction's tensors begin, which may go unread. {} counts on from the last layer.
    draft_prefix: str | None = None
    predictor: PredictorNames | None = None


_QWEN_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 32768, "num_key_value_heads": 32}
_ERNIE_DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}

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
    "qwen3_moe": Family(
        ("Qwen3MoeForCausalLM",),
        {**_QWEN_DEFAULTS, "num_key_value_heads": 4},
        qkv_bias="attention_bias",
        out_bias="attention_bias",
        qk_norm=True,
        read_mixture=read_qwen3,
    ),
    "ernie4_5": Family(
        ("Ernie4_5ForCausalLM", "Ernie4_5_ForCausalLM"),
        {**_ERNIE_DEFAULTS, "num_key_value_heads": 2, "head_dim": 128},
        qkv_bias="use_bias",
        out_bias="use_bias",
        mlp_bias="use_bias",
        rope_interleaved=True,
    ),
    "ernie4_5_moe": Family(
        ("Ernie4_5_MoeForCausalLM",),
        {**_ERNIE_DEFAULTS, "num_key_value_heads": 4},
        rope_interleaved=True,
        read_mixture=read_ernie,
        draft_prefix="model.mtp_",
        predictor=PredictorNames(
            token_norm="model.mtp_emb_norm.0",
            hidden_norm="model.mtp_hidden_norm.0",
            projection="model.mtp_linear_proj.0",
            layer="model.mtp_block.0",
            final_norm=None,
            like_layer=0,
        ),
    ),
    "glm4_moe": Family(
        ("Glm4MoeForCausalLM",),
        {
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e4,
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "partial_rotary_factor": 0.5,
        },
        qkv_bias="attention_bias",
        qk_norm="use_qk_norm",
        read_mixture=read_glm,
        draft_prefix="model.layers.{}.",
        # GLM-4.5 keeps copies of the embedding and the head beside these, and GLM-4.6 does not.
        predictor=PredictorNames(
            token_norm="model.layers.{}.enorm",
            hidden_norm="model.layers.{}.hnorm",
            projection="model.layers.{}.eh_proj",
            layer="model.layers.{}",
            final_norm="model.layers.{}.shared_head.norm",
            like_layer=None,
        ),
    ),
}
