"""Reads the scales that a checkpoint was calibrated to for an FP8 KV cache, under each library's names for them."""

import math

from pdserve.common.errors import UserError
from pdserve.engine.models.checkpoint import Checkpoint, Source

# In these names, {0} stands for a projection's letter: q, k or v.
_SCALE_NAMES = ("{0}_scale", "{0}_proj.{0}_scale", "{0}_proj.output_scale", "attn.{0}_scale", "kv_scale")
# We do not quantize queries or attention probabilities, so their scales are not used.
_UNUSED_SCALES = (
    "q_scale",
    "q_proj.q_scale",
    "q_proj.output_scale",
    "attn.q_scale",
    "prob_scale",
    "prob_output_scale",
)
# FP8 has no zero point.
_UNUSED_ZERO_POINTS = ("{0}_zero_point", "{0}_proj.{0}_bias")


def read_kv_scales(source: Source, attention: str) -> tuple[float, float]:
    """Returns the scales of the keys and of the values of the attention layer with this name.

    A missing scale is 1. If each head has its own scale, the largest is used for all of them.
    """
    if not isinstance(source, Checkpoint):
        return 1.0, 1.0
    zero_points = [pattern.format(letter) for pattern in _UNUSED_ZERO_POINTS for letter in "qkv"]
    source.skip(f"{attention}.{name}" for name in (*_UNUSED_SCALES, *zero_points))
    return _read_scale(source, attention, "k"), _read_scale(source, attention, "v")


def _read_scale(checkpoint: Checkpoint, attention: str, letter: str) -> float:
    for pattern in _SCALE_NAMES:
        name = f"{attention}.{pattern.format(letter)}"
        if name in checkpoint:
            scale = float(checkpoint.floats(name, checkpoint.shape(name)).max(initial=0))
            if not 0 < scale < math.inf:
                raise UserError(f"the checkpoint's {name} must be positive and finite, not {scale}")
            return scale
    return 1.0
