"""What the engine needs to know of a model's encoder, which turns a media item into one embedding for each token."""

from typing import Protocol

from pdserve.common.media import MediaSpan, Pixels


class EncoderSpec(Protocol):
    def multiplies(self, num_tokens: int) -> int:
        """Returns the multiplications that it takes to encode an item of this many tokens."""

    def problem_with(self, span: MediaSpan, pixels: Pixels) -> str | None:
        """Returns why these pixels do not give the span's grid of tokens, or None if they do."""
