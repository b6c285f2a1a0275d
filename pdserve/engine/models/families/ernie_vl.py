"""ERNIE-4.5-VL, in two spellings of config.json. `ernie_vl_layout.py` reads its published tensors.

Baidu's config is flat, and gives the experts' numbers and layers as pairs: one for text, and one for vision. That of
transformers has a `text_config`, and other names for the encoder's keys.
"""

from dataclasses import replace
from typing import Annotated, Any

import msgspec

from pdserve.common.errors import UserError
from pdserve.common.hub.multimodal import flatten_config
from pdserve.engine.layers.modality_moe import VisionExperts
from pdserve.engine.layers.mrope import COLUMN, ROW, TIME, RopeAxes, read_sections, rope_options
from pdserve.engine.layers.routing import MoEConfig
from pdserve.engine.models.encoder import CHANNELS, EncoderSpec, Merger, Norm, dense
from pdserve.engine.models.families.base import Family, read_encoder_activation, read_encoder_depth
from pdserve.engine.models.families.ernie import ERNIE_MOE, read_moe
from pdserve.engine.models.families.qwen_vl import CLIP_MEAN, CLIP_STD, make_block, read_vision_rope_theta
from pdserve.engine.models.options import Count, Options

_TOWER = "model.vision_tower"
_RESAMPLER = "model.resampler_model"
_FRAMES_PER_ITEM = 2
_PAIRED_KEYS = ("moe_num_experts", "moe_layer_start_index", "moe_layer_end_index")
_MARKER_IDS = {
    "image_start_token_id": 101304,
    "image_end_token_id": 101305,
    "video_start_token_id": 101306,
    "video_end_token_id": 101307,
}
_PLACEHOLDER_IDS = {"image_token_id": 100295, "video_token_id": 103367}


def _read_widths(options: Options) -> tuple[int, int]:
    """Returns the width of a text expert and that of a vision expert."""
    widths: tuple[int, int] = options.read("moe_intermediate_size", tuple[Count, Count], (1536, 512))
    return widths


def _read_moe(options: Options, num_layers: int) -> MoEConfig:
    """Describes the text experts."""
    text, vision = (_read_modality(options, modality, num_layers) for modality in range(2))
    if text.num_experts != vision.num_experts:
        options.refuse("moe_num_experts", ": text and vision need equally many experts")
    if text.layers != vision.layers:
        raise UserError(
            "config.json's moe_layer_start_index and moe_layer_end_index give text and vision experts different "
            "layers, which is not supported"
        )
    if text.bias:
        bias_name, bias_shape = text.bias
        text = replace(text, bias=(f"gate.{bias_name}", bias_shape))
    layer_types = options.optional("mlp_layer_types", list[str])
    if layer_types is None:
        return text
    if len(layer_types) != num_layers or not set(layer_types) <= {"dense", "sparse"}:
        options.refuse("mlp_layer_types", f": it needs dense or sparse for each of the {num_layers} layers")
    return replace(text, layers=tuple(index for index, kind in enumerate(layer_types) if kind == "sparse"))


def _read_modality(options: Options, modality: int, num_layers: int) -> MoEConfig:
    """Reads the experts of text, for 0, or those of vision, as if they were the only ones."""
    own: dict[str, Any] = {"moe_intermediate_size": _read_widths(options)[modality]}
    for key in _PAIRED_KEYS:
        value = options.optional(key, int | tuple[int, int])
        own[key] = value[modality] if isinstance(value, tuple) else value
    return read_moe(Options(options.raw | own), num_layers)


def _read_vision_experts(options: Options) -> VisionExperts:
    # Baidu's config has one placeholder for images and video.
    placeholder = options.optional("im_patch_id", Annotated[int, msgspec.Meta(ge=0)])
    defaults = _PLACEHOLDER_IDS if placeholder is None else dict.fromkeys(_PLACEHOLDER_IDS, placeholder)
    token_ids = {options.index(key, default) for key, default in (defaults | _MARKER_IDS).items()}
    text = Options(flatten_config(options.raw))
    _, width = _read_widths(text)
    vocab_size = text.count("vocab_size")
    return VisionExperts(width=width, token_ids=tuple(sorted(token for token in token_ids if token < vocab_size)))


