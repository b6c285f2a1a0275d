"""The operations that a backend provides, against which every layer's forward pass is written once."""

from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from pdserve.engine.layers.activation import SILU, Activation

# A backend's own tensor type.
Tensor = Any
# A backend's own forms of a linear layer, of a router, of a router's choices and of a layer's experts.
Linear = Any
Router = Any
Routes = Any
Experts = Any


@dataclass(frozen=True, slots=True)
class ExpertEpilogue:
    """What a layer's experts apply to the results of their matrices."""

    activation: Activation = SILU
    gate_up_bias: Tensor | None = None  # [expert, 2 * width], with the gate's half first
    down_bias: Tensor | None = None  # [expert, hidden]


PLAIN_EXPERTS = ExpertEpilogue()


class Collectives(Protocol):
    """Joins the results of a node's ranks. All ranks make the same calls in the same order, and get the same bits."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """Returns the sum over the ranks. It may overwrite `x`."""

    def all_gather(self, x: Tensor) -> Tensor:
        """Turns [row, width] into [row, rank * width], in the order of the ranks."""


class RowOps(Protocol):
    """Moves the rows of matrices in the model's dtype. No operation waits for the device."""

    def upload(self, array: NDArray[Any]) -> Tensor:
        """Returns a copy on the device, of the same type."""

    def empty(self, num_rows: int, width: int) -> Tensor: ...

    def take_rows(self, matrix: Tensor, rows: Tensor) -> Tensor: ...

    def put_rows(self, matrix: Tensor, rows: Tensor, values: Tensor) -> None: ...


@dataclass(frozen=True, slots=True)
class ModalityRows:
    """The rows of a hidden state that take a model's text experts, and those that take its vision experts."""

    ops: RowOps
    text: Tensor | None  # None if there are none.
    vision: Tensor


# The key is a hidden state's number of rows: the step's tokens or, in the last layer, those that `sampled_rows` keeps.
# A hidden state that has only text has no entry.
Modalities = dict[int, ModalityRows]


class Ops(Protocol):
    """The operations of one step. They know the step's tokens, positions and blocks."""

    @property
    def collectives(self) -> Collectives | None:
        """None if this process has the whole model."""

    @property
    def modalities(self) -> Modalities:
        """This is empty unless the model has vision experts and the step has tokens for them."""

    def embed(self, table: Tensor) -> Tensor:
        """Returns the embeddings of the step's tokens, as [token, hidden]."""

    def add_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the RMS norm of x + residual, and that sum. It may overwrite both inputs."""

    def linear(self, x: Tensor, linear: Linear, *, gated: bool = False, activation: Activation = SILU) -> Tensor:
        """If `gated`, the first half of the outputs is the gate, which `activation` combines with the second half."""

    def linear_onto(self, x: Tensor, linear: Linear, residual: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns (output, residual), or (their sum, None) if it fuses the add. It may overwrite `residual`."""

    def norm_linear(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        linear: Linear,
        *,
        gated: bool = False,
        activation: Activation = SILU,
    ) -> tuple[Tensor, Tensor]:
        """Does `add_norm`, and then applies `linear` to the norm."""

    def store(self, layer: int, projected: Tensor) -> Tensor:
        """Has a layer's mixer kernel write the step's tokens to the cache. Returns what `run_mixer` takes."""

    def run_mixer(self, layer: int, queries: Tensor) -> Tensor:
        """Has a layer's mixer kernel combine each token with those before it. Returns [token, width]."""

    def scale_by_gate(self, values: Tensor, x: Tensor, gate: Tensor) -> Tensor:
        """Multiplies each token's `values`, in place, by the sigmoid of its `x` times `gate`, which is [1, hidden]."""

    def route(self, x: Tensor, router: Router) -> Routes:
        """Chooses each token's experts and their weights."""

    def run_experts(self, x: Tensor, routes: Routes, experts: Experts, shared: Tensor | None) -> Tensor:
        """Returns the weighted sum of the outputs of each token's experts on this rank, plus `shared`."""

    def sampled_rows(self, x: Tensor) -> Tensor:
        """Takes [token, width], and keeps the rows whose hidden state is needed after the last layer."""


def row_parallel_linear(ops: Ops, x: Tensor, linear: Linear, residual: Tensor) -> tuple[Tensor, Tensor | None]:
    """Applies a layer whose inputs are divided among the ranks. The result is that of `Ops.linear_onto`."""
    if ops.collectives:
        # The residual must be added once, and not by every rank.
        return ops.collectives.all_reduce(ops.linear(x, linear)), residual
    return ops.linear_onto(x, linear, residual)


def project_output(
    ops: Ops, x: Tensor, linear: Linear, residual: Tensor, *, sampled_only: bool
) -> tuple[Tensor, Tensor | None]:
    """Ends a mixer's forward pass with its output projection. With `sampled_only`, it first drops the other rows."""
    if sampled_only:
        x = ops.sampled_rows(x)
        residual = ops.sampled_rows(residual)
    return row_parallel_linear(ops, x, linear, residual)
