"""A model with its weights loaded, which runs on any backend's operations."""

from collections.abc import Callable
from dataclasses import dataclass

from pdserve.engine.layers.layer import Layer
from pdserve.engine.layers.ops import Collectives, Linear, Ops, Tensor
from pdserve.engine.models.proposer import MTPLayer
from pdserve.engine.models.vision import Encoder, MediaRows


@dataclass(frozen=True, slots=True)
class Decoder:
    embedding: Tensor
    embedding_scale: float
    layers: list[Layer]
    final_norm: Tensor
    head: Linear
    collectives: Collectives | None  # None if this process has the whole model.
    split_head: bool  # Whether `head` has only this rank's part of the vocabulary.
    proposer: MTPLayer | None
    encoder: Encoder | None

    @property
    def running_layers(self) -> list[Layer]:
        return [*self.layers, self.proposer.layer] if self.proposer else self.layers

    def forward(self, ops: Ops, *, sample: bool, media: MediaRows | None = None) -> Tensor | None:
        """Writes the step's tokens to the cache. If `sample`, it returns the hidden states that `logits` takes."""
        x = ops.embed(self.embedding)
        if self.embedding_scale != 1:
            x = x * self.embedding_scale
        if media:
            media.replace_embeddings(x)
        residual = None
        for layer in self.layers[:-1]:
            x, residual = layer.forward(ops, x, residual)
            if media:
                media.add_tap(layer.index, x)
        # Once the last layer has cached the tokens, only the rows that are sampled matter.
        last_layer = self.layers[-1]
        if not sample:
            last_layer.fill_cache(ops, x, residual)
            return None
        x, residual = last_layer.forward(ops, x, residual, sampled_only=True)
        hidden, _ = ops.add_norm(x, residual, self.final_norm)
        return hidden

    def logits(self, hidden: Tensor, linear: Callable[[Tensor, Linear], Tensor]) -> Tensor:
        """Turns [sample, hidden] into [sample, vocabulary] on every rank. `linear` is the backend's `Ops.linear`."""
        logits = linear(hidden, self.head)
        return self.collectives.all_gather(logits) if self.collectives and self.split_head else logits
