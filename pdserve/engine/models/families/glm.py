"""GLM-4.5 and GLM-4.7-Flash. Both have DeepSeek-V3's experts and MTP layer, and the second has its attention too."""

from dataclasses import replace
from typing import Literal

from pdserve.engine.layers.grouped_attention import GroupedAttentionReader
from pdserve.engine.layers.latent_attention import read_latent_attention
from pdserve.engine.layers.routing import MoEConfig
from pdserve.engine.models.families.base import Family
from pdserve.engine.models.families.deepseek import DEEPSEEK_V3, SIGMOID_ROUTING, SigmoidMoEReader, make_proposer
from pdserve.engine.models.options import Options


def _read_lite_moe(options: Options, num_layers: int) -> MoEConfig:
    moe = SigmoidMoEReader(num_experts=64, top_k=4, scale=1.8)(options, num_layers)
    mlp_types = options.optional("mlp_layer_types", list[Literal["dense", "sparse"]])
    if mlp_types is None:
        # transformers then makes the first layer dense, whatever this key says.
        options.require({"first_k_dense_replace": (1,)})
        return moe
    if len(mlp_types) != num_layers:
        options.refuse("mlp_layer_types", f": it needs an entry for each of the {num_layers} layers")
    return replace(moe, layers=tuple(index for index, mlp_type in enumerate(mlp_types) if mlp_type == "sparse"))


GLM_MOE = Family(
    model_type="glm4_moe",
    architectures=("Glm4MoeForCausalLM",),
    defaults={
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e4,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "partial_rotary_factor": 0.5,
    },
    must_be={**SIGMOID_ROUTING},
    read_mixers=GroupedAttentionReader(qkv_bias="attention_bias", qk_norm="use_qk_norm"),
    read_moe=SigmoidMoEReader(num_experts=128, top_k=8, scale=1.0),
    make_proposer=make_proposer,
    mtp_prefix="model.layers.{}.",
)
GLM_MOE_LITE = Family(
    model_type="glm4_moe_lite",
    architectures=("Glm4MoeLiteForCausalLM",),
    defaults={
        **DEEPSEEK_V3.defaults,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 202752,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
    },
    must_be=DEEPSEEK_V3.must_be,
    read_mixers=read_latent_attention,
    read_moe=_read_lite_moe,
    make_proposer=make_proposer,
    mtp_prefix="model.layers.{}.",
)
