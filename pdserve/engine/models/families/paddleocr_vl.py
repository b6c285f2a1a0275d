"""PaddleOCR-VL: a dense ERNIE 4.5 behind SigLIP's vision transformer, which here takes an image at its own size."""

from dataclasses import replace
from functools import partial

from pdserve.engine.layers.grouped_attention import GroupedAttentionReader
from pdserve.engine.layers.mrope import axes_in_sections
from pdserve.engine.models.encoder import CHANNELS, Dense, EncoderSpec, LearnedPositions, Norm, dense
from pdserve.engine.models.families.ernie import ERNIE
from pdserve.engine.models.families.idefics3 import read_siglip_blocks
from pdserve.engine.models.families.qwen_vl import CLIP_MEAN, CLIP_STD, read_vision_rope_theta
from pdserve.engine.models.options import Options

_ROOT = "visual.vision_model"
_PROJECTOR_EPS = 1e-5


def _read_encoder(options: Options, text_hidden_size: int) -> EncoderSpec:
    vision = options.within("vision_config")
    vision.require({"num_channels": (CHANNELS,)})
    hidden_size = vision.count("hidden_size", 1152)
    patch_size = vision.count("patch_size", 14)
    merge_size = vision.count("spatial_merge_size", 2)
    merged_size = hidden_size * merge_size**2
    table_side = vision.count("image_size", 384) // patch_size
    if not table_side:
        vision.refuse("image_size", f": it must hold a patch, whose side is {patch_size} pixels")
    blocks = read_siglip_blocks(
        vision, f"{_ROOT}.encoder.layers", hidden_size=hidden_size, default_width=4304, default_depth=27
    )
    return EncoderSpec(
        hidden_size=hidden_size,
        num_heads=vision.count("num_attention_heads", 16),
        patch_size=patch_size,
        merge_size=merge_size,
        patch_embedding=Dense(
            (f"{_ROOT}.embeddings.patch_embedding",), (CHANNELS, patch_size, patch_size), hidden_size
        ),
        blocks=blocks,
        merger=(
            Norm(f"{_ROOT}.post_layernorm", hidden_size, vision.amount("layer_norm_eps", 1e-6)),
            Norm("mlp_AR.pre_norm", hidden_size, _PROJECTOR_EPS),
            dense("mlp_AR.linear_1", merged_size, merged_size, activation="gelu"),
            dense("mlp_AR.linear_2", merged_size, text_hidden_size),
        ),
        default_mean=CLIP_MEAN,
        default_std=CLIP_STD,
        positions=LearnedPositions(f"{_ROOT}.embeddings.position_embedding.weight", table_side, align_corners=False),
        rope_theta=read_vision_rope_theta(vision),
    )


PADDLEOCR_VL = replace(
    ERNIE,
    model_type="paddleocr_vl",
    architectures=("PaddleOCRVLForConditionalGeneration",),
    must_be={**ERNIE.must_be, "use_3d_rope": (True,), "rope_is_neox_style": (True,)},
    text_model_type="paddleocr_vl_text",
    may_be_flat=True,
    read_encoder=_read_encoder,
    read_rope_axes=partial(axes_in_sections, default=(16, 24, 24)),
    # Unlike the text models, it rotates the two halves of a head with each other.
    read_mixers=GroupedAttentionReader(qkv_bias="use_bias", out_bias="use_bias"),
    # The checkpoint keeps SigLIP's pooling head and a second table of positions, which the model never uses.
    unused_prefixes=(f"{_ROOT}.head.", f"{_ROOT}.embeddings.packing_position_embedding."),
)