def _read_rope_axes(options: Options, num_frequencies: int) -> RopeAxes:
    """The highest frequencies follow the row and the column in turn, and the lowest follow the time."""
    num_times = options.index("freq_allocation", 20)
    if "mrope_section" in rope_options(options).raw:
        num_rows, num_columns, section_times = read_sections(options, num_frequencies, default=(22, 22, 20))
        if num_rows != num_columns:
            rope_options(options).refuse("mrope_section", ": its first two numbers must be equal")
        if options.index("freq_allocation", section_times) != section_times:
            options.refuse("freq_allocation", f": mrope_section gives the time {section_times} frequencies")
        num_times = section_times
    num_turns, remainder = divmod(num_frequencies - num_times, 2)
    if num_turns < 0 or remainder:
        raise UserError(
            f"config.json's freq_allocation of {num_times} must leave an even number of a head's "
            f"{num_frequencies} frequencies to the row and the column"
        )
    return (ROW, COLUMN) * num_turns + (TIME,) * num_times


def _read_encoder(options: Options, text_hidden_size: int) -> EncoderSpec:
    vision = options.within("vision_config")
    vision.require({"in_channels": (CHANNELS,), "in_chans": (CHANNELS,), "temporal_merge_size": (_FRAMES_PER_ITEM,)})
    hidden_size = vision.count("embed_dim", vision.count("hidden_size", 1280))
    merge_size = vision.count("spatial_merge_size", 2)
    options.require({"spatial_conv_size": (merge_size,), "pixel_hidden_size": (hidden_size,)})
    width = vision.count("intermediate_size", int(hidden_size * vision.amount("mlp_ratio", 4)))
    patch_size = vision.count("patch_size", 14)
    eps = vision.amount("rms_norm_eps", 1e-6)  # Despite the key's name, these norms are LayerNorms.
    activation = read_encoder_activation(vision, default="quick_gelu")
    blocks = []
    for index in range(read_encoder_depth(vision, "depth", default=32)):
        prefix = f"{_TOWER}.blocks.{index}"
        up = dense(f"{prefix}.mlp.fc1", hidden_size, width, activation=activation)
        blocks.append(make_block(prefix, up=up, down=dense(f"{prefix}.mlp.fc2", width, hidden_size), eps=eps))

    merged_size = hidden_size * merge_size**2

    def resampler_mlp(module: str, num_inputs: int) -> Merger:
        return (
            dense(f"{_RESAMPLER}.{module}.fc1", num_inputs, merged_size, activation="gelu"),
            dense(f"{_RESAMPLER}.{module}.fc2", merged_size, merged_size),
            Norm(f"{_RESAMPLER}.{module}.ln", merged_size, eps),
        )

    text_eps = Options(flatten_config(options.raw)).amount("rms_norm_eps", ERNIE_MOE.defaults["rms_norm_eps"])
    return EncoderSpec(
        hidden_size=hidden_size,
        num_heads=vision.count("num_heads", 16),
        patch_size=patch_size,
        merge_size=merge_size,
        patch_embedding=dense(f"{_TOWER}.patch_embed.proj", CHANNELS * patch_size**2, hidden_size, has_bias=False),
        blocks=tuple(blocks),
        merger=(Norm(f"{_TOWER}.ln", hidden_size, eps), *resampler_mlp("spatial_linear", merged_size)),
        temporal_merger=(
            *resampler_mlp("temporal_linear", _FRAMES_PER_ITEM * merged_size),
            dense(f"{_RESAMPLER}.mlp", merged_size, text_hidden_size),
            Norm(f"{_RESAMPLER}.after_norm", text_hidden_size, text_eps, is_rms=True),
        ),
        default_mean=CLIP_MEAN,
        default_std=CLIP_STD,
        rope_theta=read_vision_rope_theta(vision),
    )


_MUST_BE: dict[str, tuple[Any, ...]] = {
    # Baidu's configs turn this on to keep the modalities' experts apart, as they always are here.
    **{key: values for key, values in ERNIE_MOE.must_be.items() if key != "moe_use_hard_gate"},
    "rope_3d": (True,),
    "use_temporal_conv": (True,),
    "temporal_conv_size": (_FRAMES_PER_ITEM,),
    "mm_vocab_size": (0,),
}

ERNIE_VL = Family(
    model_type="ernie4_5_vl_moe",
    architectures=("Ernie4_5_VLMoeForConditionalGeneration", "Ernie4_5_VL_MoeForConditionalGeneration"),
    defaults=ERNIE_MOE.defaults,
    must_be=_MUST_BE,
    text_model_type="ernie4_5_vl_moe_text",
    may_be_flat=True,
    read_encoder=_read_encoder,
    read_rope_axes=_read_rope_axes,
    read_mixers=ERNIE_MOE.read_mixers,
    read_moe=_read_moe,
    read_vision_experts=_read_vision_experts,
    mtp_prefix=ERNIE_MOE.mtp_prefix,
)
BAIDU_ERNIE_VL = replace(ERNIE_VL, model_type="ernie4_5_moe_vl")
