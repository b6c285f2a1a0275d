"""Multi-token prediction (MTP): one more layer, which guesses the token after next.

The layer's input at a position is the decoder's hidden state there and the next token. Its KV depends on those two
alone, so a step writes it for every token without attending, and attends only where a draft is wanted. For each
further draft, the layer's own output stands in for the decoder's hidden state.
"""

from dataclasses import dataclass

from pdserve.engine.layers.layer import HiddenState, Layer, LayerSpec
from pdserve.engine.layers.ops import Ops, Tensor
from pdserve.engine.layers.weights import WHOLE, LinearTarget, NormTarget, WeightMap, Weights, whole_tensor

_TOKEN_NORM = NormTarget("token_norm")
_HIDDEN_NORM = NormTarget("hidden_norm")
_TOKEN_PROJECTION = LinearTarget("token_projection", quantizable=False)
_HIDDEN_PROJECTION = LinearTarget("hidden_projection", quantizable=False)
FINAL_NORM = NormTarget("final_norm")


@dataclass(frozen=True)
class ProposerSpec:
    """The strings are the names of modules in the checkpoint."""

    layer: LayerSpec
    token_norm: str
    hidden_norm: str
    projection: str  # Its input is the outputs of those two norms, side by side.
    final_norm: str | None  # None if it shares the decoder's.

    def weights(self) -> list[WeightMap]:
        """Returns the tensors other than the layer's. Every rank has them in full.

        The projection is loaded as two halves, so that its two inputs need not be joined.
        """
        hidden = self.layer.hidden_size
        projection = f"{self.projection}.weight"
        shape = (hidden, 2 * hidden)
        maps = [
            whole_tensor(f"{self.token_norm}.weight", (hidden,), _TOKEN_NORM),
            WeightMap(projection, shape, _TOKEN_PROJECTION, rows=WHOLE, columns=slice(0, hidden)),
            whole_tensor(f"{self.hidden_norm}.weight", (hidden,), _HIDDEN_NORM),
            WeightMap(projection, shape, _HIDDEN_PROJECTION, rows=WHOLE, columns=slice(hidden, 2 * hidden)),
        ]
        if self.final_norm:
            maps.append(whole_tensor(f"{self.final_norm}.weight", (hidden,), FINAL_NORM))
        return maps


@dataclass(frozen=True, slots=True)
class MTPLayer:
    """A `ProposerSpec` with its weights loaded.

    Its methods take the result of `Decoder.forward` as `hidden`, and the embedding of the token after each of those
    rows as `next_embeddings`. Both are [token, hidden], and may be overwritten.
    """

    layer: Layer
    weights: Weights

    def fill_cache(self, ops: Ops, hidden: Tensor, next_embeddings: Tensor) -> None:
        x, residual = self._project(ops, hidden, next_embeddings)
        self.layer.fill_cache(ops, x, residual)

    def forward(self, ops: Ops, hidden: Tensor, next_embeddings: Tensor) -> Tensor:
        """Returns the hidden states from which `Decoder.logits` predicts the token after each next token."""
        x, residual = self._project(ops, hidden, next_embeddings)
        x, residual = self.layer.forward(ops, x, residual)
        normed, _ = ops.add_norm(x, residual, self.weights[FINAL_NORM.name])
        return normed

    def _project(self, ops: Ops, hidden: Tensor, next_embeddings: Tensor) -> HiddenState:
        weights = self.weights
        token_term, _ = ops.norm_linear(
            next_embeddings, None, weights[_TOKEN_NORM.name], weights[_TOKEN_PROJECTION.name]
        )
        hidden_term, _ = ops.norm_linear(hidden, None, weights[_HIDDEN_NORM.name], weights[_HIDDEN_PROJECTION.name])
        return token_term, hidden_term
