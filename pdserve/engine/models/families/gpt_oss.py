"""GPT-OSS, a mixture of experts whose layers have a window and full attention in turn, both with sinks."""

from pdserve.engine.layers.activation import clamped_swiglu
from pdserve.engine.layers.grouped_attention import GroupedAttentionReader, Windows, windows_by_layer_type
from pdserve.engine.layers.routing import MoEConfig
from pdserve.engine.models.families.base import Family
from pdserve.engine.models.options import Options


def _read_windows(options: Options, num_layers: int) -> Windows:
    return windows_by_layer_type(options, is_sliding_by_default=[index % 2 == 0 for index in range(num_layers)])


def _read_moe(options: Options, num_layers: int) -> MoEConfig:
    num_experts = options.count("num_experts", options.count("num_local_experts", 128))
    return MoEConfig(
        layers=tuple(range(num_layers)),
        num_experts=num_experts,
        top_k=options.count("num_experts_per_tok", 4),
        width=options.count("intermediate_size"),
        router_name="router",
        bias=("router.bias", (num_experts,)),
        bias_in_logits=True,
        least_sum=0.0,  # A softmax over the chosen experts is the one over all of them, divided by its sum there.
        interleaved=True,
        activation=clamped_swiglu(alpha=options.amount("swiglu_alpha", 1.702), limit=options.amount("swiglu_limit", 7)),
    )


GPT_OSS = Family(
    model_type="gpt_oss",
    architectures=("GptOssForCausalLM",),
    defaults={
        "rms_norm_eps": 1e-5,
        "rope_theta": 1.5e5,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "attention_bias": True,
        "sliding_window": 128,
    },
    read_mixers=GroupedAttentionReader(
        qkv_bias="attention_bias", out_bias="attention_bias", sinks=True, read_windows=_read_windows
    ),
    overflows_float16=True,
    read_moe=_read_moe,
)
