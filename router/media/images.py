"""Decodes an image with Pillow into its upright RGB form, and resizes that. This runs in a decoder process."""

import io
import warnings
from collections.abc import Iterator

from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from pdserve.router.media.limits import MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE
from pdserve.router.media.medium import MediaError, Plan
from pdserve.router.media.recipes import ImageRecipe, TileRecipe
from pdserve.router.media.signatures import describe_file

# Pillow knows many more formats. They are rarely used and less well tested, and one of them runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF")
_FORMAT_NAMES = ("JPEG", "PNG", "WebP", "GIF", "BMP", "TIFF", "AVIF")
# By the value of the EXIF orientation tag, what makes the image upright.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode_image(data: bytes, recipe: ImageRecipe | TileRecipe, item: int) -> tuple[Plan, Iterator[bytes]]:
    """Returns the plan, and the pixels of the batch that has the item."""
    image = _read(data, recipe)
    plan = recipe.plan(image.height, image.width)
    if isinstance(recipe, TileRecipe):
        return plan, _cut_tiles(image, recipe, plan, plan.batch_of(item))
    image = resize(image, width=plan.width, height=plan.height, resample=recipe.resample)
    return plan, iter([image.tobytes()])


def resize(image: Image.Image, *, width: int, height: int, resample: int) -> Image.Image:
    # Pillow would copy an image that has the size already.
    return image if image.size == (width, height) else image.resize((width, height), resample)


def _cut_tiles(image: Image.Image, recipe: TileRecipe, plan: Plan, items: range) -> Iterator[bytes]:
    side = recipe.tile_side
    height, width = recipe.scaled_size(image.height, image.width)
    image = resize(image, width=width, height=height, resample=recipe.resample)
    if plan.tile_rows:
        image = resize(image, width=plan.tile_columns * side, height=plan.tile_rows * side, resample=recipe.resample)
    for item in items:
        if item == plan.num_items - 1:
            yield resize(image, width=side, height=side, resample=recipe.resample).tobytes()
        else:
            row, column = divmod(item, plan.tile_columns)
            yield image.crop((column * side, row * side, (column + 1) * side, (row + 1) * side)).tobytes()


def _read(data: bytes, recipe: ImageRecipe | TileRecipe) -> Image.Image:
    """Returns the upright RGB form. Of an animation or a file with several pages, that is the first picture's."""
    try:
        # Pillow warns of odd metadata, and of sizes that are refused below.
        with warnings.catch_warnings(action="ignore"):
            image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise MediaError(f"it has {image.width} x {image.height} pixels, over the limit of {MAX_IMAGE_PIXELS}")
            if max(image.size) > MAX_IMAGE_SIDE:
                raise MediaError(f"it has a side of {max(image.size)} pixels, over the limit of {MAX_IMAGE_SIDE}")
            recipe.plan(image.height, image.width)  # This refuses what it can before the pixels are decoded.
            image.load()
            transpose = _find_transpose(image)
            image = _to_rgb(image)
    except (MediaError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise MediaError(f"it has far more pixels than the limit of {MAX_IMAGE_PIXELS}") from error
    except UnidentifiedImageError as error:
        description = describe_file(data)
        if description.endswith(tuple(f" {name} image" for name in _FORMAT_NAMES)):
            raise MediaError(f"the file is {description} that is damaged, or of a kind that cannot be read") from error
        raise MediaError(f"the file is {description}; an image must be one of {', '.join(_FORMAT_NAMES)}") from error
    except Exception as error:  # Pillow's parsers raise many types.
        raise MediaError(f"the file is {describe_file(data)} that is damaged or cut short ({error})") from error
    return image if transpose is None else image.transpose(transpose)


def _find_transpose(image: Image.Image) -> Image.Transpose | None:
    # `ImageOps.exif_transpose` also writes the metadata anew, and fails on tags that have nothing to do with this.
    try:
        return _TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show a picture with broken metadata as it is stored.
        return None


def _to_rgb(image: Image.Image) -> Image.Image:
    """Colour profiles are ignored, as the models' own preprocessing ignores them."""
    if image.mode in ("I", "F"):
        raise MediaError("its samples are signed, 32-bit or floating-point numbers; save it with 8 or 16 bits")
    if image.mode.startswith("I;16"):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        # What lies under transparent pixels is arbitrary, and often as black as the text that is drawn on them.
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        background = Image.new("RGB", image.size, "white")
        background.paste(image, mask=image)  # `alpha_composite` gives the same, with one more copy of the image.
        return background
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scales deep grey, which Pillow's own conversion would clip to white."""
    tags = image.tag_v2 if isinstance(image, TiffImagePlugin.TiffImageFile) else {}
    bits = tags.get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0]
    samples = image.convert("I")
    grey = samples.point(lambda value: value / (1 << (bits - 8))).convert("L")
    if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0:  # Zero is white.
        grey = grey.point(lambda value: 255 - value)
    if (transparent := image.info.get("transparency")) is not None:
        grey.putalpha(samples.point([0 if value == transparent else 255 for value in range(1 << 16)], "L"))
    grey.info = {}
    return grey
