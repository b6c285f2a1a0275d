"""ERNIE-4.5-VL's mixture, in which text and vision tokens each have experts of their own, and share the shared ones.

A step without vision tokens runs the text experts as any mixture does, so it pays nothing for the others.
"""

from dataclasses import dataclass, replace

from pdserve.engine.layers.layer import HiddenState
from pdserve.engine.layers.moe import MoESpec
from pdserve.engine.layers.ops import Ops, Tensor
from pdserve.engine.layers.weights import ExpertsTarget, RouterTarget, WeightMap, Weights
from pdserve.engine.models.shard import Shard

# The modules, within a layer's MLP, that hold each modality's router and experts.
TEXT_MODULE = "text_moe"
VISION_MODULE = "vision_moe"
_VISION_TARGET = "vision_"  # How the names of the vision experts' targets begin.


@dataclass(frozen=True)
class VisionExperts:
    """They are as many as the text experts, and are chosen by the same rule. The fields enter the model's identity."""

    width: int
    # A prompt's tokens with these ids take them: those that an encoder fills, and the markers around those.
    token_ids: tuple[int, ...]


@dataclass(frozen=True)
class ModalityMoESpec(MoESpec):
    """What it inherits describes the text experts and the shared ones."""

    vision: VisionExperts

    @property
    def num_weights(self) -> int:
        return super().num_weights + self._vision_mixture.num_weights

    @property
    def _vision_mixture(self) -> MoESpec:
        return MoESpec(self.hidden_size, replace(self.config, width=self.vision.width, num_shared=0))

    def divided_sizes(self, shard: Shard) -> dict[str, int]:
        return super().divided_sizes(shard) | self._vision_mixture.divided_sizes(shard)

    def weights(self, shard: Shard) -> list[WeightMap]:
        maps = [_within(TEXT_MODULE, weight_map) for weight_map in super().weights(shard)]
        for weight_map in self._vision_mixture.weights(shard):
            target = replace(weight_map.target, name=_VISION_TARGET + weight_map.target.name)
            maps.append(replace(_within(VISION_MODULE, weight_map), target=target))
        return maps

    def forward(self, ops: Ops, weights: Weights, x: Tensor, residual: Tensor | None) -> HiddenState:
        num_rows, hidden_size = x.shape
        rows = ops.modalities.get(num_rows)
        if rows is None:
            return super().forward(ops, weights, x, residual)
        vision_weights = weights | {
            name.removeprefix(_VISION_TARGET): weight
            for name, weight in weights.items()
            if name.startswith(_VISION_TARGET)
        }
        if rows.text is None:
            return super().forward(ops, vision_weights, x, residual)

        # Each modality's rows run as a step of their own, so that the kernels' tiles suit their number.
        output = rows.ops.empty(num_rows, hidden_size)
        new_residual = rows.ops.empty(num_rows, hidden_size)
        for part, part_weights in ((rows.text, weights), (rows.vision, vision_weights)):
            part_x = rows.ops.take_rows(x, part)
            part_residual = None if residual is None else rows.ops.take_rows(residual, part)
            part_x, part_residual = super().forward(ops, part_weights, part_x, part_residual)
            rows.ops.put_rows(output, part, part_x)
            rows.ops.put_rows(new_residual, part, part_residual)
        return output, new_residual


def _within(module: str, weight_map: WeightMap) -> WeightMap:
    """Moves a router's or an expert's tensor into a modality's module. The shared experts belong to neither."""
    if not isinstance(weight_map.target, RouterTarget | ExpertsTarget):
        return weight_map
    return replace(weight_map, name=weight_map.name.replace("mlp.", f"mlp.{module}.", 1))
