"""Llama 2 and 3, and the models that share their code, such as SmolLM2."""

from pdserve.engine.layers.grouped_attention import GroupedAttentionReader
from pdserve.engine.models.families.base import Family

LLAMA = Family(
    model_type="llama",
    architectures=("LlamaForCausalLM",),
    defaults={"rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 2048},
    read_mixers=GroupedAttentionReader(qkv_bias="attention_bias", out_bias="attention_bias"),
    mlp_bias="mlp_bias",
)
