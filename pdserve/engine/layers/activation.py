"""How a gated MLP combines the outputs of its gate and up projections."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Activation:
    """The names of the fields are hashed into the model's identity, so they cannot be renamed.

    | kind           | result                                                                                     |
    | silu           | gate * sigmoid(gate) * up                                                                  |
    | gelu_tanh      | GELU(gate) * up, with the GELU approximated by a tanh                                      |
    | clamped_swiglu | gate * sigmoid(alpha * gate) * (up + 1), after gate and the size of up are capped at limit |
    """

    kind: Literal["silu", "gelu_tanh", "clamped_swiglu"]
    alpha: float = 1.0
    limit: float = 0.0


SILU = Activation("silu")
GELU_TANH = Activation("gelu_tanh")


def clamped_swiglu(*, alpha: float, limit: float) -> Activation:
    return Activation("clamped_swiglu", alpha=alpha, limit=limit)
