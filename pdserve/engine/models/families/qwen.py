"""Qwen2, Qwen2.5 and Qwen3, dense or mixtures of experts."""

from pdserve.engine.layers.moe import MoEConfig
from pdserve.engine.models.families.base import Family
from pdserve.engine.models.options import Options

_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 32768, "num_key_value_heads": 32}


def _read_mixture(options: Options, num_layers: int) -> MoEConfig:
    every = options.count("decoder_sparse_step", 1)
    dense = options.read("mlp_only_layers", list[int], [])
    return MoEConfig(
        layers=tuple(index for index in range(every - 1, num_layers, every) if index not in dense),
        num_experts=options.count("num_experts", options.count("num_local_experts", 128)),
        top_k=options.count("num_experts_per_tok", 8),
        width=options.count("moe_intermediate_size"),
        least_sum=0.0 if options.switch("norm_topk_prob") else None,
    )


QWEN2 = Family("qwen2", ("Qwen2ForCausalLM",), _DEFAULTS, qkv_bias=True)
QWEN3 = Family(
    "qwen3",
    ("Qwen3ForCausalLM",),
    {**_DEFAULTS, "head_dim": 128},
    qkv_bias="attention_bias",
    out_bias="attention_bias",
    qk_norm=True,
)
QWEN3_MOE = Family(
    "qwen3_moe",
    ("Qwen3MoeForCausalLM",),
    {**_DEFAULTS, "num_key_value_heads": 4},
    qkv_bias="attention_bias",
    out_bias="attention_bias",
    qk_norm=True,
    read_mixture=_read_mixture,
)
