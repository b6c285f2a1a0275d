"""ERNIE 4.5, dense or a mixture of experts. `paddle_layout.py` reads its -Paddle checkpoints."""

from typing import Any

from pdserve.engine.layers.moe import MoEConfig
from pdserve.engine.models.families.base import Family, PredictorNames
from pdserve.engine.models.options import Options

_DEFAULTS = {"rms_norm_eps": 1e-5, "rope_theta": 5e5, "max_position_embeddings": 131072, "tie_word_embeddings": True}
_MUST_BE: dict[str, tuple[Any, ...]] = {
    "is_quantized": (False,),
    "use_rmsnorm": (True,),
    "compression_ratio": (1,),
    "add_tail_layers": (False,),
}


def _read_mixture(options: Options, num_layers: int) -> MoEConfig:
    options.require({"use_bias": (False,), "moe_gate_act": ("softmax",), "moe_group_experts": (False,)})
    options.require({"moe_norm_gate_logits": (True,), "moe_use_hard_gate": (False,)})
    every = options.count("moe_layer_interval", 1)
    first = options.index("moe_layer_start_index", 1)
    last = options.index("moe_layer_end_index", -1, least=-1)
    num_experts = options.count("moe_num_experts")
    biased = options.read("moe_use_aux_free", bool, True)
    return MoEConfig(
        layers=tuple(i for i in range(every - 1, num_layers, every) if first <= i and (last == -1 or i <= last)),
        num_experts=num_experts,
        top_k=options.count("moe_k"),
        width=options.count("moe_intermediate_size"),
        num_shared=options.index("moe_num_shared_experts", 0),  # ERNIE's own default, on which the 300B's config relies
        bias=("moe_statics.e_score_correction_bias", (1, num_experts)) if biased else None,
        least_sum=options.amount("moe_norm_min", 1e-12),
    )


ERNIE = Family(
    "ernie4_5",
    ("Ernie4_5ForCausalLM", "Ernie4_5_ForCausalLM"),
    {**_DEFAULTS, "num_key_value_heads": 2, "head_dim": 128},
    must_be=_MUST_BE,
    qkv_bias="use_bias",
    out_bias="use_bias",
    mlp_bias="use_bias",
    rope_interleaved=True,
)
ERNIE_MOE = Family(
    "ernie4_5_moe",
    ("Ernie4_5_MoeForCausalLM",),
    {**_DEFAULTS, "num_key_value_heads": 4},
    must_be=_MUST_BE,
    rope_interleaved=True,
    read_mixture=_read_mixture,
    draft_prefix="model.mtp_",
    predictor=PredictorNames(
        token_norm="model.mtp_emb_norm.0",
        hidden_norm="model.mtp_hidden_norm.0",
        projection="model.mtp_linear_proj.0",
        layer="model.mtp_block.0",
        final_norm=None,
        like_layer=0,
    ),
)
