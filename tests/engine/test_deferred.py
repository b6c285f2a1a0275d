import subprocess
import sys

import pytest

from pdserve.engine.backends.paddle.deferred import deferring


@pytest.fixture
def heavy(tmp_path, monkeypatch):
    (tmp_path / "heavy").mkdir()
    (tmp_path / "heavy" / "__init__.py").write_text("WEIGHT = 3")
    (tmp_path / "heavy" / "part.py").write_text("WEIGHT = 1")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in ("heavy", "heavy.part"):
        sys.modules.pop(name, None)


def test_a_module_loads_when_it_is_first_used(heavy):
    with deferring("heavy", "heavy.part"):
        import heavy
        import heavy.part as part
    assert not {"heavy", "heavy.part"} & sys.modules.keys()
    assert (heavy.WEIGHT, part.WEIGHT) == (3, 1)


def test_a_module_that_is_needed_at_once_loads_and_stays(heavy):
    with deferring("heavy"):
        from heavy import WEIGHT
    assert WEIGHT == sys.modules["heavy"].WEIGHT == 3


def test_a_loaded_module_is_left_alone(heavy):
    import heavy

    with deferring("heavy"):
        assert sys.modules["heavy"] is heavy
    assert sys.modules["heavy"] is heavy


def test_paddle_loads_quietly_and_without_its_tools_for_downloads_and_builds():
    code = "import sys, pdserve.engine.backends.paddle.library; print({'httpx', 'setuptools'} & sys.modules.keys())"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("set()\n", "")
