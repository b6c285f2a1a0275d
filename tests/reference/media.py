"""A prompt with two images and a video, and what transformers makes of those files with each multimodal checkpoint."""

import io
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import jinja2
import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from pdserve.common.hub.download import ModelFiles
from pdserve.router.media.processor import MediaProcessor
from tests.reference.families import FILE_BY_CHECKPOINT

MULTIMODAL = [
    name
    for name, file in FILE_BY_CHECKPOINT.items()
    if hasattr(file, "write_media_files") and "vision_config" in file.CONFIGS[name]
]


@dataclass(frozen=True)
class Recorded:
    tokens: list[int]  # With the media's tokens in place.
    positions: list[int]
    logits: np.ndarray  # In FP32, after each of `positions`.
    bf16_error: float


def record_path(name):
    return Path(FILE_BY_CHECKPOINT[name].__file__).with_suffix(".media.npz")


def recorded(name):
    with np.load(record_path(name)) as record:
        return Recorded(
            tokens=record[f"{name}.tokens"].tolist(),
            positions=record[f"{name}.positions"].tolist(),
            logits=record[name],
            bf16_error=float(record[f"{name}.bf16_error"]),
        )


def _draw(seed, *shape):
    """Returns squares of random colours, whose detail survives being made smaller."""
    colours = np.random.RandomState(seed).randint(0, 256, (*shape, 3), np.uint8)
    return colours.repeat(3, axis=-2).repeat(3, axis=-3)


def image_file(seed, *, height, width):
    file = io.BytesIO()
    Image.fromarray(_draw(seed, height, width)[:height, :width]).save(file, "PNG")
    return file.getvalue()


def video_file(seed, *, frames, height, width):
    """It has 2 frames a second, and is lossless, so it does not depend on the codec's version."""
    import av  # It is an extra, which the tests of images do without.

    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264rgb", 2, {"qp": "0"}, height=height, width=width, pix_fmt="rgb24")
        for frame in _draw(seed, frames, height, width)[:, :height, :width]:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


@cache
def media_files(*, has_video):
    """The first image is made smaller. Neither is a whole number of Qwen2.5-VL's windows."""
    wide = ("image", image_file(1, height=57, width=101))
    tall = ("image", image_file(2, height=43, width=30))
    video = ("video", video_file(3, frames=6, height=24, width=32))
    return [wide, video, tall] if has_video else [wide, tall]


def messages(files):
    parts = [{"type": "text", "text": "t10 t11 t12"}]
    for number, (kind, _) in enumerate(files):
        parts += [{"type": kind}, {"type": "text", "text": f"t2{number} t3{number}"}]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "t40 t41 t42 t43 t44"}]}]


def process(folder):
    """Returns the prompt's tokens, and a span and pixels for each item, as a router makes them of the files."""
    files = ModelFiles(folder, "")
    tokenizer = Tokenizer.from_str(files.read_tokenizer())
    processor = MediaProcessor.load(files, tokenizer)
    media = media_files(has_video="video" in processor.kinds)
    text = jinja2.Template(files.read_json("tokenizer_config.json")["chat_template"]).render(messages=messages(media))
    return processor.process(tokenizer.encode(text).ids, media)
