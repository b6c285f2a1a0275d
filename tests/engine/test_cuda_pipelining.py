"""The choice of pipeline stages, which needs no GPU. `make check-kernels` tries it with the real compiler."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdserve.common.errors import UserError
from pdserve.engine.backends.cuda.pipelining import fit_stages, launch_pipelined

H100_BYTES = 232_448
L40S_BYTES = 101_376


@given(
    wanted=st.integers(1, 8),
    buffer_bytes=st.integers(1, 65_536),
    other_bytes=st.integers(0, 32_768),
    unbuffered_stages=st.integers(0, 1),
    limit_bytes=st.integers(L40S_BYTES, H100_BYTES),
)
def test_a_kernel_gets_the_most_stages_that_fit(wanted, buffer_bytes, other_bytes, unbuffered_stages, limit_bytes):
    def bytes_needed(stages):
        return (stages - unbuffered_stages) * buffer_bytes + other_bytes

    fitting = [stages for stages in range(1, wanted + 1) if bytes_needed(stages) <= limit_bytes]
    assert fit_stages(wanted, limit_bytes, bytes_needed) == max(fitting)


def test_a_kernel_that_cannot_fit_is_refused_with_both_sizes():
    with pytest.raises(UserError, match="needs 119,808 bytes of shared memory, and this GPU has 101,376"):
        fit_stages(3, L40S_BYTES, lambda stages: 119_808)


class Kernel:
    """Takes a tensor, a count and a constant. Each stage holds as many of the tensor's elements as the constant."""

    params = tuple(SimpleNamespace(name=name, is_constexpr=name == "tile") for name in ("x", "count", "tile"))

    def __init__(self):
        self.compiled = []
        self.launched = []

    def warmup(self, x, count, tile, *, grid, num_stages):
        self.compiled.append(num_stages)
        return SimpleNamespace(metadata=SimpleNamespace(shared=num_stages * tile * x.itemsize))

    def __getitem__(self, grid):
        return lambda x, count, tile, *, num_stages: self.launched.append(num_stages)

    def launch(self, limit_bytes, dtype=np.float16, count=1, tile=16_384):
        x = np.empty(count, dtype)
        launch_pipelined(self, grid=(count,), stages=6, limit_bytes=limit_bytes, x=x, count=count, tile=tile)


@pytest.mark.parametrize(
    ("limit_bytes", "compiled", "stages"), [(H100_BYTES, [6], 6), (L40S_BYTES, [6, 4, 3], 3), (None, [], 6)]
)
def test_the_compiler_is_asked_only_for_the_first_step_of_any_size(limit_bytes, compiled, stages):
    kernel = Kernel()
    for count in (1, 2, 300):
        kernel.launch(limit_bytes, count=count)
    assert kernel.compiled == compiled
    assert kernel.launched == [stages] * 3


def test_other_types_and_constants_get_stages_of_their_own():
    kernel = Kernel()
    kernel.launch(L40S_BYTES, dtype=np.int8)
    kernel.launch(L40S_BYTES)
    kernel.launch(L40S_BYTES, tile=32_768)
    assert kernel.launched == [6, 3, 1]
