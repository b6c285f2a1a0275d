"""Makes a virtual environment and installs this checkout into it. It does nothing when that is up to date.

install.py VENV --dev                 with the test tools, at the versions in constraints.txt
install.py VENV --then-up [FLAG ...]  then runs `pdctl up`
"""

# An old Python must get as far as the version check in `main`, so annotations are not evaluated.
from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The `rdma` extra's own package would bring PyTorch, which the tests do without.
NIXL_FOR_TESTS = "nixl-cu12==1.5.1"
# PyPI's build of the `cuda` extra's PyTorch needs this major version of CUDA.
CUDA_MAJOR = 13


def has_nvidia_gpu() -> bool:
    if not shutil.which("nvidia-smi"):
        return False
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
    return "GPU" in listing.stdout


def wants_cuda_extra() -> bool:
    """The cuda extra takes gigabytes, so it is left out where the driver could not run it."""
    if not has_nvidia_gpu():
        return False
    sys.path.insert(0, str(ROOT))  # Nothing is installed yet, and this module needs only the standard library.
    from pdserve.engine.backends.cuda.driver import FIRST_DRIVERS, driver_cuda_version

    try:
        major, minor = driver_cuda_version()
    except OSError as error:
        problem = f"its CUDA library does not load ({error})"
    else:
        if major >= CUDA_MAJOR:
            return True
        problem = f"this one supports only CUDA {major}.{minor}"
    print(
        f"The cuda backend needs NVIDIA driver {FIRST_DRIVERS[CUDA_MAJOR]} or later, for CUDA {CUDA_MAJOR}, "
        f"and {problem}. The cuda extra is left out.",
        flush=True,
    )
    return False


def can_compile_kernels() -> bool:
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")
    has_nvcc = shutil.which("nvcc") is not None or (toolkit / "bin" / "nvcc").exists()
    return has_nvcc and shutil.which("c++") is not None


def requirements(python: Path, extras: list[str]) -> list[str]:
    """Returns what to install for `python`. Paddle is left out if another build, such as paddlepaddle-gpu, is there.

    Paddle's builds have different names and the same files, so pip would overwrite one with another.
    """
    import tomllib  # An old Python lacks it, and must get as far as the version check.

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted: list[str] = list(project["dependencies"])
    for extra in extras:
        wanted += project["optional-dependencies"][extra]
    list_packages = "from importlib.metadata import distributions; print(*(dist.name for dist in distributions()))"
    installed = subprocess.check_output([python, "-P", "-c", list_packages], text=True).replace("_", "-").split()
    if any(name.startswith("paddlepaddle-") for name in installed):
        return [requirement for requirement in wanted if not requirement.startswith("paddlepaddle")]
    return wanted


def has_pip(python: Path) -> bool:
    if not python.exists():
        return False
    return subprocess.run([python, "-m", "pip", "-V"], capture_output=True, check=False).returncode == 0


def install(venv: Path, extras: list[str]) -> None:
    python = venv / "bin" / "python"
    # The stamp file holds a hash of what the last install depended on, including the checkout's location.
    inputs = (ROOT / "pyproject.toml", ROOT / "constraints.txt")
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs) + bytes(ROOT)).hexdigest()
    stamp = venv / "-".join([".pdserve", *extras])
    if stamp.exists() and stamp.read_text() == digest:
        return
    print(f"Installing into {venv}{', with the cuda extra' if 'cuda' in extras else ''}...", flush=True)
    if not has_pip(python):
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    pip = [str(python), "-m", "pip", "install", "--disable-pip-version-check"]
    pinned = ["-c", str(ROOT / "constraints.txt")] if "dev" in extras else []
    subprocess.run([*pip, *pinned, *requirements(python, extras)], check=True)
    nixl = [NIXL_FOR_TESTS] if "dev" in extras else []
    subprocess.run([*pip, "--quiet", "--no-deps", "-e", str(ROOT), *nixl], check=True)
    stamp.write_text(digest)


def main() -> None:
    if not (3, 11) <= sys.version_info[:2] <= (3, 13):
        sys.exit(f"error: pdserve needs Python 3.11 to 3.13, not {sys.version.split()[0]}; try PYTHON=python3.12")
    venv = Path(sys.argv[1]).resolve()
    mode = sys.argv[2]
    extras = ["video"]
    if wants_cuda_extra():
        extras.append("cuda")
    if mode == "--dev":
        extras.append("dev")
    try:
        install(venv, extras)
    except subprocess.CalledProcessError:
        sys.exit("error: the installation failed; the cause is above")
    except KeyboardInterrupt:
        sys.exit("error: the installation was stopped; the same command goes on with it")
    if mode == "--then-up":
        if "cuda" in extras and not can_compile_kernels() and not os.environ.get("PDCTL_BACKEND"):
            print("The cuda backend needs g++ and the CUDA toolkit to compile its kernels; using paddle.", flush=True)
            os.environ["PDCTL_BACKEND"] = "paddle"
        os.execv(venv / "bin" / "pdctl", ["pdctl", "up", *sys.argv[3:]])


if __name__ == "__main__":
    main()
