import subprocess
import sys

from scripts.install import requirements


def test_paddle_is_installed_only_where_no_build_of_it_is(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    python = tmp_path / "bin" / "python"
    fresh = requirements(python, ["cuda"])
    (paddle,) = [each for each in fresh if each.startswith("paddle")]
    assert any(each.startswith("flashinfer") for each in fresh)

    (site,) = tmp_path.glob("lib/*/site-packages")
    (site / "paddle").mkdir()
    (site / "paddle" / "__init__.py").touch()
    assert requirements(python, ["cuda"]) == [each for each in fresh if each != paddle]
