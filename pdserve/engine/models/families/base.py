"""What a family is: a few switches on the one decoder, and how its config.json is read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pdserve.engine.layers.moe import MoEConfig
from pdserve.engine.models.options import Options


@dataclass(frozen=True)
class PredictorNames:
    """The parts of the first layer for multi-token prediction. {} stands for the decoder's number of layers."""

    token_norm: str
    hidden_norm: str
    projection: str  # of those two norms side by side
    layer: str
    final_norm: str | None  # None shares the decoder's
    like_layer: int | None  # It has experts if this layer of the decoder has; with None, always.


@dataclass(frozen=True)
class Family:
    model_type: str
    architectures: tuple[str, ...]
    defaults: dict[str, Any]  # of the keys that its config may leave out
    # Keys of its own that would change the result and are not implemented, with the values under which they don't.
    must_be: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    # Each of these is fixed, or follows the config key named here.
    qkv_bias: str | bool = False
    out_bias: str | bool = False
    mlp_bias: str | bool = False
    qk_norm: str | bool = False
    rope_interleaved: bool = False
    read_mixture: Callable[[Options, int], MoEConfig] | None = None  # given the number of layers
    # How the names of multi-token prediction's tensors begin, which may go unread. {} counts on from the last layer.
    draft_prefix: str | None = None
    predictor: PredictorNames | None = None
