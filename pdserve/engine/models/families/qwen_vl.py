"""Qwen2.5-VL and Qwen3-VL. Qwen3.5 has the encoder of Qwen3-VL, without DeepStack."""

import math
from dataclasses import replace
from functools import partial

from pdserve.engine.layers.grouped_attention import GroupedAttentionReader
from pdserve.engine.layers.mrope import axes_in_sections, interleaved_axes
from pdserve.engine.models.encoder import (
    CHANNELS,
    Block,
    Dense,
    EncoderSpec,
    LearnedPositions,
    Merger,
    Norm,
    Tap,
    dense,
)
from pdserve.engine.models.families.base import Family, read_encoder_activation, read_encoder_depth
from pdserve.engine.models.families.qwen import QWEN2, QWEN3_MOE
from pdserve.engine.models.options import Options

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
_EPS = 1e-6


def read_vision_rope_theta(vision: Options) -> float:
    vision.require({"rope_scaling": ({},)})
    parameters = vision.within("rope_parameters")
    parameters.require({"rope_type": ("axial", "default")})
    return parameters.amount("rope_theta", vision.amount("rope_theta", 1e4))


def _make_encoder(
    vision: Options, *, patch_size: int, has_patch_bias: bool, blocks: list[Block], merger: Merger
) -> EncoderSpec:
    """Adds what the generations have in common."""
    vision.require({"in_channels": (CHANNELS,), "in_chans": (CHANNELS,)})
    hidden_size = blocks[0].qkv.num_inputs
    frames_per_patch = vision.count("temporal_patch_size", 2)
    patch_shape = (CHANNELS, frames_per_patch, patch_size, patch_size)
    return EncoderSpec(
        hidden_size=hidden_size,
        num_heads=vision.count("num_heads", 16),
        patch_size=patch_size,
        merge_size=vision.count("spatial_merge_size", 2),
        patch_embedding=Dense(("visual.patch_embed.proj",), patch_shape, hidden_size, has_bias=has_patch_bias),
        blocks=tuple(blocks),
        merger=merger,
        default_mean=CLIP_MEAN,
        default_std=CLIP_STD,
        frames_per_patch=frames_per_patch,
        rope_theta=read_vision_rope_theta(vision),
    )


def make_block(prefix: str, *, up: Dense, down: Dense, eps: float = _EPS, has_rms_norms: bool = False) -> Block:
    hidden_size = up.num_inputs
    return Block(
        attention_norm=Norm(f"{prefix}.norm1", hidden_size, eps, is_rms=has_rms_norms),
        qkv=dense(f"{prefix}.attn.qkv", hidden_size, 3 * hidden_size),
        out=dense(f"{prefix}.attn.proj", hidden_size, hidden_size),
        mlp_norm=Norm(f"{prefix}.norm2", hidden_size, eps, is_rms=has_rms_norms),
        up=up,
        down=down,
    )


def _read_vision_options(options: Options, text_hidden_size: int) -> Options:
    vision = options.within("vision_config")
    if vision.count("out_hidden_size", text_hidden_size) != text_hidden_size:
        vision.refuse("out_hidden_size", f": the language model's hidden_size is {text_hidden_size}")
    return vision


def _read_qwen2_5_encoder(options: Options, text_hidden_size: int) -> EncoderSpec:
    vision = _read_vision_options(options, text_hidden_size)
    vision.require({"hidden_act": ("silu", "swish")})
    hidden_size = vision.count("hidden_size", 3584)
    width = vision.count("intermediate_size", 3420)
    full_blocks = vision.read("fullatt_block_indexes", list[int], [7, 15, 23, 31])
    blocks = []
    for index in range(read_encoder_depth(vision, "depth", default=32)):
        prefix = f"visual.blocks.{index}"
        gate_up = Dense(
            (f"{prefix}.mlp.gate_proj", f"{prefix}.mlp.up_proj"), (hidden_size,), width, activation="swiglu"
        )
        down = dense(f"{prefix}.mlp.down_proj", width, hidden_size)
        block = make_block(prefix, up=gate_up, down=down, has_rms_norms=True)
        blocks.append(replace(block, windowed=index not in full_blocks))

    merged_size = hidden_size * vision.count("spatial_merge_size", 2) ** 2
    merger = (
        Norm("visual.merger.ln_q", hidden_size, _EPS, is_rms=True),
        dense("visual.merger.mlp.0", merged_size, merged_size, activation="gelu"),
        dense("visual.merger.mlp.2", merged_size, text_hidden_size),
    )
    patch_size = vision.count("patch_size", 14)
    encoder = _make_encoder(vision, patch_size=patch_size, has_patch_bias=False, blocks=blocks, merger=merger)
    window_size = vision.count("window_size", 112) // encoder.token_size
    if not window_size:
        vision.refuse("window_size", f": a window must hold a token, whose side is {encoder.token_size} pixels")
    return replace(encoder, window_size=window_size)


