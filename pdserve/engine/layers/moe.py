"""A mixture of experts, which takes the place of a layer's MLP."""

from dataclasses import dataclass

from pdserve.engine.layers.activation import Activation
from pdserve.engine.layers.layer import MLP_NORM, HiddenState
from pdserve.engine.layers.mlp import DOWN, GATE_UP, MLPSpec
from pdserve.engine.layers.ops import Ops, Tensor
from pdserve.engine.layers.routing import MoEConfig
from pdserve.engine.layers.weights import (
    WHOLE,
    ExpertsTarget,
    RouterTarget,
    Target,
    TensorTarget,
    WeightMap,
    Weights,
    whole_tensor,
)
from pdserve.engine.models.shard import Shard

_EXPERTS = ExpertsTarget("experts")
_SHARED_GATE = TensorTarget("shared_gate")
_ROUTER_NAME = "router"


@dataclass(frozen=True)
class InterleavedExpertsTarget(Target):
    """A layer's experts, from four tensors: gate and up, their biases, down, and its biases.

    A map's `rows` are the rank's experts, and the `columns` of down's map are the rank's part of their width.
    """

    activation: Activation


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
        return self.config.num_experts * self.expert_weights + self._shared_mlp.num_weights

    @property
    def num_active_weights(self) -> int:
        router_weights = self.config.num_experts * self.hidden_size
        return router_weights + self.config.top_k * self.expert_weights + self._shared_mlp.num_weights

    @property
    def _shared_mlp(self) -> MLPSpec:
        module = "mlp.shared_expert" if self.config.gated_shared_width else "mlp.shared_experts"
        return MLPSpec(self.hidden_size, self.config.shared_width, has_bias=False, module=module)

    def divided_sizes(self, shard: Shard) -> dict[str, int]:
        config = self.config
        if shard.expert_parallel:
            sizes = {f"{config.num_experts} experts": config.num_experts}
        else:
            sizes = {f"expert width of {config.width}": config.width}
        return sizes | {f"shared experts' width of {config.shared_width}": config.shared_width}

    def weights(self, shard: Shard) -> list[WeightMap]:
        config = self.config
        if shard.expert_parallel:
            local_experts = shard.indices(config.num_experts)
            local_width = WHOLE
        else:
            local_experts = range(config.num_experts)
            local_width = shard.part(config.width)

        maps = []
        if config.interleaved:
            maps += self._interleaved_maps(local_experts, local_width, shard)
        else:
            for expert in range(config.num_experts):
                maps += self._expert_maps(f"mlp.experts.{expert}", local_width, is_local=expert in local_experts)

        router = RouterTarget(_ROUTER_NAME, config, local_experts)
        maps.append(whole_tensor(f"mlp.{config.router_name}.weight", (config.num_experts, self.hidden_size), router))
        if config.bias:
            bias_name, bias_shape = config.bias
            maps.append(whole_tensor(f"mlp.{bias_name}", bias_shape, router))

        if config.shared_width:
            maps += self._shared_mlp.weights(shard)
        if config.gated_shared_width:
            maps.append(whole_tensor("mlp.shared_expert_gate.weight", (1, self.hidden_size), _SHARED_GATE))
        return maps

    def forward(self, ops: Ops, weights: Weights, x: Tensor, residual: Tensor | None) -> HiddenState:
        x, residual = ops.add_norm(x, residual, weights[MLP_NORM.name])
        # Routing comes first, so that a GPU fetches the shared experts' weights while its small kernels run.
        routes = ops.route(x, weights[_ROUTER_NAME])
        shared = None
        if self.config.shared_width:
            shared = ops.linear(x, weights[GATE_UP.name], gated=True)
            shared = ops.linear(shared, weights[DOWN.name])
        if self.config.gated_shared_width:
            shared = ops.scale_by_gate(shared, x, weights[_SHARED_GATE.name])
        x = ops.run_experts(x, routes, weights[_EXPERTS.name], shared)
        if ops.collectives:
            x = ops.collectives.all_reduce(x)
        return x, residual

    def _interleaved_maps(self, local_experts: range, local_width: slice, shard: Shard) -> list[WeightMap]:
        target = InterleavedExpertsTarget(_EXPERTS.name, self.config.activation)
        rows = slice(local_experts.start, local_experts.stop)

        def tensor(name: str, shape: tuple[int, ...], *, columns: slice = WHOLE, is_local: bool = True) -> WeightMap:
            whole_shape = (self.config.num_experts, *shape)
            return WeightMap(f"mlp.experts.{name}", whole_shape, target, rows=rows, columns=columns, is_local=is_local)

        width = self.config.width
        # If the ranks share each expert, their outputs are added up, so only one of them may have down's bias.
        has_down_bias = shard.expert_parallel or shard.rank == 0
        return [
            tensor("gate_up_proj", (self.hidden_size, 2 * width)),
            tensor("gate_up_proj_bias", (2 * width,)),
            tensor("down_proj", (width, self.hidden_size), columns=local_width),
            tensor("down_proj_bias", (self.hidden_size,), is_local=has_down_bias),
        ]

    def _expert_maps(self, module: str, local_width: slice, *, is_local: bool) -> list[WeightMap]:
        def matrix(name: str, shape: tuple[int, int], *, rows: slice = WHOLE, columns: slice = WHOLE) -> WeightMap:
            return WeightMap(f"{module}.{name}.weight", shape, _EXPERTS, rows=rows, columns=columns, is_local=is_local)

        width = self.config.width
        return [
            matrix("gate_proj", (width, self.hidden_size), rows=local_width),
            matrix("up_proj", (width, self.hidden_size), rows=local_width),
            matrix("down_proj", (self.hidden_size, width), columns=local_width),
        ]
