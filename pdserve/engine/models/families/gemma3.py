"""Gemma 3, from a checkpoint of the language model alone or from a multimodal one."""

from dataclasses import replace

from pdserve.engine.layers.activation import GELU_TANH
from pdserve.engine.layers.grouped_attention import GroupedAttention, GroupedAttentionReader, windows_by_layer_type
from pdserve.engine.layers.rope import Rope, read_window_rope
from pdserve.engine.models.families.base import Family
from pdserve.engine.models.options import Options

_ATTENTION = GroupedAttentionReader(
    qkv_bias="attention_bias", out_bias="attention_bias", qk_norm=True, qk_norm_offset=1.0
)


def _read_mixers(options: Options, rope: Rope, num_layers: int) -> list[GroupedAttention]:
    softmax_scale = options.amount("query_pre_attn_scalar") ** -0.5
    full = replace(_ATTENTION.read_layer(options, rope), softmax_scale=softmax_scale)
    window_rope = read_window_rope(options)
    period = options.count("sliding_window_pattern")
    is_sliding = [(index + 1) % period != 0 for index in range(num_layers)]
    windows = windows_by_layer_type(options, is_sliding_by_default=is_sliding)
    return [replace(full, window=window, rope=window_rope) if window else full for window in windows]


GEMMA3_TEXT = Family(
    model_type="gemma3_text",
    architectures=("Gemma3ForCausalLM",),
    # The configs of the multimodal checkpoints rely on nearly all of these.
    defaults={
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "tie_word_embeddings": True,
    },
    must_be={
        "hidden_activation": ("gelu_pytorch_tanh",),
        "hidden_act": ("gelu_pytorch_tanh",),
        "attn_logit_softcapping": (),
        "final_logit_softcapping": (),
        "use_bidirectional_attention": (False,),
    },
    read_mixers=_read_mixers,
    activation=GELU_TANH,
    zero_centered_norms=True,
    output_norms=True,
    scales_embedding=True,
    overflows_float16=True,
)
GEMMA3 = replace(
    GEMMA3_TEXT,
    model_type="gemma3",
    architectures=("Gemma3ForConditionalGeneration",),
    text_model_type=GEMMA3_TEXT.model_type,
)
