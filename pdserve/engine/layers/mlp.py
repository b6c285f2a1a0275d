"""The gated MLP. With a SiLU as its activation, it is also known as SwiGLU."""

from dataclasses import dataclass

from pdserve.engine.layers.activation import SILU, Activation
from pdserve.engine.layers.layer import MLP_NORM, HiddenState
from pdserve.engine.layers.ops import Ops, Tensor, row_parallel_linear
from pdserve.engine.layers.weights import LinearTarget, WeightMap, Weights, column_parallel, row_parallel
from pdserve.engine.models.shard import Shard

GATE_UP = LinearTarget("gate_up")
DOWN = LinearTarget("down")


@dataclass(frozen=True)
class MLPSpec:
    hidden_size: int
    width: int
    has_bias: bool
    module: str = "mlp"  # How the names of its tensors begin within the layer.
    activation: Activation = SILU

    @property
    def num_weights(self) -> int:
        return 3 * self.width * self.hidden_size

    @property
    def num_active_weights(self) -> int:
        return self.num_weights

    def divided_sizes(self, shard: Shard) -> dict[str, int]:
        return {f"MLP width of {self.width}": self.width}

    def weights(self, shard: Shard) -> list[WeightMap]:
        up_shape = (self.width, self.hidden_size)
        down_shape = (self.hidden_size, self.width)
        rows = shard.part(self.width)
        return [
            *column_parallel(f"{self.module}.gate_proj", GATE_UP, shape=up_shape, rows=rows, has_bias=self.has_bias),
            *column_parallel(f"{self.module}.up_proj", GATE_UP, shape=up_shape, rows=rows, has_bias=self.has_bias),
            *row_parallel(f"{self.module}.down_proj", DOWN, shape=down_shape, shard=shard, has_bias=self.has_bias),
        ]

    def forward(self, ops: Ops, weights: Weights, x: Tensor, residual: Tensor | None) -> HiddenState:
        x, residual = ops.norm_linear(
            x, residual, weights[MLP_NORM.name], weights[GATE_UP.name], gated=True, activation=self.activation
        )
        return row_parallel_linear(ops, x, weights[DOWN.name], residual)
