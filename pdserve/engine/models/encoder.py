"""A vision transformer as data. It turns a media item into one embedding for each of the item's tokens.

An item is cut into patches, which go through the blocks. A *merger* then makes one token of each square of patches.
Every rank runs the whole encoder. The names of all fields are hashed into the model's identity, so a new field needs
the default under which models run as they did before.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from pdserve.common.errors import UserError
from pdserve.common.media import MediaSpan, Pixels
from pdserve.engine.layers.weights import DequantizedTarget, TensorTarget, WeightMap, whole_tensor

CHANNELS = 3

# With "swiglu", the first half of a layer's outputs is the gate of the second.
EncoderActivation = Literal["gelu", "gelu_tanh", "quick_gelu", "swiglu"]


@dataclass(frozen=True)
class Norm:
    """A LayerNorm with a bias, or an RMSNorm without one."""

    module: str
    num_inputs: int
    eps: float
    is_rms: bool = False

    def weights(self) -> list[WeightMap]:
        names = [f"{self.module}.weight"] if self.is_rms else [f"{self.module}.weight", f"{self.module}.bias"]
        return [whole_tensor(name, (self.num_inputs,), TensorTarget(name)) for name in names]


@dataclass(frozen=True)
class Dense:
    """A linear layer, whose output is that of its modules side by side. It is never run quantized."""

    modules: tuple[str, ...]
    input_shape: tuple[int, ...]  # This has several axes if the checkpoint stores the layer as a convolution.
    outputs_per_module: int
    has_bias: bool = True
    activation: EncoderActivation | None = None

    @property
    def module(self) -> str:
        """The name under which its parameters are loaded."""
        return self.modules[0]

    @property
    def num_inputs(self) -> int:
        return math.prod(self.input_shape)

    @property
    def num_weights(self) -> int:
        return len(self.modules) * self.outputs_per_module * self.num_inputs

    def weights(self) -> list[WeightMap]:
        target_type = DequantizedTarget if len(self.input_shape) == 1 else TensorTarget
        shape = (self.outputs_per_module, *self.input_shape)
        maps = [whole_tensor(f"{name}.weight", shape, target_type(f"{self.module}.weight")) for name in self.modules]
        if self.has_bias:
            bias = TensorTarget(f"{self.module}.bias")
            maps += [whole_tensor(f"{name}.bias", shape[:1], bias) for name in self.modules]
        return maps


def dense(
    module: str,
    num_inputs: int,
    num_outputs: int,
    *,
    has_bias: bool = True,
    activation: EncoderActivation | None = None,
) -> Dense:
    return Dense((module,), (num_inputs,), num_outputs, has_bias=has_bias, activation=activation)


# The stages run in order. The first one whose input is wider than a patch takes a token's patches side by side.
Merger = tuple[Norm | Dense, ...]


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    qkv: Dense
    out: Dense
    mlp_norm: Norm
    up: Dense
    down: Dense
    windowed: bool = False  # Whether a patch attends only to those in its window.

    @property
    def stages(self) -> tuple[Norm | Dense, ...]:
        return (self.attention_norm, self.qkv, self.out, self.mlp_norm, self.up, self.down)


@dataclass(frozen=True)
class LearnedPositions:
    """A square table of embeddings, which is stretched bilinearly over an item's patches."""

    name: str
    side: int
    # Whether the outermost patches get the outermost entries. Otherwise the edges of the two grids meet.
    align_corners: bool


@dataclass(frozen=True)
class Tap:
    """DeepStack: what a merger makes of one block's output is added to the output of one of the decoder's layers."""

    block: int
    merger: Merger


