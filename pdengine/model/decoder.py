"""The decoder, written once against the few operations that a backend provides."""

from dataclasses import dataclass
from typing import Any, Protocol

# A backend's own tensor, and its own form of a linear layer.
Tensor = Any
Linear = Any


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    q_norm: Tensor | None
    k_norm: Tensor | None
    out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


class Ops(Protocol):
    """The operations of one step. They know its tokens, positions and blocks."""

    def embed(self, table: Tensor) -> Tensor:
        """-> [token, hidden]"""

    def add_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
        """-> the RMS norm of x + residual, and that sum. It may overwrite both."""

    def linear(self, x: Tensor, linear: Linear) -> Tensor: ...

    def rope_and_store(self, qkv: Tensor, layer: Layer, index: int) -> Tensor:
        """Normalizes and rotates q and k, and writes k and v into the pool. -> q"""

    def attend(self, q: Tensor, index: int) -> Tensor:
        """-> [token, head * dim]"""

    def silu_mul(self, gate_up: Tensor) -> Tensor: ...

    def sampled_rows(self, x: Tensor) -> Tensor:
        """[token, width] -> [sample, width]"""


@dataclass(frozen=True, slots=True)
class Decoder:
    embedding: Tensor
    layers: list[Layer]
    final_norm: Tensor
    head: Linear

    def forward(self, ops: Ops, *, sample: bool) -> Tensor | None:
        """Fills in the step's KV. If `sample`, returns what `head` turns into logits: [sample, hidden]."""
        x, residual = ops.embed(self.embedding), None
        for index, layer in enumerate(self.layers):
            last = index == len(self.layers) - 1
            x, residual = ops.add_norm(x, residual, layer.attention_norm)
            q = ops.rope_and_store(ops.linear(x, layer.qkv), layer, index)
            if last and not sample:
                return None
            x = ops.attend(q, index)
            if last:  # All KV is written, so only the rows that are sampled matter from here on.
                x, residual = ops.sampled_rows(x), ops.sampled_rows(residual)
            x, residual = ops.add_norm(ops.linear(x, layer.out), residual, layer.mlp_norm)
            x = ops.linear(ops.silu_mul(ops.linear(x, layer.gate_up)), layer.down)
        return ops.add_norm(x, residual, self.final_norm)[0]
