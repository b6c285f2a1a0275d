"""The decoder, written once against the few operations that a backend provides."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from pdserve.engine.models.shard import Group

# A backend's own tensor, and its own forms of a linear layer, a router, its choices and a layer's experts.
Tensor = Any
Linear = Any
Router = Any
Routes = Any
Experts = Any


@dataclass(frozen=True, slots=True)
class Mlp:
    gate_up: Linear
    down: Linear


@dataclass(frozen=True, slots=True)
class MoE:
    router: Router
    experts: Experts
    shared: Mlp | None


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    q_norm: Tensor | None
    k_norm: Tensor | None
    out: Linear
    mlp_norm: Tensor
    mlp: Mlp | MoE
    kv_scales: tuple[float, float] = (1.0, 1.0)  # what keys and values are divided by, if the pool is FP8


@dataclass(frozen=True, slots=True)
class MTPLayer:
    """The layer for multi-token prediction, which `predictor.py` runs. Its input is the sum of the two products."""

    token_norm: Tensor
    from_token: Linear
    hidden_norm: Tensor
    from_hidden: Linear
    layer: Layer
    final_norm: Tensor


class Ops(Protocol):
    """The operations of one step. They know its tokens, positions and blocks."""

    def embed(self, table: Tensor) -> Tensor:
        """-> [token, hidden]"""

    def add_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
        """-> the RMS norm of x + residual, and that sum. It may overwrite both."""

    def linear(self, x: Tensor, linear: Linear, *, gated: bool = False) -> Tensor:
        """If `gated`, the result is the SiLU of the outputs' first half times their second."""

    def linear_onto(self, x: Tensor, linear: Linear, residual: Tensor) -> tuple[Tensor, Tensor | None]:
        """-> the product and `residual`, or else their sum and None. It may overwrite `residual`."""

    def norm_linear(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, linear: Linear, *, gated: bool = False
    ) -> tuple[Tensor, Tensor]:
        """`add_norm`, with `linear` applied to the norm."""

    def rope_and_store(self, qkv: Tensor, layer: Layer, index: int) -> Tensor:
        """Normalizes and rotates q and k, and writes k and v into the pool. -> q"""

    def attend(self, q: Tensor, index: int) -> Tensor:
        """-> [token, head * dim]"""

    def route(self, x: Tensor, router: Router) -> Routes:
        """Chooses each token's experts and their weights."""

    def mix(self, x: Tensor, routes: Routes, experts: Experts, shared: Tensor | None) -> Tensor:
        """-> the weighted sum of what each token's experts on this rank make of it, plus `shared`"""

    def sampled_rows(self, x: Tensor) -> Tensor:
        """[token, width] -> [sample, width]"""


@dataclass(frozen=True, slots=True)
class Decoder:
    embedding: Tensor
    layers: list[Layer]
    final_norm: Tensor
    head: Linear
    group: Group[Tensor] | None = None  # None if this is the whole model
    split_head: bool = False  # whether `head` has only this rank's part of the vocabulary
    predictor: MTPLayer | None = None

    @property
    def kv_scales(self) -> list[tuple[float, float]]:
        """For each layer of the pool."""
        return [layer.kv_scales for layer in (*self.layers, *([self.predictor.layer] if self.predictor else []))]

    def forward(self, ops: Ops, *, sample: bool) -> Tensor | None:
        """Fills in the step's KV. If `sample`, returns what `logits` takes: [sample, hidden]."""
        x = ops.embed(self.embedding)
        residual = None
        for index, layer in enumerate(self.layers):
            last = index == len(self.layers) - 1
            qkv, residual = ops.norm_linear(x, residual, layer.attention_norm, layer.qkv)
            q = ops.rope_and_store(qkv, layer, index)
            if last and not sample:
                return None
            x = ops.attend(q, index)
            if last:  # All KV is written, so only the rows that are sampled matter from here on.
                x = ops.sampled_rows(x)
                residual = ops.sampled_rows(residual)
            x, residual = self.after_attention(ops, x, residual, layer)
        return ops.add_norm(x, residual, self.final_norm)[0]

    def after_attention(self, ops: Ops, x: Tensor, residual: Tensor, layer: Layer) -> tuple[Tensor, Tensor | None]:
        """The rest of a layer, whose result is the sum of the two."""
        x, residual = self._project(ops, x, layer.out, residual)
        if isinstance(mlp := layer.mlp, Mlp):
            x, residual = ops.norm_linear(x, residual, layer.mlp_norm, mlp.gate_up, gated=True)
            return self._project(ops, x, mlp.down, residual)
        x, residual = ops.add_norm(x, residual, layer.mlp_norm)
        shared = ops.linear(ops.linear(x, mlp.shared.gate_up, gated=True), mlp.shared.down) if mlp.shared else None
        x = ops.mix(x, ops.route(x, mlp.router), mlp.experts, shared)
        return self.group.all_reduce(x) if self.group else x, residual

    def logits(self, hidden: Tensor, linear: Callable[[Tensor, Linear], Tensor]) -> Tensor:
        """[sample, hidden] -> [sample, vocabulary], on every rank."""
        logits = linear(hidden, self.head)
        return self.group.all_gather(logits) if self.group and self.split_head else logits

    def _project(self, ops: Ops, x: Tensor, linear: Linear, residual: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.group:  # The residual is to be added once, and not by each rank.
            return self.group.all_reduce(ops.linear(x, linear)), residual
        return ops.linear_onto(x, linear, residual)