def read_qwen3_encoder(options: Options, text_hidden_size: int, *, has_taps: bool) -> EncoderSpec:
    vision = _read_vision_options(options, text_hidden_size)
    hidden_size = vision.count("hidden_size", 1152)
    width = vision.count("intermediate_size", 4304)
    activation = read_encoder_activation(vision, default="gelu_pytorch_tanh")
    blocks = []
    for index in range(read_encoder_depth(vision, "depth", default=27)):
        prefix = f"visual.blocks.{index}"
        up = dense(f"{prefix}.mlp.linear_fc1", hidden_size, width, activation=activation)
        blocks.append(make_block(prefix, up=up, down=dense(f"{prefix}.mlp.linear_fc2", width, hidden_size)))

    merged_size = hidden_size * vision.count("spatial_merge_size", 2) ** 2

    def make_merger(prefix: str, *, norm_size: int) -> Merger:
        return (
            Norm(f"{prefix}.norm", norm_size, _EPS),
            dense(f"{prefix}.linear_fc1", merged_size, merged_size, activation="gelu"),
            dense(f"{prefix}.linear_fc2", merged_size, text_hidden_size),
        )

    tapped_blocks = vision.read("deepstack_visual_indexes", list[int], [8, 16, 24] if has_taps else [])
    if tapped_blocks and not has_taps:
        vision.refuse("deepstack_visual_indexes")
    if tapped_blocks != [index for index in range(len(blocks)) if index in tapped_blocks]:
        vision.refuse("deepstack_visual_indexes", f": they must rise, and be below the depth of {len(blocks)}")
    taps = tuple(
        Tap(block, make_merger(f"visual.deepstack_merger_list.{number}", norm_size=merged_size))
        for number, block in enumerate(tapped_blocks)
    )

    num_positions = vision.count("num_position_embeddings", 2304)
    side = math.isqrt(num_positions)
    if side**2 != num_positions:
        vision.refuse("num_position_embeddings", ": it must be a square")
    encoder = _make_encoder(
        vision,
        patch_size=vision.count("patch_size", 16),
        has_patch_bias=True,
        blocks=blocks,
        merger=make_merger("visual.merger", norm_size=hidden_size),
    )
    return replace(encoder, positions=LearnedPositions("visual.pos_embed.weight", side, align_corners=True), taps=taps)


QWEN2_5_VL = replace(
    QWEN2,
    model_type="qwen2_5_vl",
    architectures=("Qwen2_5_VLForConditionalGeneration",),
    defaults={
        **QWEN2.defaults,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_key_value_heads": 8,
        "max_window_layers": 80,
    },
    text_model_type="qwen2_5_vl_text",
    may_be_flat=True,
    overflows_float16=True,  # This happens in the last block of the 3B's encoder, for large images.
    read_encoder=_read_qwen2_5_encoder,
    read_rope_axes=partial(axes_in_sections, default=(16, 24, 24)),
)
_QWEN3_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 5e5, "max_position_embeddings": 128000}
QWEN3_VL = Family(
    model_type="qwen3_vl",
    architectures=("Qwen3VLForConditionalGeneration",),
    defaults={**_QWEN3_DEFAULTS, "num_key_value_heads": 32, "head_dim": 128},
    text_model_type="qwen3_vl_text",
    read_mixers=GroupedAttentionReader(qkv_bias="attention_bias", out_bias="attention_bias", qk_norm=True),
    read_encoder=partial(read_qwen3_encoder, has_taps=True),
    read_rope_axes=partial(interleaved_axes, default=(24, 20, 20)),
)
QWEN3_VL_MOE = replace(
    QWEN3_VL,
    model_type="qwen3_vl_moe",
    architectures=("Qwen3VLMoeForConditionalGeneration",),
    defaults={
        **_QWEN3_DEFAULTS,
        "num_key_value_heads": 16,
        "num_local_experts": 60,
        "num_experts_per_tok": 4,
        "norm_topk_prob": True,
    },
    # transformers disregards this key in this family, so what another value means is unknown.
    must_be={"norm_topk_prob": (True,)},
    text_model_type="qwen3_vl_moe_text",
    read_moe=QWEN3_MOE.read_moe,
)
