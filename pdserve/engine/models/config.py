"""Reads a checkpoint's config.json into a `ModelSpec`. A model that we cannot run exactly is refused."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

import msgspec

from pdserve.common.errors import UserError
from pdserve.common.hub.multimodal import VISION_PREFIXES, flatten_config
from pdserve.common.identity import identify, set_fields
from pdserve.engine.layers.grouped_attention import GroupedAttention
from pdserve.engine.layers.layer import LayerSpec, MixerSpec
from pdserve.engine.layers.mlp import MLPSpec
from pdserve.engine.layers.modality_moe import ModalityMoESpec, VisionExperts
from pdserve.engine.layers.moe import MoESpec
from pdserve.engine.layers.rope import read_rope
from pdserve.engine.layers.routing import MoEConfig
from pdserve.engine.models.encoder import EncoderSpec
from pdserve.engine.models.families import FAMILIES, all_families
from pdserve.engine.models.families.base import MAX_LAYERS, Family
from pdserve.engine.models.options import Options
from pdserve.engine.models.spec import HeadSpec, ModelSpec

# Keys that would change the result in any family, with the values under which they do not.
_MUST_BE: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "per_layer_config": ({},),
}


def read_config(raw: dict[str, Any]) -> ModelSpec:
    family = _find_family(raw)
    whole_config = Options(raw)
    if family.text_model_type:
        if not family.may_be_flat:
            whole_config.read("text_config", dict[str, Any])  # This refuses a config that has none.
        whole_config.within("text_config").require({"model_type": (family.text_model_type, family.model_type)})
        raw = flatten_config(raw)
    raw = {**family.defaults, **raw}
    options = Options(raw)
    options.require(_MUST_BE | family.must_be)

    hidden_size = options.count("hidden_size")
    num_layers = options.read("num_hidden_layers", Annotated[int, msgspec.Meta(gt=0, le=MAX_LAYERS)])
    max_position_embeddings = options.count("max_position_embeddings")
    norm_eps = options.amount("rms_norm_eps")
    rope = read_rope(raw, max_position_embeddings)
    # In other families, transformers disregards this key or fails on it, so what the author meant is unknown.
    if rope.partial_rotary_factor != 1 and "partial_rotary_factor" not in family.defaults:
        raise UserError(f"config.json sets partial_rotary_factor, which is not supported for {raw['model_type']}")

    head = HeadSpec(
        hidden_size,
        vocab_size=options.count("vocab_size"),
        tied=options.switch("tie_word_embeddings"),
        embedding_scale=math.sqrt(hidden_size) if family.scales_embedding else 1.0,
    )
    mixers = family.read_mixers(options, rope, num_layers)
    encoder = _read_encoder(family, whole_config, hidden_size=hidden_size, num_layers=num_layers)
    if encoder:
        mixers = [_with_rope_axes(mixer, family, options) for mixer in mixers]
    moe = family.read_moe(options, num_layers) if family.read_moe else None
    vision_experts = family.read_vision_experts(whole_config) if family.read_vision_experts else None
    # A model without dense layers need not give their width.
    default_width = moe.width if moe and len(moe.layers) == num_layers else None
    dense_mlp = MLPSpec(
        hidden_size,
        options.count("intermediate_size", default_width),
        has_bias=options.switch(family.mlp_bias),
        activation=family.activation,
    )
    layers = [
        LayerSpec(
            prefix=f"model.layers.{index}",
            hidden_size=hidden_size,
            mixer=mixer,
            mlp=_make_mixture(hidden_size, moe, vision_experts) if moe and index in moe.layers else dense_mlp,
            output_norms=family.output_norms,
        )
        for index, mixer in enumerate(mixers)
    ]

    num_mtp_layers = options.read(family.mtp_layers_key, Annotated[int, msgspec.Meta(ge=0, le=MAX_LAYERS)], 1)
    unused_prefixes = VISION_PREFIXES if family.text_model_type and not encoder else ()
    unused_prefixes += family.unused_prefixes
    if family.mtp_prefix:
        mtp_indices = range(num_layers, num_layers + max(1, num_mtp_layers))
        unused_prefixes += tuple(family.mtp_prefix.format(index) for index in mtp_indices)

    stored_dtype = raw.get("dtype") or raw.get("torch_dtype")
    return ModelSpec(
        layers=tuple(layers),
        head=head,
        norm_eps=norm_eps,
        max_positions=rope.context_length(max_position_embeddings),
        dtype="float16" if stored_dtype == "float16" and not family.overflows_float16 else "bfloat16",
        identity=_identify(
            family,
            head=head,
            mixers=mixers,
            dense_mlp=dense_mlp,
            moe=moe,
            vision_experts=vision_experts,
            norm_eps=norm_eps,
            encoder=encoder,
        ),
        unused_prefixes=unused_prefixes,
        available_proposer=family.make_proposer(layers, moe) if family.make_proposer and num_mtp_layers else None,
        zero_centered_norms=family.zero_centered_norms,
        overflows_float16=family.overflows_float16,
        encoder=encoder,
    )


def _make_mixture(hidden_size: int, moe: MoEConfig, vision_experts: VisionExperts | None) -> MoESpec:
    return ModalityMoESpec(hidden_size, moe, vision_experts) if vision_experts else MoESpec(hidden_size, moe)


def _read_encoder(family: Family, options: Options, *, hidden_size: int, num_layers: int) -> EncoderSpec | None:
    """A checkpoint without a `vision_config` serves text alone."""
    if not family.read_encoder or options.optional("vision_config", dict[str, Any]) is None:
        return None
    encoder = family.read_encoder(options, hidden_size)
    if len(encoder.taps) >= num_layers:
        raise UserError(f"config.json needs fewer deepstack_visual_indexes than its {num_layers} decoder layers")
    return encoder


def _with_rope_axes(mixer: MixerSpec, family: Family, options: Options) -> MixerSpec:
    if not family.read_rope_axes or not isinstance(mixer, GroupedAttention):
        return mixer
    num_frequencies = mixer.rope.rotary_dim(mixer.head_dim) // 2
    return replace(mixer, rope_axes=family.read_rope_axes(options, num_frequencies))


def _find_family(raw: dict[str, Any]) -> Family:
    model_type = raw.get("model_type")
    architectures = Options(raw).read("architectures", list[str], [])
    if isinstance(model_type, str) and model_type in FAMILIES:
        family = FAMILIES.load(model_type)
        if all(name in family.architectures for name in architectures):
            return family
    supported = ", ".join(dict.fromkeys(family.architectures[0] for family in all_families()))
    found = f"{', '.join(architectures)} (model_type {model_type!r})".strip()
    raise UserError(f"the architecture {found} is not supported; these are: {supported}")


def _identify(
    family: Family,
    *,
    head: HeadSpec,
    mixers: Sequence[MixerSpec],
    dense_mlp: MLPSpec,
    moe: MoEConfig | None,
    vision_experts: VisionExperts | None,
    norm_eps: float,
    encoder: EncoderSpec | None,
) -> str:
    """Hashes everything that can change a token's logits, given the weights.

    Members of different releases compare these hashes, so the keys below must stay as they are. Add a new key only
    for models in which it differs from what was done before.
    """
    fields = {
        "vocab_size": head.vocab_size,
        "hidden_size": head.hidden_size,
        "tied_head": head.tied,
        "num_layers": len(mixers),
        "norm_eps": norm_eps,
        "intermediate_size": dense_mlp.width,
        "mlp_bias": dense_mlp.has_bias,
        "mixture": moe,
        **mixers[0].describe(),
    }
    fields |= set_fields(dense_mlp, without=["hidden_size", "width", "has_bias"])
    for trait in ("zero_centered_norms", "output_norms", "scales_embedding"):
        if getattr(family, trait):
            fields[trait] = True
    if vision_experts:
        fields["vision experts"] = vision_experts
    if encoder:
        fields["encoder"] = encoder
    for index, mixer in enumerate(mixers):
        if mixer != mixers[0]:
            fields[f"mixer of layer {index}"] = mixer.describe()
    return identify("model config", fields)
