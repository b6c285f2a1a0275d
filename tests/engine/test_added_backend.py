"""An installed package can add a backend, which `--backend` then names."""

import pytest

from pdserve.common.errors import UserError
from pdserve.common.settings import EngineSettings
from tests.support.backends import open_backend
from tests.support.plugins import install_plugin

SOURCE = """
from pdserve.engine.backends.sim import SimBackend

class Added(SimBackend):
    name = "added"
"""


def test_a_backend_can_be_chosen_once_its_package_is_installed(tiny_model, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="--backend must be one of auto, paddle, cuda, sim, not 'added'"):
        EngineSettings(backend="added")
    entry_points = {"pdserve.backends": {"added": "Added"}}
    install_plugin(tmp_path, monkeypatch, name="added_backend", source=SOURCE, entry_points=entry_points)
    assert open_backend(tiny_model, {"backend": "added"}).name == "added"
