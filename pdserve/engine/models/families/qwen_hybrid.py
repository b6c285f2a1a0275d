"""Qwen3-Next and Qwen3.5, in which most layers are recurrent and the others have gated attention."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import msgspec

from pdserve.common.errors import UserError
from pdserve.engine.layers.gated_delta import GatedDelta
from pdserve.engine.layers.grouped_attention import GroupedAttention, GroupedAttentionReader
from pdserve.engine.layers.layer import LayerSpec, MixerSpec
from pdserve.engine.layers.moe import MoESpec
from pdserve.engine.layers.mrope import interleaved_axes
from pdserve.engine.layers.rope import Rope
from pdserve.engine.layers.routing import MoEConfig
from pdserve.engine.models.families.base import Family
from pdserve.engine.models.families.qwen import QWEN3_MOE
from pdserve.engine.models.families.qwen_vl import read_qwen3_encoder
from pdserve.engine.models.options import Options
from pdserve.engine.models.proposer import ProposerSpec

_DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.25,
    "max_position_embeddings": 32768,
    "head_dim": 256,
}
_MUST_BE: dict[str, tuple[Any, ...]] = {
    "attn_output_gate": (True,),
    "output_gate_type": ("silu", "swish"),
    "mtp_use_dedicated_embeddings": (False,),
}
_ATTENTION = GroupedAttentionReader(
    qkv_bias="attention_bias", out_bias="attention_bias", qk_norm=True, qk_norm_offset=1.0, output_gate=True
)
_FULL = "full_attention"
_RECURRENT = "linear_attention"


def _read_mixers(options: Options, rope: Rope, num_layers: int, *, interleaved: bool) -> list[MixerSpec]:
    attention = _ATTENTION.read_layer(options, rope)
    head_dim = options.count("linear_key_head_dim", 128)
    if options.count("linear_value_head_dim", 128) != head_dim:
        raise UserError("config.json's linear_value_head_dim and linear_key_head_dim differ, which is not supported")
    recurrent = GatedDelta(
        hidden_size=attention.hidden_size,
        total_key_heads=options.count("linear_num_key_heads", 16),
        total_value_heads=options.count("linear_num_value_heads", 32),
        head_dim=head_dim,
        conv_width=options.read("linear_conv_kernel_dim", Annotated[int, msgspec.Meta(ge=2, le=8)], 4),
        total_shards=attention.total_kv_heads,
        interleaved=interleaved,
    )
    interval = options.count("full_attention_interval", 4)
    default_types = [_RECURRENT if (index + 1) % interval else _FULL for index in range(num_layers)]
    layer_types = options.read("layer_types", list[str], default_types)
    if unknown_types := set(layer_types) - {_FULL, _RECURRENT}:
        raise UserError(f"config.json has layer_types {sorted(unknown_types)}, which are not supported")
    if len(layer_types) != num_layers:
        raise UserError(f"config.json has {len(layer_types)} layer_types for {num_layers} layers")
    if _FULL not in layer_types:
        raise UserError(f"config.json's layer_types have no {_FULL} layer, which is not supported")
    return [attention if layer_type == _FULL else recurrent for layer_type in layer_types]


def _read_moe(options: Options, num_layers: int) -> MoEConfig:
    assert QWEN3_MOE.read_moe
    shared_width = options.count("shared_expert_intermediate_size", 512)
    return replace(QWEN3_MOE.read_moe(options, num_layers), gated_shared_width=shared_width)


def _make_proposer(layers: Sequence[LayerSpec], moe: MoEConfig | None) -> ProposerSpec:
    """The MTP layer always has full attention, and has experts if the model has any."""
    like = next(layer for layer in layers if isinstance(layer.mixer, GroupedAttention))
    return ProposerSpec(
        layer=replace(like, prefix="mtp.layers.0", mlp=MoESpec(like.hidden_size, moe) if moe else like.mlp),
        token_norm="mtp.pre_fc_norm_embedding",
        hidden_norm="mtp.pre_fc_norm_hidden",
        projection="mtp.fc",
        final_norm="mtp.norm",
    )


QWEN3_5_TEXT = Family(
    model_type="qwen3_5_text",
    architectures=("Qwen3_5ForCausalLM",),
    defaults={**_DEFAULTS, "num_key_value_heads": 4},
    must_be=_MUST_BE,
    read_mixers=partial(_read_mixers, interleaved=False),
    make_proposer=_make_proposer,
    mtp_prefix="mtp.",
    mtp_layers_key="mtp_num_hidden_layers",
    zero_centered_norms=True,
)
QWEN3_5 = replace(
    QWEN3_5_TEXT,
    model_type="qwen3_5",
    architectures=("Qwen3_5ForConditionalGeneration",),
    text_model_type=QWEN3_5_TEXT.model_type,
    read_encoder=partial(read_qwen3_encoder, has_taps=False),
    read_rope_axes=partial(interleaved_axes, default=(11, 11, 10)),
)
_MOE_DEFAULTS = {**_DEFAULTS, "num_key_value_heads": 2, "moe_intermediate_size": 512, "norm_topk_prob": True}
QWEN3_5_MOE_TEXT = replace(
    QWEN3_5_TEXT,
    model_type="qwen3_5_moe_text",
    architectures=("Qwen3_5MoeForCausalLM",),
    defaults={**_MOE_DEFAULTS, "num_experts": 256},
    # transformers disregards these three keys in this family, so what another value means is unknown.
    must_be=_MUST_BE | {"norm_topk_prob": (True,), "mlp_only_layers": ([],), "decoder_sparse_step": (1,)},
    read_moe=_read_moe,
)
QWEN3_5_MOE = replace(
    QWEN3_5_MOE_TEXT,
    model_type="qwen3_5_moe",
    architectures=("Qwen3_5MoeForConditionalGeneration",),
    text_model_type=QWEN3_5_MOE_TEXT.model_type,
    read_encoder=QWEN3_5.read_encoder,
    read_rope_axes=QWEN3_5.read_rope_axes,
)
QWEN3_NEXT = replace(
    QWEN3_5_TEXT,
    model_type="qwen3_next",
    architectures=("Qwen3NextForCausalLM",),
    defaults={**_MOE_DEFAULTS, "num_experts": 512, "num_experts_per_tok": 10},
    read_mixers=partial(_read_mixers, interleaved=True),
    read_moe=_read_moe,
    mtp_layers_key="num_nextn_predict_layers",
)
