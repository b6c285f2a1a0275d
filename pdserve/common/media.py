"""Images and video as the cluster sees them.

A *media item* is what a model's encoder takes at once, and stands for one run of a prompt's tokens. It is an image, a
tile of one, or a few frames of a video. Its pixels stay with the router, and a node fetches them by their hash.
"""

import struct

import msgspec

MAX_ITEM_TOKENS = 16384  # This is the most that Qwen's own preprocessing gives an image.
MAX_ITEM_BYTES = 128 << 20
MAX_ITEMS = 4096  # In one prompt.


class MediaSpan(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Where a media item lies in a prompt. Its tokens are a grid, row after row.

    A model with M-RoPE gives each token three positions. Those of the token at (row, column) are `time`, `origin` + row
    and `origin` + column, and the text after the span counts on from `next_position`. Other models ignore these.
    """

    hash: bytes  # A SHA-256 of everything that decides the item's pixels.
    start: int
    rows: int
    columns: int
    time: int = 0
    origin: int = 0
    next_position: int = 0

    @property
    def num_tokens(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns

    def packed(self) -> bytes:
        """Returns the form that goes into the hashes of KV."""
        numbers = (self.start, self.rows, self.columns, self.time, self.origin, self.next_position)
        return self.hash + struct.pack("<6I", *numbers)


class Pixels(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A media item, resized for the model. The encoder scales and normalizes the values, and cuts the patches."""

    frames: int  # An image has one. An encoder that takes frames in pairs repeats it.
    height: int
    width: int
    data: bytes  # uint8 [frame, height, width, red|green|blue]
