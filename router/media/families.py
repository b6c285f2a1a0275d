"""Reads from a model's files how its family preprocesses each kind of medium, and how it lays out the tokens.

The defaults are those of the families' own processors, which apply where a config leaves a key out.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pdserve.common.errors import UserError
from pdserve.common.hub.download import FONT_FILE, ModelFiles
from pdserve.common.media import MAX_ITEM_TOKENS
from pdserve.router.media.layouts import GridLayout, Layout, TileLayout, TimestampLayout
from pdserve.router.media.medium import Kind
from pdserve.router.media.options import apply_config
from pdserve.router.media.recipes import BICUBIC, LANCZOS, ImageRecipe, Recipe, TileRecipe, VideoRecipe, VideoStyle

Json = dict[str, Any]


@dataclass(frozen=True)
class Family:
    recipes: dict[Kind, Recipe]
    layouts: dict[Kind, Layout]
    # What some chat templates write for a placeholder instead of its token, for their own processor to replace.
    template_aliases: dict[str, Kind] = field(default_factory=dict)


@dataclass(frozen=True)
class _Configs:
    files: ModelFiles
    model: Json
    vision: Json
    processor: Json
    image: Json
    video: Json  # This is empty if the model has no config of its own for video.

    def token_id(self, *keys: str, default: int) -> int:
        return _integer(self.model, *keys, default=default, minimum=0)

    def encoder_size(self, key: str, preprocessor_key: str, *, default: int) -> int:
        """Returns a size that both the encoder's config and the preprocessor's may state."""
        stated = _integer(self.image, preprocessor_key, default=0)
        size = _integer(self.vision, key, default=stated or default)
        if stated and stated != size:
            raise UserError(f"{preprocessor_key} is {stated}, but {key} in config.json's vision_config is {size}")
        return size

    def token_side(self, *, default_patch_size: int) -> int:
        patch_size = self.encoder_size("patch_size", "patch_size", default=default_patch_size)
        return patch_size * self.encoder_size("spatial_merge_size", "merge_size", default=2)


def _integer(config: Json, *keys: str, default: int, minimum: int = 1) -> int:
    """Returns the value of the first of the keys that the config has."""
    for key in keys:
        value = config.get(key)
        if value is None:
            continue
        if type(value) is not int or value < minimum:
            raise UserError(f"{key} must be an integer of at least {minimum}")
        return value
    return default


def _section(config: Json, key: str) -> Json:
    section = config.get(key) or {}
    if not isinstance(section, dict):
        raise UserError(f"{key} must be an object")
    return section


def _image_recipe(configs: _Configs, *, side: int, min_pixels: int, max_pixels: int, widens: bool = False) -> Recipe:
    defaults = ImageRecipe(
        resample=BICUBIC, token_side=side, min_pixels=min_pixels, max_pixels=max_pixels, widens_thin_images=widens
    )
    return apply_config(defaults, configs.image)


def _qwen(configs: _Configs, video: VideoRecipe, video_layout: Layout, *, image_token: int) -> Family:
    return Family(
        recipes={
            "image": _image_recipe(configs, side=video.token_side, min_pixels=56 * 56, max_pixels=1280 * 28 * 28),
            "video": apply_config(video, configs.video or configs.image),
        },
        layouts={"image": GridLayout(configs.token_id("image_token_id", default=image_token)), "video": video_layout},
    )


def _qwen2_5_vl(configs: _Configs) -> Family:
    video = VideoRecipe(
        style=VideoStyle.QWEN2,
        resample=BICUBIC,
        token_side=configs.token_side(default_patch_size=14),
        frames_per_item=configs.encoder_size("temporal_patch_size", "temporal_patch_size", default=2),
        min_pixels=128 * 28 * 28,
        max_pixels=768 * 28 * 28,
        min_frames=4,
        max_frames=768,
        max_video_tokens=128000,
    )
    positions_per_second = configs.vision.get("tokens_per_second", 4)
    if not isinstance(positions_per_second, int | float) or not 0 < positions_per_second < math.inf:
        raise UserError("tokens_per_second must be a positive number")
    layout = GridLayout(configs.token_id("video_token_id", default=151656), positions_per_second=positions_per_second)
    return _qwen(configs, video, layout, image_token=151655)


def _qwen3_vl(configs: _Configs, *, start_token: int = 151652) -> Family:
    """The default ids of the other vision tokens count on from `start_token`."""
    side = configs.token_side(default_patch_size=16)
    video = VideoRecipe(
        style=VideoStyle.QWEN3,
        resample=BICUBIC,
        token_side=side,
        frames_per_item=configs.encoder_size("temporal_patch_size", "temporal_patch_size", default=2),
        min_pixels=0,
        max_pixels=MAX_ITEM_TOKENS * side**2,
        min_total_pixels=128 * 32 * 32,
        max_total_pixels=768 * 32 * 32,
        min_frames=4,
        max_frames=768,
        max_video_tokens=768,
    )
    layout = TimestampLayout(
        placeholder=configs.token_id("video_token_id", default=start_token + 4),
        wrapper=(
            configs.token_id("vision_start_token_id", default=start_token),
            configs.token_id("vision_end_token_id", default=start_token + 1),
        ),
    )
    return _qwen(configs, video, layout, image_token=start_token + 3)


def _qwen3_5(configs: _Configs) -> Family:
    return _qwen3_vl(configs, start_token=248053)


def _ernie4_5_vl(configs: _Configs) -> Family:
    side = configs.token_side(default_patch_size=14)
    has_usual_font = (configs.video.get("font") or FONT_FILE) == FONT_FILE
    video = VideoRecipe(
        style=VideoStyle.ERNIE,
        resample=BICUBIC,
        token_side=side,
        frames_per_item=2,
        min_pixels=299 * 28 * 28,
        max_pixels=1196 * 28 * 28,
        min_frames=16,
        max_frames=180,
        draw_on_frames=True,
        font=configs.files.contents.get(FONT_FILE, b"") if has_usual_font else b"",
    )
    # Baidu's own configs have one token for both kinds, under another key.
    return Family(
        recipes={
            "image": _image_recipe(configs, side=side, min_pixels=56 * 56, max_pixels=6177 * 28 * 28),
            "video": apply_config(video, configs.video),
        },
        layouts={
            "image": GridLayout(configs.token_id("image_token_id", "im_patch_id", default=100295)),
            "video": GridLayout(configs.token_id("video_token_id", "im_patch_id", default=103367)),
        },
        template_aliases={"<|image@placeholder|>": "image", "<|video@placeholder|>": "video"},
    )


def _paddleocr_vl(configs: _Configs) -> Family:
    side = configs.token_side(default_patch_size=14)
    recipe = _image_recipe(configs, side=side, min_pixels=384 * 384, max_pixels=1536 * 1536, widens=True)
    layout = GridLayout(configs.token_id("image_token_id", default=100295))
    return Family(recipes={"image": recipe}, layouts={"image": layout})


def _idefics3(configs: _Configs) -> Family:
    if configs.image.get("do_resize") is False:
        raise UserError("do_resize: false is not supported")
    tile_side = _integer(_section(configs.image, "max_image_size"), "longest_edge", default=364)
    patches_per_side = tile_side // _integer(configs.vision, "patch_size", default=32)
    tokens_per_side = patches_per_side // _integer(configs.model, "scale_factor", default=2)
    tile_tokens = _integer(configs.processor, "image_seq_len", default=tokens_per_side**2)
    if not tile_tokens or tile_tokens != tokens_per_side**2:
        raise UserError(f"image_seq_len is {tile_tokens}, but the encoder makes {tokens_per_side**2} tokens of a tile")
    defaults = TileRecipe(
        resample=LANCZOS, longest_edge=4 * 364, tile_side=tile_side, tile_tokens_per_side=tokens_per_side
    )
    layout = TileLayout(configs.token_id("image_token_id", default=128257))
    return Family(recipes={"image": apply_config(defaults, configs.image)}, layouts={"image": layout})


_FAMILIES: dict[str, Callable[[_Configs], Family]] = {
    "qwen2_5_vl": _qwen2_5_vl,
    "qwen3_vl": _qwen3_vl,
    "qwen3_vl_moe": _qwen3_vl,
    "qwen3_5": _qwen3_5,
    "qwen3_5_moe": _qwen3_5,
    "ernie4_5_vl_moe": _ernie4_5_vl,
    "ernie4_5_moe_vl": _ernie4_5_vl,
    "paddleocr_vl": _paddleocr_vl,
    "idefics3": _idefics3,
}


def read_family(files: ModelFiles) -> Family | None:
    """Returns None for a model that takes only text, or lacks a preprocessor config. Raises `UserError`."""
    model = files.read_json("config.json")
    read = _FAMILIES.get(str(model.get("model_type")))
    if read is None or model.get("vision_config") is None:
        return None
    # transformers 5 saves everything in processor_config.json, and prefers that to the older files.
    processor = files.read_json("processor_config.json", required=False)
    image = files.read_json("preprocessor_config.json", required=False)
    video = files.read_json("video_preprocessor_config.json", required=False)
    if "preprocessor_config.json" not in files.contents and "image_processor" not in processor:
        return None
    try:
        configs = _Configs(
            files=files,
            model=model,
            vision=_section(model, "vision_config"),
            processor=processor,
            image=_section(processor, "image_processor") or image,
            video=_section(processor, "video_processor") or video,
        )
        return read(configs)
    except UserError as error:
        raise UserError(f"cannot use the preprocessor config in {files.folder}: {error}") from error
