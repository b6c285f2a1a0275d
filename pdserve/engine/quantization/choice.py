"""Decides how a model's weights are quantized, from its config files and --quantization."""

import logging
from dataclasses import dataclass
from typing import Any

from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.common.hub.multimodal import flatten_config
from pdserve.common.identity import identify
from pdserve.common.settings import EngineSettings
from pdserve.engine.models.options import Options
from pdserve.engine.quantization.formats import FORMATS, Format
from pdserve.engine.quantization.mxfp4 import MXFP4
from pdserve.engine.quantization.schemes import ALIASES, SCHEMES

log = logging.getLogger(__name__)

_FORMAT_BY_METHOD = {method: format_type for format_type in FORMATS for method in format_type.methods}


@dataclass(frozen=True)
class Quantization:
    scheme: str | None = None  # quantizes the matrices that are read as floats
    format: Format | None = None  # reads the matrices that are stored quantized

    def announce(self) -> None:
        if self.format:
            log.info("the checkpoint is quantized (%s, like %s)", self.format.methods[0], self.format.scheme)
        elif self.scheme:
            log.info("quantizing the weights to %s as they load", self.scheme)

    def identify(self, weights: str) -> str:
        """Adds the quantization to the hash of the weights' files.

        The same files give different weights under another scheme, or if their config has them read differently.
        """
        if self.format:
            format_identity = identify(f"{self.format.methods[0]} format", self.format)
            return f"{weights}-{format_identity}"
        if self.scheme:
            return f"{weights}-{self.scheme}"
        return weights


def choose_quantization(files: ModelFiles, settings: EngineSettings) -> Quantization:
    flag = (settings.quantization or "none").lower()
    requested = None if flag == "none" else ALIASES.get(flag, flag)
    stored = _read_format(files)
    if stored and stored.scheme:
        if stored.scheme == MXFP4 and files.read_json("config.json").get("model_type") != "gpt_oss":
            raise UserError("config.json sets quant_method to mxfp4, which is supported only for gpt_oss")
        if requested and requested not in (*stored.methods, *stored.aliases):
            raise UserError(
                f"--quantization {flag} does not describe this checkpoint, which is quantized already "
                f"({stored.methods[0]}, like {stored.scheme}); leave the flag out"
            )
        if settings.load_format == "dummy":
            return Quantization(scheme=stored.scheme)
        return Quantization(format=stored)
    if requested in SCHEMES:
        return Quantization(scheme=requested)
    # A checkpoint that quantizes only its KV cache has a format but no scheme, and the flag may name that format.
    if not requested or (stored and requested in stored.methods):
        return Quantization()
    names_a_format = requested.removesuffix("_marlin") in _FORMAT_BY_METHOD
    cause = "is a format of ready-made checkpoints, and this one is not" if names_a_format else "is not supported"
    raise UserError(f"--quantization {flag} {cause}; these quantize weights as they load: {', '.join(SCHEMES)}")


def _read_format(files: ModelFiles) -> Format | None:
    config = Options(flatten_config(files.read_json("config.json")))
    # Early checkpoints from compressed-tensors use the second key.
    for key in ("quantization_config", "compression_config"):
        if config.optional(key, dict[str, Any]):
            return _parse_format(config.within(key))
    modelopt_config = files.read_json("hf_quant_config.json", required=False)
    if modelopt_config:
        return _FORMAT_BY_METHOD["modelopt"].parse(Options(modelopt_config, "hf_quant_config.json"))
    return None


def _parse_format(options: Options) -> Format:
    method = options.optional("quant_method", str)
    if method is None and options.within("producer").optional("name", str) == "modelopt":
        method = "modelopt"
    if method is None:
        # FastDeploy's own checkpoints name their scheme under this key. None is supported, and the error says so.
        options.require({"quantization": ()})
    format_type = _FORMAT_BY_METHOD.get(options.read("quant_method", str, method).lower())
    if format_type is None:
        supported = ", ".join(known.methods[0] for known in FORMATS)
        options.refuse("quant_method", f"; these are: {supported}")
    return format_type.parse(options)
