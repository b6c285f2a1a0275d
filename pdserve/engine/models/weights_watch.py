"""Notices weights that change on disk while they load.

Each rank reads its own parts, and rank 0 hashes the files in a separate pass. A change in between would give a blend of
two models under the hash of one. Loaded weights are copies, so after the load the files no longer matter.
"""

from pathlib import Path

from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.common.settings import EngineSettings
from pdserve.engine.models.mtp_folders import possible_mtp_folders


class WeightsWatch:
    """Make it before the first rank starts, and check it once the last rank has loaded."""

    def __init__(self, files: ModelFiles, settings: EngineSettings) -> None:
        self._folders: list[ModelFiles] = []
        if settings.load_format != "dummy":
            self._folders = [files, *(ModelFiles(folder, "") for folder in possible_mtp_folders(files, settings))]
        self._stamps = self._read_stamps()

    def check(self) -> None:
        changed = self._stamps ^ self._read_stamps()
        if changed:
            path, _ = min(changed)
            raise UserError(f"{path} changed while the weights were loading; start again once it is complete")

    def _read_stamps(self) -> set[tuple[Path, tuple[int, ...]]]:
        return {(path, _stamp(path)) for folder in self._folders for path in folder.weight_files()}


def _stamp(path: Path) -> tuple[int, ...]:
    """A copy can keep a file's size and mtime, but no program can set its ctime."""
    try:
        status = path.stat()
    except OSError:
        return ()  # The loader will say what is wrong with the file.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
