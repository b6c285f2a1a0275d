"""Mistral, which is Llama with an optional sliding window."""

from pdserve.engine.layers.grouped_attention import GroupedAttentionReader, Windows, windows_by_layer_type
from pdserve.engine.models.families.base import Family
from pdserve.engine.models.options import Count, Options


def _read_windows(options: Options, num_layers: int) -> Windows:
    has_window = options.optional("sliding_window", Count) is not None
    return windows_by_layer_type(options, is_sliding_by_default=[has_window] * num_layers)


MISTRAL = Family(
    model_type="mistral",
    architectures=("MistralForCausalLM",),
    defaults={
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    read_mixers=GroupedAttentionReader(read_windows=_read_windows),
)
