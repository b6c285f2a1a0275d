"""A *medium* is one image or one video of a request. It becomes one or more media items, all of the same size."""

import hashlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import msgspec

from pdserve.common.errors import UserError
from pdserve.common.media import MAX_ITEM_BYTES, MAX_ITEM_TOKENS, Pixels
from pdserve.router.media.limits import MAX_MEDIUM_TOKENS

if TYPE_CHECKING:
    from pdserve.router.media.recipes import Recipe

Kind = Literal["image", "video"]

# A long video's pixels would not fit in memory, so its items are decoded in batches of this size.
_BATCH_BYTES = 64 << 20
# Raise this when the same file and recipe come to give other pixels, so that no node uses what it has cached.
_HASH_VERSION = b"pdserve media 1"


class MediaError(UserError):
    """The client's file or options cannot be used."""


class DecoderError(Exception):
    """A decoder process failed, and the file is not to blame."""


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """The media items that a file gives. Making a plan that is over the limits raises `MediaError`."""

    num_items: int = 1
    # The size of each item, in pixels and in tokens.
    frames: int = 1
    height: int
    width: int
    rows: int
    columns: int
    # An image that is cut into tiles has these, row after row, and then one more item that shows all of it.
    tile_rows: int = 0
    tile_columns: int = 0
    # For a video: when each sampled frame is shown, with the last repeated to fill its item, and an item's duration.
    frame_times_s: tuple[float, ...] = ()
    item_duration_s: float = 0.0

    def __post_init__(self) -> None:
        item_tokens = self.rows * self.columns
        if item_tokens > MAX_ITEM_TOKENS or self.item_bytes > MAX_ITEM_BYTES:
            raise MediaError(
                f"resized to {self.width} x {self.height} pixels it takes {item_tokens} tokens, over the limit of "
                f"{MAX_ITEM_TOKENS}; give a lower max_pixels in mm_processor_kwargs"
            )
        if self.num_tokens > MAX_MEDIUM_TOKENS:
            raise MediaError(
                f"it takes {self.num_tokens} tokens, over the limit of {MAX_MEDIUM_TOKENS}; give a lower fps, "
                "num_frames or max_pixels in mm_processor_kwargs"
            )

    @property
    def num_tokens(self) -> int:
        return self.num_items * self.rows * self.columns

    @property
    def item_bytes(self) -> int:
        return self.frames * self.height * self.width * 3

    def batch_of(self, item: int) -> range:
        """Returns the items that are decoded together with this one."""
        batch_size = max(1, _BATCH_BYTES // self.item_bytes)
        start = item - item % batch_size
        return range(start, min(start + batch_size, self.num_items))


def hash_medium(data: bytes, recipe: "Recipe", cache_scope: str = "") -> bytes:
    """A node asks for pixels by hash alone. With the key's scope in the hash, it gets only those of that scope."""
    recipe_hash = hashlib.sha256(msgspec.json.encode(recipe, order="sorted")).digest()
    return hashlib.sha256(_HASH_VERSION + recipe_hash + hashlib.sha256(data).digest() + cache_scope.encode()).digest()


@dataclass(frozen=True, eq=False)
class Medium:
    """A file that has been decoded once, and so is known to be good."""

    data: bytes = field(repr=False)
    recipe: "Recipe" = field(repr=False)
    hash: bytes
    plan: Plan
    tenant: int = 0

    @property
    def kind(self) -> Kind:
        return "video" if self.plan.frame_times_s else "image"

    @property
    def num_tokens(self) -> int:
        """The number of tokens that the encoder fills."""
        return self.plan.num_tokens

    def item_hashes(self) -> list[bytes]:
        return [hash_item(self.hash, item) for item in range(self.plan.num_items)]

    def as_pixels(self, data: bytes) -> Pixels:
        return Pixels(frames=self.plan.frames, height=self.plan.height, width=self.plan.width, data=data)


def hash_item(medium_hash: bytes, item: int) -> bytes:
    return hashlib.sha256(medium_hash + item.to_bytes(4)).digest()
