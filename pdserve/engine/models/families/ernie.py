"""ERNIE 4.5, both dense and with experts. `paddle_layout.py` reads its -Paddle checkpoints."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pdserve.engine.layers.grouped_attention import GroupedAttentionReader
from pdserve.engine.layers.layer import LayerSpec
from pdserve.engine.layers.routing import MoEConfig
from pdserve.engine.models.families.base import Family
from pdserve.engine.models.options import Options
from pdserve.engine.models.proposer import ProposerSpec

_DEFAULTS = {"rms_norm_eps": 1e-5, "rope_theta": 5e5, "max_position_embeddings": 131072, "tie_word_embeddings": True}
_MUST_BE: dict[str, tuple[Any, ...]] = {
    "is_quantized": (False,),
    "use_rmsnorm": (True,),
    "compression_ratio": (1,),
    "add_tail_layers": (False,),
}
_MUST_BE_WITH_EXPERTS: dict[str, tuple[Any, ...]] = {
    "use_bias": (False,),
    "moe_gate_act": ("softmax",),
    "moe_group_experts": (False,),
    "moe_norm_gate_logits": (True,),
    "moe_use_hard_gate": (False,),
}


def read_moe(options: Options, num_layers: int) -> MoEConfig:
    interval = options.count("moe_layer_interval", 1)
    first_layer = options.index("moe_layer_start_index", 1)
    last_layer = options.index("moe_layer_end_index", -1, minimum=-1)
    if last_layer == -1:
        last_layer = num_layers - 1
    num_experts = options.count("moe_num_experts")
    has_bias = options.read("moe_use_aux_free", bool, True)
    return MoEConfig(
        layers=tuple(
            index for index in range(interval - 1, num_layers, interval) if first_layer <= index <= last_layer
        ),
        num_experts=num_experts,
        top_k=options.count("moe_k"),
        width=options.count("moe_intermediate_size"),
        # The default is that of ERNIE's own code, on which the config of the 300B model relies.
        num_shared=options.index("moe_num_shared_experts", 0),
        bias=("moe_statics.e_score_correction_bias", (1, num_experts)) if has_bias else None,
        least_sum=options.amount("moe_norm_min", 1e-12),
    )


def _make_proposer(layers: Sequence[LayerSpec], moe: MoEConfig | None) -> ProposerSpec:
    """The MTP layer is built like the decoder's first layer."""
    return ProposerSpec(
        layer=replace(layers[0], prefix="model.mtp_block.0"),
        token_norm="model.mtp_emb_norm.0",
        hidden_norm="model.mtp_hidden_norm.0",
        projection="model.mtp_linear_proj.0",
        final_norm=None,
    )


ERNIE = Family(
    model_type="ernie4_5",
    architectures=("Ernie4_5ForCausalLM", "Ernie4_5_ForCausalLM"),
    defaults={**_DEFAULTS, "num_key_value_heads": 2, "head_dim": 128},
    must_be=_MUST_BE,
    read_mixers=GroupedAttentionReader(qkv_bias="use_bias", out_bias="use_bias", rope_interleaved=True),
    mlp_bias="use_bias",
)
ERNIE_MOE = Family(
    model_type="ernie4_5_moe",
    architectures=("Ernie4_5_MoeForCausalLM",),
    defaults={**_DEFAULTS, "num_key_value_heads": 4},
    must_be=_MUST_BE | _MUST_BE_WITH_EXPERTS,
    read_mixers=GroupedAttentionReader(rope_interleaved=True),
    read_moe=read_moe,
    make_proposer=_make_proposer,
    mtp_prefix="model.mtp_",
)
