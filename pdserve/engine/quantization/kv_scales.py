"""The scales that a checkpoint was calibrated to for an FP8 KV cache, under each library's names."""

import math

from pdserve.common.errors import UserError
from pdserve.engine.models.checkpoint import Checkpoint, Source

_NAMES = ("{0}_scale", "{0}_proj.{0}_scale", "{0}_proj.output_scale", "attn.{0}_scale", "kv_scale")
# Queries and probabilities are not rounded here, and FP8 has no zero point.
_UNUSED = ("q_scale", "q_proj.q_scale", "q_proj.output_scale", "attn.q_scale", "prob_scale", "prob_output_scale")
_UNUSED_OF_EACH = ("{0}_zero_point", "{0}_proj.{0}_bias")


def read_kv_scales(source: Source, attention: str) -> tuple[float, float]:
    """Of keys and of values, 1 where there is none. If each head has its own, the largest serves them all."""
    if not isinstance(source, Checkpoint):
        return 1.0, 1.0
    unused = (*_UNUSED, *(name.format(letter) for name in _UNUSED_OF_EACH for letter in "qkv"))
    source.skip(f"{attention}.{name}" for name in unused)
    return _read(source, attention, "k"), _read(source, attention, "v")


def _read(checkpoint: Checkpoint, attention: str, letter: str) -> float:
    for name in (f"{attention}.{pattern.format(letter)}" for pattern in _NAMES):
        if name in checkpoint:
            scale = float(checkpoint.floats(name, checkpoint.shape(name)).max(initial=0))
            if not 0 < scale < math.inf:
                raise UserError(f"the checkpoint's {name} must be positive and finite, not {scale}")
            return scale
    return 1.0
