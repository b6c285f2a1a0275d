"""The vision transformer with its weights loaded, written once against a few operations of a backend."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from pdserve.common.media import Pixels
from pdserve.engine.layers.ops import RowOps, Tensor
from pdserve.engine.layers.weights import Weights
from pdserve.engine.models.encoder import CHANNELS, Dense, EncoderActivation, EncoderSpec, Merger, Norm
from pdserve.engine.models.patch_grid import PatchGrid, WindowRun
from pdserve.engine.models.pixel_scaling import PixelScaling


class EncoderOps(RowOps, Protocol):
    """Tensors are in the model's dtype unless it says otherwise. No operation waits for the device."""

    def cut_patches(self, frames: NDArray[np.uint8], scaling: PixelScaling, *, size: int, depth: int) -> Tensor:
        """Scales [frame, y, x, channel], and returns [patch, channel * frame * y * x] with the patches row after row.

        A patch has `depth` frames. A single frame stands for all of them.
        """

    def mix_rows(self, table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        """Returns weighted sums of a table's rows. `rows` and `weights` are [sum, term]. The floats given are FP32."""

    def add_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Returns the LayerNorm of x + residual, or its RMSNorm if there is no bias, and that sum.

        If there is a residual, it may overwrite both inputs.
        """

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: EncoderActivation | None
    ) -> Tensor: ...

    def make_rotation(self, table: NDArray[np.float32], positions: NDArray[np.int64]) -> Any:
        """Puts the results of `PatchGrid.rope` into the form that `attend` takes."""

    def attend(self, qkv: Tensor, rotation: Any | None, windows: list[WindowRun]) -> Tensor:
        """Takes [patch, q|k|v, head, dim], which it may overwrite, and returns [patch, head * dim].

        Dimension i of q and k is rotated with i + dim / 2. A patch then attends to all patches of its window.
        """


@dataclass(frozen=True, slots=True)
class Encoder:
    spec: EncoderSpec
    weights: Weights
    scaling: PixelScaling

    def encode(self, ops: EncoderOps, pixels: Pixels) -> Iterator[tuple[int, Tensor]]:
        """Yields the item's embeddings as output 0, and those of tap n as output n + 1. Each is [token, hidden].

        They come as they are computed, so that they need not all be in memory together.
        """
        if self.spec.temporal_merger:
            yield 0, self._encode_pair(ops, pixels)
        else:
            yield from self._encode_together(ops, pixels)

    def abridged(self) -> "Encoder":
        """Returns an encoder of two blocks, which uses the same kernels and as much memory in far less time."""
        blocks = (self.spec.blocks[0], self.spec.blocks[-1])
        taps = tuple(replace(tap, block=0) for tap in self.spec.taps[:1])
        return replace(self, spec=replace(self.spec, blocks=blocks, taps=taps))

    def _encode_pair(self, ops: EncoderOps, pixels: Pixels) -> Tensor:
        """Each frame is encoded alone, and the temporal merger then takes a token's two results side by side."""
        frame_bytes = len(pixels.data) // pixels.frames
        encoded = []
        for start in range(0, len(pixels.data), frame_bytes):
            frame = Pixels(1, pixels.height, pixels.width, pixels.data[start : start + frame_bytes])
            ((_, tokens),) = self._encode_together(ops, frame)
            encoded.append(tokens)
        num_tokens, width = encoded[0].shape
        pairs = ops.empty(2 * num_tokens, width)
        # An image stands for both frames.
        for index, tokens in enumerate((encoded[0], encoded[-1])):
            ops.put_rows(pairs, ops.upload(np.arange(index, 2 * num_tokens, 2)), tokens)
        return self._merge(ops, self.spec.temporal_merger, pairs)

    def _encode_together(self, ops: EncoderOps, pixels: Pixels) -> Iterator[tuple[int, Tensor]]:
        """Each patch has its part of all the frames."""
        spec = self.spec
        grid = PatchGrid(
            spec, token_rows=pixels.height // spec.token_size, token_columns=pixels.width // spec.token_size
        )
        rotation = ops.make_rotation(*grid.rope(spec.rope_theta)) if spec.rope_theta else None
        row_after_row = ops.upload(grid.token_order.argsort())

        # As in the decoder, the hidden state is the sum of two terms, which the next norm adds up.
        x = self._embed_patches(ops, pixels, grid)
        residual = self._embed_positions(ops, grid)
        for index, block in enumerate(spec.blocks):
            x, residual = self._add_norm(ops, block.attention_norm, x, residual)
            x = self._linear(ops, block.qkv, x).reshape([-1, 3, spec.num_heads, spec.head_dim])
            x = ops.attend(x, rotation, grid.windows if block.windowed else grid.whole)
            x, residual = self._add_norm(ops, block.mlp_norm, self._linear(ops, block.out, x), residual)
            x = self._linear(ops, block.down, self._linear(ops, block.up, x))
            for output, tap in enumerate(spec.taps, 1):
                if tap.block == index:
                    yield output, ops.take_rows(self._merge(ops, tap.merger, x + residual), row_after_row)
        yield 0, ops.take_rows(self._merge(ops, spec.merger, x + residual), row_after_row)

    def _embed_patches(self, ops: EncoderOps, pixels: Pixels, grid: PatchGrid) -> Tensor:
        size = self.spec.patch_size
        frames = np.frombuffer(pixels.data, np.uint8).reshape(pixels.frames, pixels.height, pixels.width, CHANNELS)
        # A tile's side need not be a multiple of a patch's, and what is left over is not looked at.
        frames = frames[:, : grid.height * size, : grid.width * size]
        patches = ops.cut_patches(frames, self.scaling, size=size, depth=self.spec.frames_per_patch)
        return self._linear(ops, self.spec.patch_embedding, ops.take_rows(patches, ops.upload(grid.patch_order)))

    def _embed_positions(self, ops: EncoderOps, grid: PatchGrid) -> Tensor | None:
        table = self.spec.positions
        if table is None:
            return None
        entries, weights = grid.interpolation(table)
        return ops.mix_rows(self.weights[table.name], ops.upload(entries), ops.upload(weights))

    def _merge(self, ops: EncoderOps, merger: Merger, x: Tensor) -> Tensor:
        for stage in merger:
            x = x.reshape([-1, stage.num_inputs])
            if isinstance(stage, Norm):
                x, _ = self._add_norm(ops, stage, x, None)
            else:
                x = self._linear(ops, stage, x)
        return x

    def _add_norm(self, ops: EncoderOps, norm: Norm, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        weight, bias = self._parameters(norm)
        return ops.add_norm(x, residual, weight, bias, norm.eps)

    def _linear(self, ops: EncoderOps, layer: Dense, x: Tensor) -> Tensor:
        weight, bias = self._parameters(layer)
        if weight.ndim > 2:
            weight = weight.reshape([-1, layer.num_inputs])
        return ops.linear(x, weight, bias, layer.activation)

    def _parameters(self, stage: Norm | Dense) -> tuple[Tensor, Tensor | None]:
        return self.weights[f"{stage.module}.weight"], self.weights.get(f"{stage.module}.bias")


@dataclass(frozen=True, slots=True)
class MediaRows:
    """The rows of a step that are tokens of media items, and where the encoder's outputs for them are kept."""

    ops: EncoderOps
    rows: Tensor
    outputs: list[Tensor]  # As `Encoder.encode` numbers them, each [slot, hidden].
    slots: Tensor  # For each of `rows`.

    def replace_embeddings(self, x: Tensor) -> None:
        self.ops.put_rows(x, self.rows, self.ops.take_rows(self.outputs[0], self.slots))

    def add_tap(self, layer: int, x: Tensor) -> None:
        """Adds DeepStack's term, if there is one, to the output of a layer of the decoder."""
        if layer + 1 < len(self.outputs):
            term = self.ops.take_rows(self.outputs[layer + 1], self.slots)
            self.ops.put_rows(x, self.rows, self.ops.take_rows(x, self.rows) + term)
