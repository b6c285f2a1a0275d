import subprocess
import sys

from scripts.install import requirements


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
