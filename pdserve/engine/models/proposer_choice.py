"""Decides whether a model's layer for multi-token prediction (MTP) runs, and finds that layer's weights."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pdserve.common.hub.download import PREDICTOR_FOLDER, ModelFiles
from pdserve.common.settings import EngineSettings
from pdserve.engine.models.checkpoint import Source
from pdserve.engine.models.families import all_families
from pdserve.engine.models.mtp_folders import meanings_of, read_mtp
from pdserve.engine.models.proposer import ProposerSpec
from pdserve.engine.models.spec import ModelSpec
from pdserve.engine.speculation.base import refusal


def choose_proposer(spec: ModelSpec, settings: EngineSettings) -> ModelSpec:
    """Returns the spec with its proposer turned on, if the settings ask for MTP."""
    if read_mtp(settings) is None:
        return spec
    if spec.available_proposer is None:
        model_types = ", ".join(family.model_type for family in all_families() if family.make_proposer)
        raise refusal(
            f"mtp needs a layer for multi-token prediction, and this model has none: only {model_types} do, unless "
            "their config.json counts no such layer. The method ngram works with any model"
        )
    return replace(spec, proposer=spec.available_proposer)


def needs_mtp_folder(files: ModelFiles, spec: ModelSpec, settings: EngineSettings) -> bool:
    """Says whether the MTP layer may have to come from the checkpoint's folder for it. This reads no weights."""
    mtp = read_mtp(settings)
    if mtp is None or spec.proposer is None:
        return False
    if mtp.model:
        if Path(mtp.model) == Path(PREDICTOR_FOLDER):
            return True
        _find_given_folder(mtp.model, files)  # This refuses a folder that does not exist.
        return False
    # In Paddle's layout, names begin with another word than "model".
    suffix = _marker_tensor(spec.proposer).removeprefix("model")
    return not any(name.endswith(suffix) for name in files.weight_index())


def find_mtp_source(
    files: ModelFiles,
    model_source: Source,
    open_source: Callable[[ModelFiles], Source],
    proposer: ProposerSpec,
    settings: EngineSettings,
) -> Source:
    """Returns `model_source`, or the source of a folder for the MTP layer alone, as FastDeploy has for ERNIE."""
    mtp = read_mtp(settings)
    assert mtp
    if settings.load_format == "dummy":
        return model_source
    marker = _marker_tensor(proposer)
    folder = files.folder
    if mtp.model:
        folder = _find_given_folder(mtp.model, files)
    elif marker not in model_source and (folder / PREDICTOR_FOLDER).is_dir():
        folder /= PREDICTOR_FOLDER
    source = model_source if folder.samefile(files.folder) else open_source(ModelFiles(folder, ""))
    if marker not in source:
        raise refusal(
            f"mtp needs a layer for multi-token prediction, and {folder} has no tensor {marker}. "
            "If the layer has a folder of its own, give that as the key model"
        )
    return source


def _marker_tensor(proposer: ProposerSpec) -> str:
    """Returns the name of a tensor that only the MTP layer has."""
    return f"{proposer.token_norm}.weight"


def _find_given_folder(name: str, files: ModelFiles) -> Path:
    for path in meanings_of(name, files):
        if path.is_dir():
            return path
    raise refusal(f"the model {name!r} is not a folder. Without that key, mtp uses the checkpoint's own layer")
