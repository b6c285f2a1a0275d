"""The check of the NVIDIA driver, against a stand-in for its library and for PyTorch's files."""

import ctypes
import sys
from types import SimpleNamespace

import pytest

from pdserve.common.errors import UserError
from pdserve.engine.backends.cuda.driver import check_driver


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def set_up(*, torch_version, built_for, driver_supports):
        (tmp_path / "torch").mkdir()
        (tmp_path / "torch" / "__init__.py").write_text("raise AssertionError('PyTorch was imported')")
        (tmp_path / "torch" / "version.py").write_text(f"__version__ = {torch_version!r}\ncuda = {built_for!r}")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "torch", raising=False)

        @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_int))
        def get_version(version):
            version[0] = driver_supports
            return 0

        monkeypatch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(cuDriverGetVersion=get_version))

    return set_up


def test_an_old_driver_is_refused_with_the_one_that_is_needed(machine):
    machine(torch_version="2.11.0+cu130", built_for="13.0", driver_supports=12080)
    with pytest.raises(UserError, match=r"too old: it supports CUDA 12\.8, .* for CUDA 13\.0\. Install driver 580 or"):
        check_driver()


@pytest.mark.parametrize(("built_for", "driver_supports"), [("13.0", 13000), ("12.8", 12040), ("12.8", 13010)])
def test_a_driver_of_the_same_major_version_or_a_later_one_is_accepted(machine, built_for, driver_supports):
    machine(torch_version="2.11.0", built_for=built_for, driver_supports=driver_supports)
    assert check_driver() is None


def test_a_pytorch_without_cuda_is_named(machine):
    machine(torch_version="2.11.0+cpu", built_for=None, driver_supports=13000)
    with pytest.raises(UserError, match=r"needs a CUDA build of PyTorch, and 2\.11\.0\+cpu is not one"):
        check_driver()
