"""Idefics3 and SmolVLM: a Llama behind SigLIP's vision transformer, which takes an image in square tiles."""

from dataclasses import replace

from pdserve.common.errors import UserError
from pdserve.engine.models.encoder import CHANNELS, Block, Dense, EncoderSpec, LearnedPositions, Norm, dense
from pdserve.engine.models.families.base import read_encoder_activation, read_encoder_depth
from pdserve.engine.models.families.llama import LLAMA
from pdserve.engine.models.options import Options

_ROOT = "model.vision_model"


def read_siglip_blocks(
    vision: Options, prefix: str, *, hidden_size: int, default_width: int = 3072, default_depth: int = 12
) -> tuple[Block, ...]:
    width = vision.count("intermediate_size", default_width)
    eps = vision.amount("layer_norm_eps", 1e-6)
    activation = read_encoder_activation(vision, default="gelu_pytorch_tanh")
    depth = read_encoder_depth(vision, "num_hidden_layers", default=default_depth)
    layers = [f"{prefix}.{index}" for index in range(depth)]
    return tuple(
        Block(
            attention_norm=Norm(f"{layer}.layer_norm1", hidden_size, eps),
            qkv=Dense(tuple(f"{layer}.self_attn.{part}_proj" for part in "qkv"), (hidden_size,), hidden_size),
            out=dense(f"{layer}.self_attn.out_proj", hidden_size, hidden_size),
            mlp_norm=Norm(f"{layer}.layer_norm2", hidden_size, eps),
            up=dense(f"{layer}.mlp.fc1", hidden_size, width, activation=activation),
            down=dense(f"{layer}.mlp.fc2", width, hidden_size),
        )
        for layer in layers
    )


def _read_encoder(options: Options, text_hidden_size: int) -> EncoderSpec:
    vision = options.within("vision_config")
    vision.require({"num_channels": (CHANNELS,)})
    hidden_size = vision.count("hidden_size", 1152)
    patch_size = vision.count("patch_size", 32)
    tile_size = vision.count("image_size", 224)
    merge_size = options.count("scale_factor", 2)
    patches_per_side = tile_size // patch_size
    if not patches_per_side or patches_per_side % merge_size:
        raise UserError(f"config.json's scale_factor must divide the {patches_per_side} patches along a tile's side")
    projection = "model.connector.modality_projection.proj"
    return EncoderSpec(
        hidden_size=hidden_size,
        num_heads=vision.count("num_attention_heads", 16),
        patch_size=patch_size,
        merge_size=merge_size,
        patch_embedding=Dense(
            (f"{_ROOT}.embeddings.patch_embedding",), (CHANNELS, patch_size, patch_size), hidden_size
        ),
        blocks=read_siglip_blocks(vision, f"{_ROOT}.encoder.layers", hidden_size=hidden_size),
        merger=(
            Norm(f"{_ROOT}.post_layernorm", hidden_size, vision.amount("layer_norm_eps", 1e-6)),
            dense(projection, hidden_size * merge_size**2, text_hidden_size, has_bias=False),
        ),
        default_mean=(0.5,) * CHANNELS,
        default_std=(0.5,) * CHANNELS,
        positions=LearnedPositions(
            f"{_ROOT}.embeddings.position_embedding.weight", side=patches_per_side, align_corners=True
        ),
        tile_size=tile_size,
    )


IDEFICS3 = replace(
    LLAMA,
    model_type="idefics3",
    architectures=("Idefics3ForConditionalGeneration",),
    must_be={"qk_layer_norms": (False,), "use_resampler": (False,)},
    text_model_type=LLAMA.model_type,
    read_encoder=_read_encoder,
)
