"""Reads how a model's preprocessor scales the values of pixels. The router sends bytes, and the encoder scales them."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.engine.models.encoder import CHANNELS, EncoderSpec
from pdserve.engine.models.options import Options, Positive

_PROCESSOR_FILE = "processor_config.json"
_PER_CHANNEL = msgspec.Meta(min_length=CHANNELS, max_length=CHANNELS)


@dataclass(frozen=True)
class PixelScaling:
    """The encoder's input is a byte times its channel's factor, plus its channel's offset."""

    factors: tuple[float, ...]
    offsets: tuple[float, ...]


def read_pixel_scaling(files: ModelFiles, encoder: EncoderSpec) -> PixelScaling:
    scaling = _read_scaling(_find_options(files, "image_processor", "preprocessor_config.json"), encoder)
    video_options = _find_options(files, "video_processor", "video_preprocessor_config.json")
    if "image_mean" in video_options.raw and _read_scaling(video_options, encoder) != scaling:
        raise UserError(
            "the model's preprocessors give video another image_mean, image_std or rescale_factor than images, "
            "which is not supported"
        )
    return scaling


def _find_options(files: ModelFiles, key: str, own_file: str) -> Options:
    """transformers 5 saves each preprocessor under a key of one file. Earlier releases gave each a file."""
    processor = Options(files.read_json(_PROCESSOR_FILE, required=False), _PROCESSOR_FILE)
    if processor.optional(key, dict[str, Any]):
        return processor.within(key)
    return Options(files.read_json(own_file, required=False), own_file)


def _read_scaling(options: Options, encoder: EncoderSpec) -> PixelScaling:
    rescale = options.amount("rescale_factor", 1 / 255) if options.read("do_rescale", bool, True) else 1.0
    if not options.read("do_normalize", bool, True):
        return PixelScaling(factors=(rescale,) * CHANNELS, offsets=(0.0,) * CHANNELS)
    means = _read_channels(options, "image_mean", float, encoder.default_mean)
    stds = _read_channels(options, "image_std", Positive, encoder.default_std)
    return PixelScaling(
        factors=tuple(rescale / std for std in stds),
        offsets=tuple(-mean / std for mean, std in zip(means, stds, strict=True)),
    )


def _read_channels(options: Options, key: str, kind: Any, default: tuple[float, ...]) -> list[float]:
    values = options.read(key, kind | Annotated[list[kind], _PER_CHANNEL], default)
    return values if isinstance(values, list) else [values] * CHANNELS
