"""Rotary position embeddings: the scaling schemes, and the table of cosines and sines that backends look up."""

import math
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from pdserve.common.errors import UserError
from pdserve.common.identity import set_fields
from pdserve.engine.models.options import Options, Positive

Floats = NDArray[np.floating[Any]]


class Rope(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """RoPE without scaling. Each scaling scheme is a subclass."""

    rope_theta: Positive
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0

    def describe(self) -> dict[str, Any]:
        """Returns everything that decides the table. The model's identity is hashed from it."""
        scheme = next(name for name, rope_class in _SCHEMES.items() if rope_class is type(self))
        return set_fields(self, without=["finetuned"]) | {"scheme": scheme}

    def context_length(self, max_position_embeddings: int) -> int:
        return max_position_embeddings

    def score_factor(self) -> float:
        """Returns the factor on all scores of latent attention. Other attention has only the table's magnitude."""
        return 1.0

    def rotary_dim(self, head_dim: int) -> int:
        return int(head_dim * self.partial_rotary_factor)

    def permutation(self, head_dim: int, *, interleaved: bool) -> tuple[int, ...] | None:
        """Returns the order of a head's dimensions in which dimension i is rotated together with i + head_dim / 2.

        Returns None if they are in that order already.
        """
        rotary_dim = self.rotary_dim(head_dim)
        rotated = range(rotary_dim)
        unrotated = range(rotary_dim, head_dim)
        if interleaved:
            first_of_pairs = rotated[::2]
            second_of_pairs = rotated[1::2]
        else:
            first_of_pairs = rotated[: rotary_dim // 2]
            second_of_pairs = rotated[rotary_dim // 2 :]
        order = (*first_of_pairs, *unrotated[::2], *second_of_pairs, *unrotated[1::2])
        return None if order == tuple(range(head_dim)) else order

    def table(self, head_dim: int, num_positions: int) -> NDArray[np.float32]:
        """Returns [position, cos|sin, head_dim / 2]. Pairs that are not rotated come last, with an angle of 0."""
        return self.table_at(head_dim, np.arange(num_positions)[:, None])

    def table_at(self, head_dim: int, positions: NDArray[np.int64]) -> NDArray[np.float32]:
        """Returns rows of `table`. `positions` is [row, 1], or has a position for each of a row's frequencies."""
        rotary_dim = self.rotary_dim(head_dim)
        frequencies = self._scale_frequencies(self.rope_theta ** (-np.arange(0, rotary_dim, 2) / rotary_dim))
        # Angles are rounded to FP32 because that is what the models were trained with.
        angles = positions.astype(np.float32) * frequencies.astype(np.float32)
        table = np.zeros((len(positions), 2, head_dim // 2), np.float32)
        table[:, 0] = 1
        table[:, :, : rotary_dim // 2] = np.stack([np.cos(angles), np.sin(angles)], axis=1) * self._magnitude()
        return table

    def _scale_frequencies(self, frequencies: Floats) -> Floats:
        return frequencies

    def _magnitude(self) -> float:
        """Returns the factor on the cosines and sines."""
        return 1.0


class LinearRope(Rope, frozen=True):
    factor: Positive

    def _scale_frequencies(self, frequencies: Floats) -> Floats:
        return frequencies / self.factor


class Llama3Rope(Rope, frozen=True):
    factor: Positive
    original_max_position_embeddings: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive

    def _scale_frequencies(self, frequencies: Floats) -> Floats:
        rotations = frequencies * self.original_max_position_embeddings / (2 * math.pi)
        ramp_width = max(self.high_freq_factor - self.low_freq_factor, 1e-9)
        unscaled_share = np.clip((rotations - self.low_freq_factor) / ramp_width, 0, 1)
        return np.asarray(frequencies * (unscaled_share + (1 - unscaled_share) / self.factor))


class YarnRope(Rope, frozen=True):
    factor: Positive
    original_max_position_embeddings: Positive
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    attention_factor: float | None = None
    mscale: float = 0
    mscale_all_dim: float = 0
    truncate: bool = True
    finetuned: bool = False  # Published configs have this key. It has no effect on static YaRN.

    def context_length(self, max_position_embeddings: int) -> int:
        # Qwen's instructions add the scaling and leave max_position_embeddings as it was.
        return max(max_position_embeddings, int(self.original_max_position_embeddings * self.factor))

    def score_factor(self) -> float:
        return self._temperature(self.mscale_all_dim) ** 2

    def _scale_frequencies(self, frequencies: Floats) -> Floats:
        num_pairs = len(frequencies)
        ramp_start = self._index_of_frequency(num_pairs, rotations=self.beta_fast)
        ramp_end = self._index_of_frequency(num_pairs, rotations=self.beta_slow)
        if self.truncate:
            ramp_start = math.floor(ramp_start)
            ramp_end = math.ceil(ramp_end)
        ramp_start = max(ramp_start, 0)
        ramp_end = min(ramp_end, 2 * num_pairs - 1)
        ramp_width = (ramp_end - ramp_start) or 1e-3
        scaled_share = np.clip((np.arange(num_pairs) - ramp_start) / ramp_width, 0, 1)
        return np.asarray(frequencies * (1 - scaled_share + scaled_share / self.factor))

    def _index_of_frequency(self, num_pairs: int, *, rotations: float) -> float:
        """Returns the index of the frequency that rotates so many times over the original context."""
        return num_pairs * math.log(self.original_max_position_embeddings / (2 * math.pi * rotations), self.rope_theta)

    def _magnitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self._temperature(self.mscale) / self._temperature(self.mscale_all_dim)
        return self._temperature(1)

    def _temperature(self, mscale: float) -> float:
        """Returns what YaRN multiplies queries and keys by, to keep attention as sharp on the longer context."""
        return 1 + 0.1 * math.log(max(self.factor, 1)) * mscale


_SCHEMES: dict[str, type[Rope]] = {"default": Rope, "linear": LinearRope, "llama3": Llama3Rope, "yarn": YarnRope}
# M-RoPE shares the frequencies out among time, height and width. A text token has the same position in all three.
_MROPE_KEYS = ("mrope_section", "mrope_interleaved")
# A family whose windowed layers have a table of their own has this key among its defaults.
_WINDOW_THETA = "rope_local_base_freq"
_LAYER_TYPES = {"full_attention", "sliding_attention"}


def read_rope(raw: dict[str, Any], max_position_embeddings: int) -> Rope:
    """Takes both spellings in config.json: `rope_theta` with `rope_scaling`, and transformers 5's `rope_parameters`.

    If the windowed layers have a table of their own, this returns that of the other layers.
    """
    key = "rope_scaling" if raw.get("rope_scaling") else "rope_parameters"
    nested = raw.get(key) or {}
    if not isinstance(nested, dict):
        raise UserError(f"config.json has no valid {key}: it must be an object")
    if _WINDOW_THETA in raw:
        nested = _parameters_of(Options(raw), "full_attention") | (nested if key == "rope_scaling" else {})
    top_level = {name: raw.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    parameters = _without_nulls(top_level) | _without_nulls(nested)
    original = "original_max_position_embeddings"
    original_length = raw.get(original) or parameters.get(original, max_position_embeddings)
    return _make_rope(parameters, key=key, original_length=original_length)


def read_window_rope(options: Options) -> Rope:
    """Reads the table of the windowed layers, for a family such as Gemma 3. `rope_scaling` does not apply to them."""
    parameters = {"rope_theta": options.amount(_WINDOW_THETA)} | _parameters_of(options, "sliding_attention")
    original_length = parameters.get("original_max_position_embeddings", options.count("max_position_embeddings"))
    return _make_rope(parameters, key="rope_parameters", original_length=original_length)


def _parameters_of(options: Options, layer_type: str) -> dict[str, Any]:
    if options.read("rope_parameters", dict[str, Any], {}).keys() - _LAYER_TYPES:
        options.refuse("rope_parameters", ": this model needs full_attention and sliding_attention as its keys")
    return _without_nulls(options.within("rope_parameters").read(layer_type, dict[str, Any], {}))


def _make_rope(parameters: dict[str, Any], *, key: str, original_length: Any) -> Rope:
    """`key` is where config.json has the parameters."""
    parameters = {name: value for name, value in parameters.items() if name not in _MROPE_KEYS}
    older_spelling = parameters.pop("type", "default")
    scheme = str(parameters.pop("rope_type", older_spelling))
    if scheme == "mrope":  # This is how Qwen2.5-VL spells no scaling.
        scheme = "default"
    if scheme not in _SCHEMES:
        known = ", ".join(_SCHEMES)
        raise UserError(f"config.json asks for {scheme!r} RoPE scaling, which is not supported; these are: {known}")
    if scheme in ("llama3", "yarn"):
        parameters["original_max_position_embeddings"] = original_length
    try:
        return msgspec.convert(parameters, _SCHEMES[scheme])
    except msgspec.ValidationError as error:
        raise UserError(f"config.json has a {key} that is not supported: {error}") from error


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
