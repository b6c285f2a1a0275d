"""Notices weights that change on disk while they load.

Each rank reads its own parts, and rank 0 hashes the files in a pass of its own. A change in between would give a blend
of two models under the hash of one. Once loaded, weights are copies, and the files no longer matter.
"""

from pathlib import Path

from pdserve.common.errors import UserError
from pdserve.common.hub.download import PREDICTOR_FOLDER, ModelFiles
from pdserve.common.settings import EngineSettings
from pdserve.engine.speculation.config import read_speculation
from pdserve.engine.speculation.mtp import Mtp


class WeightsWatch:
    """To be made before the first rank starts, and checked once the last has loaded."""

    def __init__(self, files: ModelFiles, settings: EngineSettings) -> None:
        self._parts: list[ModelFiles] = []
        if settings.load_format != "dummy":
            self._parts = [files, *(ModelFiles(folder, "") for folder in _predictor_folders(files, settings))]
        self._stamps = self._read_stamps()

    def check(self) -> None:
        if changed := self._stamps ^ self._read_stamps():
            path, _ = min(changed)
            raise UserError(f"{path} changed while the weights were loading; start again once it is complete")

    def _read_stamps(self) -> set[tuple[Path, tuple[int, ...]]]:
        return {(path, _stamp(path)) for part in self._parts for path in part.weight_files()}


def _predictor_folders(files: ModelFiles, settings: EngineSettings) -> list[Path]:
    """Every place where `find_predictor` may look."""
    speculation = read_speculation(settings.speculative_config)
    if not isinstance(speculation, Mtp):
        return []
    if speculation.model:
        places = [Path(speculation.model).expanduser(), files.folder / speculation.model]
    else:
        places = [files.folder / PREDICTOR_FOLDER]
    return [place for place in places if place.is_dir()]


def _stamp(path: Path) -> tuple[int, ...]:
    """A copy can keep a file's size and time of modification, but no program can set its ctime."""
    try:
        status = path.stat()
    except OSError:  # The loader says what is wrong with it.
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
