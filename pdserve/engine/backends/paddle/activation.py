"""The activations of gated MLPs in Paddle."""

from pdserve.engine.backends.paddle.library import paddle
from pdserve.engine.layers.activation import Activation
from pdserve.engine.layers.ops import Tensor


def activate(gate_up: Tensor, activation: Activation) -> Tensor:
    """Turns [token, 2 * width], with the gate's half first, into [token, width]."""
    if activation.kind == "silu":
        return paddle.nn.functional.swiglu(gate_up)
    gate, up = paddle.chunk(gate_up, 2, axis=-1)
    if activation.kind == "gelu_tanh":
        return paddle.nn.functional.gelu(gate, approximate=True) * up
    gate = gate.clip(max=activation.limit)
    up = up.clip(-activation.limit, activation.limit)
    return gate * paddle.nn.functional.sigmoid(gate * activation.alpha) * (up + 1)