@dataclass(frozen=True)
class EncoderSpec:
    hidden_size: int
    num_heads: int
    patch_size: int  # In pixels.
    merge_size: int  # The side of a token's square, in patches.
    patch_embedding: Dense  # Its inputs are [channel, frame, y, x].
    blocks: tuple[Block, ...]
    merger: Merger
    # What the family's preprocessor takes for `image_mean` and `image_std` if its config does not give them.
    default_mean: tuple[float, ...]
    default_std: tuple[float, ...]
    frames_per_patch: int = 1
    positions: LearnedPositions | None = None
    rope_theta: float | None = (
        None  # With 2-D RoPE, half of a head's pairs turn with the row, and half with the column.
    )
    window_size: int | None = None  # The side of a window, in tokens.
    taps: tuple[Tap, ...] = ()  # The n-th of these goes to the decoder's n-th layer.
    tile_size: int | None = None  # The side of every item, in pixels, if the encoder takes no other size.
    # With this, each of an item's two frames goes through the blocks and `merger` alone, and this joins the results.
    temporal_merger: Merger = ()

    def __post_init__(self) -> None:
        multiple = self.num_heads * (4 if self.rope_theta else 1)
        if self.hidden_size % multiple:
            raise UserError(
                f"config.json's vision_config needs a hidden_size that is a multiple of {multiple} "
                f"for its {self.num_heads} heads, not {self.hidden_size}"
            )

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads

    @property
    def frames_per_item(self) -> int:
        """Those of a video's item. An image has one."""
        return 2 if self.temporal_merger else self.frames_per_patch

    @property
    def token_size(self) -> int:
        """The side of a token's square, in pixels."""
        return self.patch_size * self.merge_size

    @property
    def num_weights(self) -> int:
        return sum(math.prod(weight_map.shape) for weight_map in self.weights())

    def weights(self) -> list[WeightMap]:
        block_stages = [stage for block in self.blocks for stage in block.stages]
        stages = [self.patch_embedding, *block_stages, *self._merger_stages()]
        maps = [weight_map for stage in stages for weight_map in stage.weights()]
        if table := self.positions:
            shape = (table.side**2, self.hidden_size)
            maps.append(whole_tensor(table.name, shape, TensorTarget(table.name, wide=True)))
        return maps

    def multiplies(self, num_tokens: int) -> int:
        """Returns the multiplications that it takes to encode an item of this many tokens."""
        num_patches = num_tokens * self.merge_size**2
        window_patches = min(num_patches, ((self.window_size or 0) * self.merge_size) ** 2)
        per_patch = self.patch_embedding.num_weights
        for block in self.blocks:
            per_patch += sum(stage.num_weights for stage in block.stages if isinstance(stage, Dense))
            per_patch += 2 * self.hidden_size * (window_patches if block.windowed else num_patches)
        per_token = sum(stage.num_weights for stage in self._merger_stages() if isinstance(stage, Dense))
        return num_patches * per_patch + num_tokens * per_token

    def problem_with(self, span: MediaSpan, pixels: Pixels) -> str | None:
        """Returns why these pixels do not give the span's grid of tokens, or None if they do."""
        size = f"{pixels.width} x {pixels.height} pixels"
        if pixels.frames not in (1, self.frames_per_item):
            return f"it has {pixels.frames} frames, and the encoder takes {self.frames_per_item} at a time"
        if self.tile_size:
            if pixels.height != self.tile_size or pixels.width != self.tile_size:
                return f"it has {size}, and the encoder takes only tiles of {self.tile_size} x {self.tile_size}"
            if span.num_tokens != (self.tile_size // self.token_size) ** 2:
                return f"its {size} do not give {span.num_tokens} tokens"
        elif not span.num_tokens or (pixels.height, pixels.width) != self.size_of(span.rows, span.columns):
            return f"its {size} do not give {span.columns} x {span.rows} tokens"
        if len(pixels.data) != pixels.frames * pixels.height * pixels.width * CHANNELS:
            return f"its {len(pixels.data)} bytes are not {pixels.frames} frames of {size}"
        return None

    def size_of(self, rows: int, columns: int) -> tuple[int, int]:
        """Returns the height and the width in pixels of an item with this grid of tokens, or those of a tile."""
        if self.tile_size:
            return self.tile_size, self.tile_size
        return rows * self.token_size, columns * self.token_size

    def _merger_stages(self) -> Iterator[Norm | Dense]:
        yield from self.merger
        yield from self.temporal_merger
        for tap in self.taps:
            yield from tap.merger
