import os
import subprocess
import sys
import zipfile

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

from pdserve.engine.backends.cuda import driver
from scripts import install
from scripts.install import ROOT, requirements


def test_paddle_is_installed_unless_another_build_of_it_is(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    python = tmp_path / "bin" / "python"
    fresh = requirements(python, ["cuda"])
    (paddle,) = [each for each in fresh if each.startswith("paddle")]
    assert any(each.startswith("flashinfer") for each in fresh)

    (site,) = tmp_path.glob("lib/*/site-packages")
    (site / "paddle").mkdir()
    (site / "paddle" / "__init__.py").touch()
    assert requirements(python, ["cuda"]) == fresh  # An interrupted install leaves such files.

    (info := site / "paddlepaddle_gpu-3.3.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: paddlepaddle_gpu\nVersion: 3.3.0\n")
    assert requirements(python, ["cuda"]) == [each for each in fresh if each != paddle]


def test_the_cuda_extra_and_the_image_admit_one_release_of_whatever_runs_kernels():
    listing = subprocess.check_output([sys.executable, "deploy/image/requirements.py", "cuda"], cwd=ROOT, text=True)
    versions = {each.name: str(each.specifier) for each in map(Requirement, listing.splitlines())}
    # A new release belongs here once the GPU tests and `make check-kernels` have passed with it.
    pinned = {
        "torch": "==2.11.0",
        "triton": "==3.6.0",
        "flashinfer-python": "==0.6.18.post1",
        "apache-tvm-ffi": "==0.1.16",
        "nvidia-cutlass-dsl": "==4.6.2",
        "nvidia-cudnn-frontend": "==1.31.0",
        "cuda-tile": "==1.9.0",
    }
    assert {name: versions.get(name) for name in pinned} == pinned
    dockerfile = (ROOT / "Dockerfile").read_text()
    assert "torch==" not in dockerfile
    assert dockerfile.count(f"=nvidia/cuda:{install.CUDA_MAJOR}.") == 2


@pytest.mark.parametrize(
    ("supported", "extras", "notice"),
    [
        ((13, 0), ["cuda", "dev"], None),
        ((12, 8), ["dev"], "needs NVIDIA driver 580 or later, for CUDA 13, and this one supports only CUDA 12.8"),
        (None, ["dev"], "its CUDA library does not load"),
    ],
)
def test_the_cuda_extra_is_installed_only_where_the_driver_can_run_it(monkeypatch, capsys, supported, extras, notice):
    def driver_cuda_version():
        if supported is None:
            raise OSError("libcuda.so.1: cannot open shared object file")
        return supported

    installed = []
    monkeypatch.setattr(driver, "driver_cuda_version", driver_cuda_version)
    monkeypatch.setattr(install, "has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(install, "install", lambda venv, extras: installed.extend(extras))
    monkeypatch.setattr(sys, "argv", ["install.py", "unused", "--dev"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    install.main()
    printed = capsys.readouterr().out
    assert installed == ["video", *extras]
    assert notice in printed if notice else not printed


def test_the_driver_can_be_asked_before_anything_is_installed():
    subprocess.run([sys.executable, "-S", "-c", "import pdserve.engine.backends.cuda.driver"], cwd=ROOT, check=True)


def test_a_wheel_has_two_import_names_and_the_code_behind_the_links(tmp_path):
    wheel = zipfile.ZipFile(next(WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])))
    top_level = {name.partition("/")[0] for name in wheel.namelist()}
    assert {name for name in top_level if not name.endswith(".dist-info")} == {"pdserve", "kvtransfer"}
    for linked in ("router/server.py", "prefill_node/lender.py", "decode_node/borrower.py"):
        assert wheel.read(f"pdserve/{linked}") == (ROOT / linked).read_bytes()


def test_a_users_own_modules_do_not_replace_ours(tmp_path):
    for name in ("router", "prefill_node", "decode_node", "pdctl"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('a module of the user was imported')")
    code = "import pdserve.cli.local.up, pdserve.router.server, pdserve.node.node"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | {"PYTHONPATH": "."}, check=True)
