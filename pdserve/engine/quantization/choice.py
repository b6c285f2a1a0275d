"""Decides how a model's weights are quantized, from its config files and --quantization."""

import logging
from dataclasses import dataclass
from typing import Any

from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.common.identity import identify
from pdserve.common.settings import EngineSettings
from pdserve.engine.models.options import Options
from pdserve.engine.quantization.formats import FORMATS
from pdserve.engine.quantization.formats.base import Format
from pdserve.engine.quantization.schemes import ALIASES, SCHEMES

log = logging.getLogger(__name__)

_METHODS = {method: known for known in FORMATS for method in known.methods}


@dataclass(frozen=True)
class Quantization:
    scheme: str | None = None  # for the matrices that are read as floats
    format: Format | None = None

    def announce(self) -> None:
        if self.format:
            log.info("the checkpoint is quantized (%s, like %s)", self.format.methods[0], self.format.scheme)
        elif self.scheme:
            log.info("quantizing the weights to %s as they load", self.scheme)

    def identify(self, weights: str) -> str:
        """The same files are other weights under another scheme, or if their config has them read another way."""
        how = identify(f"{self.format.methods[0]} format", self.format) if self.format else self.scheme
        return f"{weights}-{how}" if how else weights


def choose_quantization(files: ModelFiles, settings: EngineSettings) -> Quantization:
    asked = (settings.quantization or "none").lower()
    wanted = None if asked == "none" else ALIASES.get(asked, asked)
    stored = _read_format(files)
    if stored and stored.scheme:
        if wanted and wanted not in (*stored.methods, *stored.names):
            raise UserError(
                f"--quantization {asked} does not describe this checkpoint, which is quantized already "
                f"({stored.methods[0]}, like {stored.scheme}); leave the flag out"
            )
        return Quantization(stored.scheme) if settings.load_format == "dummy" else Quantization(format=stored)
    if wanted and wanted not in SCHEMES and not (stored and wanted in stored.methods):
        ready_made = wanted in _METHODS or wanted.removesuffix("_marlin") in _METHODS
        cause = "is a format of ready-made checkpoints, and this one is not" if ready_made else "is not supported"
        raise UserError(f"--quantization {asked} {cause}; these quantize weights as they load: {', '.join(SCHEMES)}")
    return Quantization(wanted if wanted in SCHEMES else None)


def _read_format(files: ModelFiles) -> Format | None:
    config = Options(files.read_json("config.json"))
    # The second is what compressed-tensors called it at first.
    for key in ("quantization_config", "compression_config"):
        if config.optional(key, dict[str, Any]):
            return _parse(config.within(key))
    if raw := files.read_json("hf_quant_config.json", required=False):
        return _METHODS["modelopt"].parse(Options(raw, "hf_quant_config.json"))
    return None


def _parse(options: Options) -> Format:
    method = options.optional("quant_method", str)
    if method is None and options.within("producer").optional("name", str) == "modelopt":
        method = "modelopt"
    if method is None:  # FastDeploy's own checkpoints name their scheme here.
        options.require({"quantization": ()})
    if not (known := _METHODS.get(options.read("quant_method", str, method).lower())):
        options.refuse("quant_method", f"; these are: {', '.join(known.methods[0] for known in FORMATS)}")
    return known.parse(options)
