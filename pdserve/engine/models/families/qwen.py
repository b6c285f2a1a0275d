"""Qwen2, Qwen2.5 and Qwen3, both dense and with experts."""

from dataclasses import replace

from pdserve.engine.layers.grouped_attention import (
    GroupedAttentionReader,
    Windows,
    full_attention_only,
    windows_by_layer_type,
)
from pdserve.engine.layers.routing import MoEConfig
from pdserve.engine.models.families.base import Family
from pdserve.engine.models.options import Count, Options

_DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
}


def _uses_window(options: Options) -> bool:
    return options.switch("use_sliding_window") and options.optional("sliding_window", Count) is not None


def _read_windows(options: Options, num_layers: int) -> Windows:
    """Despite its name, `max_window_layers` counts the first layers, which have no window."""
    if not _uses_window(options):
        return full_attention_only(options, num_layers)
    num_full = options.index("max_window_layers", 28)
    return windows_by_layer_type(options, is_sliding_by_default=[index >= num_full for index in range(num_layers)])


def _read_moe_windows(options: Options, num_layers: int) -> Windows:
    """With experts, transformers gives the window to all layers or to none."""
    if not _uses_window(options):
        return full_attention_only(options, num_layers)
    options.require({"layer_types": (["sliding_attention"] * num_layers,)})
    return windows_by_layer_type(options, is_sliding_by_default=[True] * num_layers)


_QWEN3_ATTENTION = GroupedAttentionReader(
    qkv_bias="attention_bias", out_bias="attention_bias", qk_norm=True, read_windows=_read_windows
)


def _read_moe(options: Options, num_layers: int) -> MoEConfig:
    interval = options.count("decoder_sparse_step", 1)
    dense_layers = options.read("mlp_only_layers", list[int], [])
    return MoEConfig(
        layers=tuple(index for index in range(interval - 1, num_layers, interval) if index not in dense_layers),
        num_experts=options.count("num_experts", options.count("num_local_experts", 128)),
        top_k=options.count("num_experts_per_tok", 8),
        width=options.count("moe_intermediate_size"),
        least_sum=0.0 if options.switch("norm_topk_prob") else None,
    )


QWEN2 = Family(
    model_type="qwen2",
    architectures=("Qwen2ForCausalLM",),
    defaults=_DEFAULTS,
    read_mixers=GroupedAttentionReader(qkv_bias=True, read_windows=_read_windows),
)
QWEN3 = Family(
    model_type="qwen3",
    architectures=("Qwen3ForCausalLM",),
    defaults={**_DEFAULTS, "head_dim": 128},
    read_mixers=_QWEN3_ATTENTION,
)
QWEN3_MOE = Family(
    model_type="qwen3_moe",
    architectures=("Qwen3MoeForCausalLM",),
    defaults={**_DEFAULTS, "num_key_value_heads": 4},
    read_mixers=replace(_QWEN3_ATTENTION, read_windows=_read_moe_windows),
    read_moe=_read_moe,
)
