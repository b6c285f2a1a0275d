"""GLM-4.5, a mixture of experts."""

from collections.abc import Sequence
from dataclasses import replace

from pdserve.engine.layers.grouped_attention import GroupedAttentionReader
from pdserve.engine.layers.layer import LayerSpec
from pdserve.engine.layers.moe import MoESpec
from pdserve.engine.layers.routing import MoEConfig
from pdserve.engine.models.families.base import Family
from pdserve.engine.models.options import Options
from pdserve.engine.models.proposer import ProposerSpec


def _read_moe(options: Options, num_layers: int) -> MoEConfig:
    num_experts = options.count("n_routed_experts", options.count("num_local_experts", 128))
    return MoEConfig(
        layers=tuple(range(options.index("first_k_dense_replace", 1), num_layers)),
        num_experts=num_experts,
        top_k=options.count("num_experts_per_tok", 8),
        width=options.count("moe_intermediate_size"),
        num_shared=options.index("n_shared_experts", 1),
        sigmoid=True,
        bias=("gate.e_score_correction_bias", (num_experts,)),
        num_groups=options.count("n_group", 1),
        top_groups=options.count("topk_group", 1),
        least_sum=1e-20 if options.read("norm_topk_prob", bool, True) else None,
        scale=options.amount("routed_scaling_factor", 1.0),
    )


def _make_proposer(layers: Sequence[LayerSpec], moe: MoEConfig | None) -> ProposerSpec:
    """The MTP layer is numbered after the decoder's last layer, and always has experts.

    GLM-4.5 keeps copies of the embedding and of the head beside it, and GLM-4.6 does not. Neither is read.
    """
    assert moe
    prefix = f"model.layers.{len(layers)}"
    last_layer = layers[-1]
    return ProposerSpec(
        layer=replace(last_layer, prefix=prefix, mlp=MoESpec(last_layer.hidden_size, moe)),
        token_norm=f"{prefix}.enorm",
        hidden_norm=f"{prefix}.hnorm",
        projection=f"{prefix}.eh_proj",
        final_norm=f"{prefix}.shared_head.norm",
    )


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
    must_be={"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)},
    read_mixers=GroupedAttentionReader(qkv_bias="attention_bias", qk_norm="use_qk_norm"),
    read_moe=_read_moe,
    make_proposer=_make_proposer,
    mtp_prefix="model.layers.{}.",
)
