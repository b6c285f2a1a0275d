"""Where the weights of the MTP layer may be. A node's own process imports this, so it must not bring in NumPy."""

from pathlib import Path

from pdserve.common.hub.download import PREDICTOR_FOLDER, ModelFiles
from pdserve.common.settings import EngineSettings
from pdserve.engine.speculation.config import read_speculation
from pdserve.engine.speculation.mtp import Mtp


def read_mtp(settings: EngineSettings) -> Mtp | None:
    speculation = read_speculation(settings.speculative_config)
    return speculation if isinstance(speculation, Mtp) else None


def possible_mtp_folders(files: ModelFiles, settings: EngineSettings) -> list[Path]:
    """Returns every existing folder, other than the model's own, in which `find_mtp_source` may look."""
    mtp = read_mtp(settings)
    if mtp is None:
        return []
    folders = meanings_of(mtp.model, files) if mtp.model else [files.folder / PREDICTOR_FOLDER]
    return [folder for folder in folders if folder.is_dir()]


def meanings_of(name: str, files: ModelFiles) -> list[Path]:
    """A given folder may be relative to the working directory or to the model's folder."""
    return [Path(name).expanduser(), files.folder / name]
