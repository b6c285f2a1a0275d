"""DeepSeek-V2 and V3, which have latent attention and experts. R1 and Kimi K2 are built as V3 is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pdserve.engine.layers.latent_attention import read_latent_attention
from pdserve.engine.layers.layer import LayerSpec
from pdserve.engine.layers.moe import MoESpec
from pdserve.engine.layers.routing import MoEConfig
from pdserve.engine.models.families.base import Family
from pdserve.engine.models.options import Options
from pdserve.engine.models.proposer import ProposerSpec

_DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "rope_interleave": True,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
SIGMOID_ROUTING = {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)}


@dataclass(frozen=True, kw_only=True)
class SigmoidMoEReader:
    """Reads the experts of V3, whose routing GLM has too. The fields are a family's defaults."""

    num_experts: int
    top_k: int
    scale: float
    num_dense_layers: int = 1
    num_groups: int = 1
    top_groups: int = 1

    def __call__(self, options: Options, num_layers: int) -> MoEConfig:
        num_experts = options.count("n_routed_experts", options.count("num_local_experts", self.num_experts))
        return MoEConfig(
            layers=tuple(range(options.index("first_k_dense_replace", self.num_dense_layers), num_layers)),
            num_experts=num_experts,
            top_k=options.count("num_experts_per_tok", self.top_k),
            width=options.count("moe_intermediate_size"),
            num_shared=options.index("n_shared_experts", 1),
            sigmoid=True,
            bias=("gate.e_score_correction_bias", (num_experts,)),
            num_groups=options.count("n_group", self.num_groups),
            top_groups=options.count("topk_group", self.top_groups),
            least_sum=1e-20 if options.read("norm_topk_prob", bool, True) else None,
            scale=options.amount("routed_scaling_factor", self.scale),
        )


def make_proposer(layers: Sequence[LayerSpec], moe: MoEConfig | None) -> ProposerSpec:
    """The MTP layer is numbered after the decoder's last layer, and always has experts.

    Some checkpoints keep copies of the embedding and of the head beside it. Neither is read.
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


def _read_v2_moe(options: Options, num_layers: int) -> MoEConfig:
    moe = MoEConfig(
        layers=tuple(range(options.index("first_k_dense_replace", 0), num_layers)),
        num_experts=options.count("n_routed_experts", options.count("num_experts", 64)),
        top_k=options.count("num_experts_per_tok"),
        width=options.count("moe_intermediate_size"),
        num_shared=options.index("n_shared_experts", 2),
        scale=options.amount("routed_scaling_factor", 1.0),
    )
    if options.read("topk_method", str, "greedy") == "greedy":
        return moe
    num_groups = options.count("n_group")
    return replace(moe, num_groups=num_groups, top_groups=options.count("topk_group"), group_score_experts=1)


DEEPSEEK_V2 = Family(
    model_type="deepseek_v2",
    architectures=("DeepseekV2ForCausalLM",),
    defaults={**_DEFAULTS, "max_position_embeddings": 2048},
    must_be={
        "scoring_func": ("softmax",),
        "topk_method": ("greedy", "group_limited_greedy"),
        "mlp_bias": (False,),
        "rope_interleave": (True,),
        # DeepSeek's own code follows these two and transformers disregards them, so the meaning of others is unsure.
        "norm_topk_prob": (False,),
        "moe_layer_freq": (1,),
    },
    read_mixers=read_latent_attention,
    overflows_float16=True,
    read_moe=_read_v2_moe,
)
DEEPSEEK_V3 = Family(
    model_type="deepseek_v3",
    architectures=("DeepseekV3ForCausalLM",),
    defaults={**_DEFAULTS, "max_position_embeddings": 4096},
    must_be={**SIGMOID_ROUTING, "moe_layer_freq": (1,)},
    read_mixers=read_latent_attention,
    overflows_float16=True,
    read_moe=SigmoidMoEReader(num_experts=256, top_k=8, scale=2.5, num_dense_layers=3, num_groups=8, top_groups=4),
    make_proposer=make_proposer,
    mtp_prefix="model.layers.{}.",
)
KIMI_K2 = replace(DEEPSEEK_V3, model_type="kimi_k2")
