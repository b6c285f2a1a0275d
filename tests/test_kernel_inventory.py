"""`make check-kernels` fails if a kernel that this finds was never launched."""

from scripts.install import ROOT
from scripts.kernel_check.inventory import find_kernels

HELPERS = """
import triton

@triton.jit
def store(out): ...

@triton.jit
def decode(words):
    return words
"""
LAUNCHED = """
import triton
from engine.helpers import store

@triton.jit(do_not_specialize=["count"])
def product(out, count):
    if count == 0:
        return
    store(out)
"""
NAMESAKE = """
from triton import jit

@jit
def store(out): ...
"""


def test_kernels_are_told_from_helpers_even_of_the_same_name(tmp_path):
    (tmp_path / "pyproject.toml").write_text('tool.hatch.build.targets.wheel.only-include = ["engine"]')
    (tmp_path / "engine").mkdir()
    for name, source in {"helpers": HELPERS, "launched": LAUNCHED, "namesake": NAMESAKE}.items():
        (tmp_path / "engine" / f"{name}.py").write_text(source)
    assert find_kernels(tmp_path) == {"engine.launched.product", "engine.namesake.store"}


def test_kernels_are_found_in_every_package():
    kernels = find_kernels(ROOT)
    assert {
        "kvtransfer.cuda.gather._gather",
        "pdserve.engine.backends.cuda.quantized.gemm._packed_experts",
    } <= kernels
    assert "pdserve.engine.backends.cuda.overlap.await_inputs" not in kernels
