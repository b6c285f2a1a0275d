"""A *recipe* is everything, apart from the file, that decides a medium's pixels. It gives the sizes and the frames.

The arithmetic follows each model's own preprocessing down to its rounding, since one more row of tokens is another
input to the model.
"""

import enum
import math
import struct

import msgspec

from pdserve.common.arithmetic import ceil_div
from pdserve.router.media.limits import MAX_ASPECT_RATIO, MAX_SAMPLED_FRAMES
from pdserve.router.media.medium import MediaError, Plan

BICUBIC = 3  # Pillow's numbers for its filters, which the models' configs use too.
LANCZOS = 1
_MAX_TILED_SIDE = 4096


class _Recipe(msgspec.Struct, frozen=True, kw_only=True, tag=True, omit_defaults=True):
    """Hashes leave out the fields that have their defaults, so a new field changes no hash."""

    resample: int


class _GridRecipe(_Recipe, frozen=True, kw_only=True):
    token_side: int  # The side of the square of pixels that one token stands for.
    min_pixels: int
    max_pixels: int
    do_resize: bool = True  # Without it, a size that is a whole number of tokens is kept whatever its area.

    def fit(self, height: int, width: int, *, min_pixels: int, max_pixels: int, frames: int = 1) -> tuple[int, int]:
        """Returns the rows and columns of tokens that come closest to the shape, with the frames' area in bounds."""
        side = self.token_side
        if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
            raise MediaError(f"one of its sides is over {MAX_ASPECT_RATIO} times as long as the other")
        rows = round(height / side)
        columns = round(width / side)
        if not self.do_resize and height % side == 0 and width % side == 0:
            return rows, columns
        area = frames * rows * columns * side * side
        if area > max_pixels:
            shrink = math.sqrt(frames * height * width / max_pixels)
            return max(1, math.floor(height / shrink / side)), max(1, math.floor(width / shrink / side))
        if area < min_pixels:
            grow = math.sqrt(min_pixels / (frames * height * width))
            return math.ceil(height * grow / side), math.ceil(width * grow / side)
        return rows, columns


class ImageRecipe(_GridRecipe, frozen=True, kw_only=True):
    """Makes one item of an image, at about its own size."""

    widens_thin_images: bool = False  # PaddleOCR-VL first enlarges an image that is thinner than a token.

    def plan(self, height: int, width: int) -> Plan:
        side = self.token_side
        thinnest = min(height, width)
        if self.widens_thin_images and thinnest < side:
            height = round(height * side / thinnest)
            width = round(width * side / thinnest)
        rows, columns = self.fit(height, width, min_pixels=self.min_pixels, max_pixels=self.max_pixels)
        return Plan(height=rows * side, width=columns * side, rows=rows, columns=columns)


class TileRecipe(_Recipe, frozen=True, kw_only=True):
    """Scales an image to a fixed length, stretches it to whole tiles, and cuts it up."""

    longest_edge: int
    tile_side: int
    tile_tokens_per_side: int
    do_image_splitting: bool = True

    def scaled_size(self, height: int, width: int) -> tuple[int, int]:
        """Returns the height and width after the first step."""
        is_wide = width >= height
        aspect = width / height
        long_side = self.longest_edge
        short_side = int(long_side / aspect if is_wide else long_side * aspect)
        short_side = max(1, short_side + short_side % 2)
        height, width = (short_side, long_side) if is_wide else (long_side, short_side)
        if max(height, width) <= _MAX_TILED_SIDE:
            return height, width
        return _with_long_side(height, width, _MAX_TILED_SIDE)

    def plan(self, height: int, width: int) -> Plan:
        side = self.tile_side
        height, width = self.scaled_size(height, width)
        height, width = _with_long_side(height, width, ceil_div(max(height, width), side) * side)
        is_split = self.do_image_splitting and max(height, width) > side
        tile_rows = ceil_div(height, side) if is_split else 0
        tile_columns = ceil_div(width, side) if is_split else 0
        return Plan(
            num_items=tile_rows * tile_columns + 1,
            height=side,
            width=side,
            rows=self.tile_tokens_per_side,
            columns=self.tile_tokens_per_side,
            tile_rows=tile_rows,
            tile_columns=tile_columns,
        )


def _with_long_side(height: int, width: int, long_side: int) -> tuple[int, int]:
    aspect = width / height
    if width >= height:
        return max(1, int(long_side / aspect)), long_side
    return long_side, max(1, int(long_side * aspect))


class VideoStyle(enum.StrEnum):
    """Whose rules sample and size a video's frames."""

    QWEN2 = "qwen2"
    QWEN3 = "qwen3"
    ERNIE = "ernie"


