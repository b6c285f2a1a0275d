"""Rotary position embeddings: the scaling schemes, and the table of cosines and sines that backends look up."""

import math
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from pdserve.common.errors import UserError
from pdserve.common.identity import set_fields
from pdserve.engine.models.options import Positive

Floats = NDArray[np.floating[Any]]


class Rope(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    rope_theta: Positive
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0

    def describe(self) -> dict[str, Any]:
        """What decides the table, for the model's identity."""
        scheme = next(name for name, kind in _SCHEMES.items() if kind is type(self))
        return set_fields(self, without=["finetuned"]) | {"scheme": scheme}

    def reach(self, max_positions: int) -> int:
        return max_positions

    def rotated(self, head_dim: int) -> int:
        return int(head_dim * self.partial_rotary_factor)

    def order(self, head_dim: int, *, interleaved: bool) -> list[int]:
        """A head's dimensions, in the order that makes a pair of each in the first half and that in the second."""
        turning = range(self.rotated(head_dim))
        still = range(self.rotated(head_dim), head_dim)
        half = len(turning) // 2
        low, high = (turning[::2], turning[1::2]) if interleaved else (turning[:half], turning[half:])
        return [*low, *still[::2], *high, *still[1::2]]

    def table(self, head_dim: int, num_positions: int) -> NDArray[np.float32]:
        """[position, cos|sin, head_dim / 2]. Pairs that do not rotate come last, and turn by an angle of 0."""
        rotated = self.rotated(head_dim)
        frequencies = self._stretch(self.rope_theta ** (-np.arange(0, rotated, 2) / rotated))
        # Angles are rounded to FP32 because that is what the models were trained with.
        angles = np.outer(np.arange(num_positions, dtype=np.float32), frequencies.astype(np.float32))
        table = np.zeros((num_positions, 2, head_dim // 2), np.float32)
        table[:, 0] = 1
        table[:, :, : rotated // 2] = np.stack([np.cos(angles), np.sin(angles)], axis=1) * self._gain()
        return table

    def _stretch(self, frequencies: Floats) -> Floats:
        return frequencies

    def _gain(self) -> float:
        return 1.0


class Llama3Rope(Rope, frozen=True):
    factor: Positive
    original_max_position_embeddings: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive

    def _stretch(self, frequencies: Floats) -> Floats:
        turns = frequencies * self.original_max_position_embeddings / (2 * math.pi)
        kept = np.clip((turns - self.low_freq_factor) / max(self.high_freq_factor - self.low_freq_factor, 1e-9), 0, 1)
        return np.asarray(frequencies * (kept + (1 - kept) / self.factor))


class YarnRope(Rope, frozen=True):
    factor: Positive
    original_max_position_embeddings: Positive
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    attention_factor: float | None = None
    mscale: float = 0
    mscale_all_dim: float = 0
    truncate: bool = True
    finetuned: bool = False  # found in published configs; it has no effect on static YaRN

    def reach(self, max_positions: int) -> int:
        # Qwen's instructions add the scaling and leave max_position_embeddings as it was.
        return max(max_positions, int(self.original_max_position_embeddings * self.factor))

    def _stretch(self, frequencies: Floats) -> Floats:
        half = len(frequencies)
        # The indices of the frequencies that turn beta_fast and beta_slow times over the original context.
        first, last = (
            half * math.log(self.original_max_position_embeddings / (2 * math.pi * turns), self.rope_theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first = math.floor(first)
            last = math.ceil(last)
        first = max(first, 0)
        last = min(last, 2 * half - 1)
        stretched = np.clip((np.arange(half) - first) / ((last - first) or 1e-3), 0, 1)
        return np.asarray(frequencies * (1 - stretched + stretched / self.factor))

    def _gain(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        slope = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + slope * self.mscale) / (1 + slope * self.mscale_all_dim)
        return 1 + slope


_SCHEMES: dict[str, type[Rope]] = {"default": Rope, "llama3": Llama3Rope, "yarn": YarnRope}


def read_rope(raw: dict[str, Any], max_positions: int) -> Rope:
    """Takes both spellings: `rope_theta` with `rope_scaling`, and transformers 5's `rope_parameters`."""
    key = "rope_scaling" if raw.get("rope_scaling") else "rope_parameters"
    given = raw.get(key) or {}
    if not isinstance(given, dict):
        raise UserError(f"config.json has no valid {key}: it must be an object")
    outer = {name: raw.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    parameters = {name: value for source in (outer, given) for name, value in source.items() if value is not None}
    name = str(parameters.pop("rope_type", parameters.pop("type", "default")))
    if name not in _SCHEMES:
        known = ", ".join(_SCHEMES)
        raise UserError(f"config.json asks for {name!r} RoPE scaling, which is not supported; these are: {known}")
    if name != "default":
        original = "original_max_position_embeddings"
        parameters[original] = raw.get(original) or parameters.get(original, max_positions)
    try:
        return msgspec.convert(parameters, _SCHEMES[name])
    except msgspec.ValidationError as error:
        raise UserError(f"config.json has a {key} that is not supported: {error}") from error
