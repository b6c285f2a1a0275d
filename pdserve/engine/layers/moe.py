"""A mixture of experts, which takes the place of a layer's MLP."""

from dataclasses import dataclass

from pdserve.engine.layers.layer import MLP_NORM, HiddenState
from pdserve.engine.layers.mlp import DOWN, GATE_UP, MLPSpec
from pdserve.engine.layers.ops import Ops, Tensor
from pdserve.engine.layers.routing import MoEConfig
from pdserve.engine.layers.weights import WHOLE, ExpertsTarget, RouterTarget, WeightMap, Weights, whole_tensor
from pdserve.engine.models.shard import Shard

_EXPERTS = ExpertsTarget("experts")
_ROUTER_NAME = "router"


@dataclass(frozen=True)
class MoESpec:
    hidden_size: int
    config: MoEConfig

    @property
    def expert_weights(self) -> int:
        """The number of values in one expert's matrices."""
        return 3 * self.config.width * self.hidden_size

    @property
    def num_weights(self) -> int:
        """The number of values in all experts' matrices. The small MoE router is left out."""
        return (self.config.num_experts + self.config.num_shared) * self.expert_weights

    @property
    def num_active_weights(self) -> int:
        router_weights = self.config.num_experts * self.hidden_size
        return router_weights + (self.config.top_k + self.config.num_shared) * self.expert_weights

    def divided_sizes(self, shard: Shard) -> dict[str, int]:
        config = self.config
        shared_width = config.num_shared * config.width
        if shard.expert_parallel:
            sizes = {f"{config.num_experts} experts": config.num_experts}
        else:
            sizes = {f"expert width of {config.width}": config.width}
        return sizes | {f"shared experts' width of {shared_width}": shared_width}

    def weights(self, shard: Shard) -> list[WeightMap]:
        config = self.config
        if shard.expert_parallel:
            local_experts = shard.indices(config.num_experts)
            local_width = WHOLE
        else:
            local_experts = range(config.num_experts)
            local_width = shard.part(config.width)

        maps = []
        for expert in range(config.num_experts):
            maps += self._expert_maps(f"mlp.experts.{expert}", local_width, is_local=expert in local_experts)

        router = RouterTarget(_ROUTER_NAME, config, local_experts)
        maps.append(whole_tensor("mlp.gate.weight", (config.num_experts, self.hidden_size), router))
        if config.bias:
            bias_name, bias_shape = config.bias
            maps.append(whole_tensor(f"mlp.{bias_name}", bias_shape, router))

        if config.num_shared:
            shared_width = config.num_shared * config.width
            shared = MLPSpec(self.hidden_size, shared_width, has_bias=False, module="mlp.shared_experts")
            maps += shared.weights(shard)
        return maps

    def forward(self, ops: Ops, weights: Weights, x: Tensor, residual: Tensor | None) -> HiddenState:
        x, residual = ops.add_norm(x, residual, weights[MLP_NORM.name])
        shared = None
        if self.config.num_shared:
            shared = ops.linear(x, weights[GATE_UP.name], gated=True)
            shared = ops.linear(shared, weights[DOWN.name])
        routes = ops.route(x, weights[_ROUTER_NAME])
        x = ops.run_experts(x, routes, weights[_EXPERTS.name], shared)
        if ops.collectives:
            x = ops.collectives.all_reduce(x)
        return x, residual

    def _expert_maps(self, module: str, local_width: slice, *, is_local: bool) -> list[WeightMap]:
        def matrix(name: str, shape: tuple[int, int], *, rows: slice = WHOLE, columns: slice = WHOLE) -> WeightMap:
            return WeightMap(f"{module}.{name}.weight", shape, _EXPERTS, rows=rows, columns=columns, is_local=is_local)

        width = self.config.width
        return [
            matrix("gate_proj", (width, self.hidden_size), rows=local_width),
            matrix("up_proj", (width, self.hidden_size), rows=local_width),
            matrix("down_proj", (self.hidden_size, width), columns=local_width),
        ]