class VideoRecipe(_GridRecipe, frozen=True, kw_only=True):
    """Samples frames, and makes an item of each group of them.

    `min_pixels` and `max_pixels` bound one frame. Qwen3's style bounds the sum over all frames too.
    """

    style: VideoStyle
    frames_per_item: int
    min_frames: int
    max_frames: int
    fps: float = 2.0
    num_frames: int = 0  # If set, this takes the place of `fps`.
    do_sample_frames: bool = True
    min_total_pixels: int = 0
    max_total_pixels: int = 0
    # With this, a frame's share of the pixels also depends on `max_video_tokens`, in a way that differs by style.
    cap_pixels_per_frame: bool = False
    max_video_tokens: int = 0
    draw_on_frames: bool = False  # Writes each frame's time into its corner.
    font: bytes = b""

    def sample(self, total_frames: int, source_fps: float) -> list[int]:
        """Returns the numbers of the frames that the model gets."""
        count = self._count_frames(total_frames, source_fps)
        if count > MAX_SAMPLED_FRAMES:
            raise MediaError(f"{math.ceil(count)} of its frames are asked for, over the limit of {MAX_SAMPLED_FRAMES}")
        if self.style is VideoStyle.QWEN3:
            step = (total_frames - 1) / max(1, count - 1)
            return [round(index * step) for index in range(int(count))]
        step = total_frames / count
        return [min(int(as_float32(index * step)), total_frames - 1) for index in range(math.ceil(count))]

    def _count_frames(self, total_frames: int, source_fps: float) -> float:
        """ERNIE keeps the fraction, which decides the step between its frames."""
        if not self.do_sample_frames:
            return total_frames
        group = self.frames_per_item
        count: float = self.num_frames
        if not count:
            count = min(max(total_frames / source_fps * self.fps, self.min_frames), self.max_frames, total_frames)
            if self.style is VideoStyle.QWEN2:
                count = count // group * group
        elif self.style is VideoStyle.QWEN2:
            count = round(count / group) * group
        if self.style is VideoStyle.QWEN3:
            return max(1, int(count))
        return min(max(1, count), total_frames)

    def plan(self, height: int, width: int, *, sampled: list[int], total_frames: int, source_fps: float) -> Plan:
        group = self.frames_per_item
        times_s = [number / source_fps for number in sampled]
        times_s += times_s[-1:] * (-len(sampled) % group)
        if self.style is VideoStyle.QWEN3:
            rows, columns = self._fit_all_frames(height, width, num_sampled=len(sampled), num_padded=len(times_s))
        else:
            rows, columns = self._fit_one_frame(height, width, num_sampled=len(sampled))
        sampled_fps = len(sampled) / total_frames * source_fps
        return Plan(
            num_items=len(times_s) // group,
            frames=group,
            height=rows * self.token_side,
            width=columns * self.token_side,
            rows=rows,
            columns=columns,
            frame_times_s=tuple(times_s),
            item_duration_s=group / sampled_fps,
        )

    def _fit_one_frame(self, height: int, width: int, *, num_sampled: int) -> tuple[int, int]:
        max_pixels = self.max_pixels
        if self.cap_pixels_per_frame:
            budget = int(self.max_video_tokens * self.token_side**2 * 0.9)
            share = budget * self.frames_per_item // num_sampled
            max_pixels = max(min(max_pixels, share), int(self.min_pixels * 1.05))
        return self.fit(height, width, min_pixels=self.min_pixels, max_pixels=max_pixels)

    def _fit_all_frames(self, height: int, width: int, *, num_sampled: int, num_padded: int) -> tuple[int, int]:
        side = self.token_side
        if min(height, width) < side:
            scale = side / min(height, width)
            height = int(height * scale)
            width = int(width * scale)
        max_total = self.max_total_pixels
        if self.cap_pixels_per_frame:
            share = min(self.max_video_tokens * side**2, max_total // num_sampled)
            max_total = max(share, int(self.min_total_pixels * 1.05)) * num_sampled
        return self.fit(
            height,
            width,
            min_pixels=max(self.min_total_pixels, self.min_pixels * num_padded),
            max_pixels=min(max_total, self.max_pixels * num_padded),
            frames=num_padded,
        )


Recipe = ImageRecipe | TileRecipe | VideoRecipe


def as_float32(value: float) -> float:
    """Rounds as PyTorch does. This matters where a product that is nearly whole gets truncated."""
    rounded: float = struct.unpack("f", struct.pack("f", value))[0]
    return rounded
