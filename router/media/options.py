"""Changes a recipe by the model's preprocessor config, by `mm_processor_kwargs` and by `detail`."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec.structs import replace

from pdserve.common.media import MAX_ITEM_TOKENS
from pdserve.router.media.limits import MAX_SAMPLED_FRAMES
from pdserve.router.media.medium import Kind, MediaError
from pdserve.router.media.recipes import ImageRecipe, Recipe, TileRecipe, VideoRecipe, VideoStyle

Options = Mapping[str, Any]
R = TypeVar("R", bound=Recipe)

DETAILS = ("auto", "low", "high", "original")
_LOW_DETAIL_PIXELS = 512 * 512
# The options under one of these keys apply to that kind alone.
_SECTIONS: dict[Kind, str] = {"image": "images_kwargs", "video": "videos_kwargs"}

_Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 40)]
_FrameCount = Annotated[int, msgspec.Meta(ge=1, le=MAX_SAMPLED_FRAMES)]


class _Size(msgspec.Struct, forbid_unknown_fields=True):
    """For all but tiles, the two "edges" are areas. Older configs say so, and call them min_pixels and max_pixels."""

    shortest_edge: _Count | None = None
    longest_edge: _Count | None = None
    min_pixels: _Count | None = None
    max_pixels: _Count | None = None


class _Options(msgspec.Struct):
    size: _Size | None = None
    resample: Annotated[int, msgspec.Meta(ge=0, le=5)] | None = None
    min_pixels: _Count | None = None
    max_pixels: _Count | None = None
    do_resize: bool | None = None
    do_image_splitting: bool | None = None
    fps: Annotated[float, msgspec.Meta(gt=0, le=1000)] | None = None
    num_frames: _FrameCount | None = None
    min_frames: _FrameCount | None = None
    max_frames: _FrameCount | None = None
    do_sample_frames: bool | None = None
    cap_pixels_per_frame: bool | None = None
    max_video_tokens: _Count | None = None
    draw_on_frames: bool | None = None


def option_names(recipe: Recipe) -> set[str]:
    names = {"size", *recipe.__struct_fields__} & set(_Options.__struct_fields__)
    if isinstance(recipe, VideoRecipe):
        is_ernie = recipe.style is VideoStyle.ERNIE
        names -= {"cap_pixels_per_frame", "max_video_tokens"} if is_ernie else {"draw_on_frames"}
    return names


def apply_config(recipe: R, config: Options) -> R:
    """Applies a preprocessor config, whose other keys are the encoder's business or mean nothing."""
    # transformers saves a Qwen2.5-VL with sampling off, since it expects a caller that has sampled already.
    names = option_names(recipe) - {"do_sample_frames"}
    if isinstance(recipe, VideoRecipe) and recipe.style is VideoStyle.QWEN3:
        names -= {"min_pixels", "max_pixels"}  # In a config that is shared with images, these are about images.
    size = config.get("size")
    if not isinstance(recipe, TileRecipe) and isinstance(size, dict) and size.keys() == {"height", "width"}:
        names -= {"size"}  # A leftover from CLIP's config, which these models' own processors never read.
    recipe = _apply(recipe, {name: value for name, value in config.items() if name in names})
    if isinstance(recipe, TileRecipe):
        return recipe
    return replace(recipe, max_pixels=min(recipe.max_pixels, MAX_ITEM_TOKENS * recipe.token_side**2))


def apply_options(recipes: Mapping[Kind, Recipe], options: Options) -> dict[Kind, Recipe]:
    """Applies `mm_processor_kwargs` to each of a model's recipes. Raises `MediaError`."""
    sections = {_SECTIONS[kind] for kind in recipes}
    _check_names(options, sections.union(*map(option_names, recipes.values())))
    changed = {}
    for kind, recipe in recipes.items():
        names = option_names(recipe)
        section = options.get(_SECTIONS[kind]) or {}
        if not isinstance(section, dict):
            raise MediaError(f"{_SECTIONS[kind]} must be an object")
        _check_names(section, names)
        shared = {name: value for name, value in options.items() if name in names}
        changed[kind] = _apply(_apply(recipe, shared), section)
    return changed


def apply_detail(recipe: Recipe, detail: str) -> Recipe:
    if detail not in DETAILS:
        raise MediaError(f"detail must be one of {', '.join(DETAILS)}")
    if detail != "low":
        return recipe
    if isinstance(recipe, TileRecipe):
        return replace(recipe, do_image_splitting=False)
    max_pixels = min(recipe.max_pixels, _LOW_DETAIL_PIXELS)
    return replace(recipe, min_pixels=min(recipe.min_pixels, max_pixels), max_pixels=max_pixels, do_resize=True)


def _check_names(options: Options, known: set[str]) -> None:
    if unknown := sorted(options.keys() - known):
        raise MediaError(f"this model has no option {', '.join(unknown)[:200]}; it takes {', '.join(sorted(known))}")


def _apply(recipe: R, raw: Options) -> R:
    if not raw:
        return recipe
    try:
        options = msgspec.convert(raw, _Options, strict=False)
    except msgspec.ValidationError as error:
        raise MediaError(str(error).replace("`$.", "`")) from error
    changes = {name: value for name, value in msgspec.structs.asdict(options).items() if value is not None}
    if options.size:
        del changes["size"]
        changes = _size_changes(recipe, options.size) | changes
    if options.fps:
        if options.num_frames:
            raise MediaError("fps and num_frames exclude each other")
        changes["num_frames"] = 0
    return replace(recipe, **changes)


def _size_changes(recipe: Recipe, size: _Size) -> dict[str, int]:
    low = size.shortest_edge or size.min_pixels
    high = size.longest_edge or size.max_pixels
    if isinstance(recipe, TileRecipe):
        if low or not size.longest_edge:
            raise MediaError("size must have longest_edge, and nothing else")
        return {"longest_edge": size.longest_edge}
    if isinstance(recipe, ImageRecipe) or recipe.style is not VideoStyle.QWEN3:
        changes = {"min_pixels": low, "max_pixels": high}
    else:
        changes = {"min_total_pixels": low, "max_total_pixels": high}
    return {name: value for name, value in changes.items() if value}
