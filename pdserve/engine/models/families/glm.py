"""GLM-4.5, a mixture of experts."""

from pdserve.engine.layers.moe import MoEConfig
from pdserve.engine.models.families.base import Family, PredictorNames
from pdserve.engine.models.options import Options


def _read_mixture(options: Options, num_layers: int) -> MoEConfig:
    options.require({"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)})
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


GLM_MOE = Family(
    "glm4_moe",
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
    read_mixture=_read_mixture,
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
)
