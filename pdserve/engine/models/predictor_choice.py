"""Whether a model's layer for multi-token prediction runs, and where its weights are."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pdserve.common.hub.download import PREDICTOR_FOLDER, ModelFiles
from pdserve.common.settings import EngineSettings
from pdserve.engine.models.checkpoint import Source
from pdserve.engine.models.config import ModelSpec
from pdserve.engine.models.families import FAMILIES
from pdserve.engine.speculation.config import read_speculation
from pdserve.engine.speculation.keys import refusal
from pdserve.engine.speculation.mtp import Mtp


def choose_predictor(config: ModelSpec, settings: EngineSettings) -> ModelSpec:
    if not isinstance(read_speculation(settings.speculative_config), Mtp):
        return config
    if config.predictor is None:
        kinds = " and ".join(family.model_type for family in FAMILIES if family.predictor)
        raise refusal(
            f"mtp needs a layer for multi-token prediction, and this model has none: only {kinds} do, unless their "
            "num_nextn_predict_layers is 0. The method ngram works with any model"
        )
    return replace(config, predicts=True)


def needs_predictor_folder(files: ModelFiles, config: ModelSpec, settings: EngineSettings) -> bool:
    """Whether the layer may have to come from the checkpoint's folder for it. This needs no weights at hand."""
    speculation = read_speculation(settings.speculative_config)
    if not isinstance(speculation, Mtp):
        return False
    if speculation.model:
        if Path(speculation.model) == Path(PREDICTOR_FOLDER):
            return True
        _given_folder(speculation.model, files)
        return False
    sign = _sign_of_predictor(config).removeprefix("model")  # Paddle's layout has another first word.
    return not any(name.endswith(sign) for name in files.weight_index())


def find_predictor(
    files: ModelFiles,
    own: Source,
    open_source: Callable[[ModelFiles], Source],
    config: ModelSpec,
    settings: EngineSettings,
) -> Source:
    """The model's `own` source, or that of a folder for the layer alone, as FastDeploy has it for ERNIE."""
    speculation = read_speculation(settings.speculative_config)
    assert isinstance(speculation, Mtp)
    if settings.load_format == "dummy":
        return own
    sign = _sign_of_predictor(config)
    folder = files.folder
    if speculation.model:
        folder = _given_folder(speculation.model, files)
    elif sign not in own and (folder / PREDICTOR_FOLDER).is_dir():
        folder /= PREDICTOR_FOLDER
    source = own if folder.samefile(files.folder) else open_source(ModelFiles(folder, ""))
    if sign not in source:
        raise refusal(
            f"mtp needs a layer for multi-token prediction, and {folder} has no tensor {sign}. "
            "If the layer has a folder of its own, give that as the key model"
        )
    return source


def _sign_of_predictor(config: ModelSpec) -> str:
    """The name of a tensor that only the layer has."""
    assert config.predictor
    return f"{config.predictor.token_norm.format(config.num_layers)}.weight"


def _given_folder(name: str, files: ModelFiles) -> Path:
    for path in (Path(name).expanduser(), files.folder / name):
        if path.is_dir():
            return path
    raise refusal(f"the model {name!r} is not a folder. Without that key, mtp uses the checkpoint's own layer")
