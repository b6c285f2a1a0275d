"""A family says how the config.json of one `model_type` becomes layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from pdserve.engine.layers.activation import SILU, Activation
from pdserve.engine.layers.grouped_attention import GroupedAttentionReader
from pdserve.engine.layers.layer import LayerSpec, MixerSpec
from pdserve.engine.layers.modality_moe import VisionExperts
from pdserve.engine.layers.mrope import RopeAxes
from pdserve.engine.layers.rope import Rope
from pdserve.engine.layers.routing import MoEConfig
from pdserve.engine.models.encoder import EncoderActivation, EncoderSpec
from pdserve.engine.models.options import Options
from pdserve.engine.models.proposer import ProposerSpec

MAX_LAYERS = 1024
_ENCODER_ACTIVATIONS: dict[str, EncoderActivation] = {
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}


@dataclass(frozen=True)
class Family:
    model_type: str
    architectures: tuple[str, ...]
    defaults: dict[str, Any]  # The values of the keys that its config.json may leave out.
    # Its keys that would change the result and are not implemented, with the values under which they do not change it.
    must_be: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    # A multimodal family has its language model's keys in `text_config`, where this is the `model_type`.
    text_model_type: str | None = None
    may_be_flat: bool = False  # Whether those keys may be at the top of config.json instead.
    # Takes the whole config.json and the decoder's hidden size. Without it, a multimodal family serves only text.
    read_encoder: Callable[[Options, int], EncoderSpec] | None = None
    # For a family with M-RoPE. It takes the number of a head's frequencies as its last argument.
    read_rope_axes: Callable[[Options, int], RopeAxes] | None = None
    # Takes the number of layers as its last argument, and returns a mixer for each layer.
    read_mixers: Callable[[Options, Rope, int], Sequence[MixerSpec]] = field(default=GroupedAttentionReader())
    mlp_bias: str | bool = False  # A fixed value, or the name of the key that sets it.
    activation: Activation = SILU  # That of the dense MLPs.
    zero_centered_norms: bool = False  # Whether the layers' and the final norms multiply by 1 + their weight.
    output_norms: bool = False  # Whether a layer has a norm after its mixer and its MLP too.
    scales_embedding: bool = False  # Whether embeddings are multiplied by the square root of their size.
    overflows_float16: bool = False  # Whether its trained models have activations beyond the range of FP16.
    # Takes the number of layers as its last argument. It is None for a dense family.
    read_moe: Callable[[Options, int], MoEConfig] | None = None
    # Takes the whole config.json. With it, `read_moe` describes the experts of text tokens alone.
    read_vision_experts: Callable[[Options], VisionExperts] | None = None
    # Describes the first layer for multi-token prediction (MTP), given the decoder's layers.
    make_proposer: Callable[[Sequence[LayerSpec], MoEConfig | None], ProposerSpec] | None = None
    # How the names of the MTP layers' tensors begin. They may be left unread. {} counts on from the decoder's layers.
    mtp_prefix: str | None = None
    mtp_layers_key: str = "num_nextn_predict_layers"  # The key that counts the MTP layers. Its default is 1.
    unused_prefixes: tuple[str, ...] = ()  # How the names of other tensors that may be left unread begin.


def read_encoder_depth(vision: Options, key: str, *, default: int) -> int:
    return int(vision.read(key, Annotated[int, msgspec.Meta(gt=0, le=MAX_LAYERS)], default))


def read_encoder_activation(vision: Options, *, default: str) -> EncoderActivation:
    vision.require({"hidden_act": tuple(_ENCODER_ACTIVATIONS)})
    return _ENCODER_ACTIVATIONS[vision.read("hidden_act", str, default)]
