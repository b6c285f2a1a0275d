"""Makes images and videos, and the files of models that take them."""

import io
import json
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageFont
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from pdserve.common.hub.download import FONT_FILE, ModelFiles
from pdserve.router.media.processor import MediaProcessor


def picture(height, width, seed=0):
    """Returns uint8 [height, width, 3]: gradients with noise and hard edges, so that each filter gives other values."""
    y, x = np.mgrid[:height, :width]
    noise = np.random.RandomState(seed).randint(0, 48, (height, width, 3))
    bands = np.stack([y * 200 // height, x * 200 // width, (x // 9 + y // 7 + seed) % 5 * 50], axis=-1)
    return (bands + noise).astype(np.uint8)


def image_file(image, file_format="PNG", **options):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def video_file(frames, fps=10, *, container="mp4", codec="libx264rgb", times_ms=None, edit=None, mux=None, **options):
    """The default codec is lossless. `edit` may change the stream before anything is written."""
    file = io.BytesIO()
    with av.open(file, "w", format=container, options=mux) as output:
        is_lossless = codec == "libx264rgb"
        options = {"qp": "0", "preset": "ultrafast", **options} if is_lossless else options
        stream = output.add_stream(codec, rate=Fraction(fps), options=options)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = {"libx264rgb": "rgb24", "gif": "rgb8", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
        if times_ms:
            stream.codec_context.time_base = Fraction(1, 1000)
        if edit:
            edit(stream)
        for number, array in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(array, format="rgb24")
            frame.pts = times_ms[number] if times_ms else number
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def as_array(pixels):
    return np.frombuffer(pixels.data, np.uint8).reshape(pixels.frames, pixels.height, pixels.width, 3)


_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_ERNIE_TOKENS = {
    f"{kind}{part}_token": f"<|{kind.upper()}_{word}|>"
    for kind in ("image", "video")
    for part, word in (("", "PLACEHOLDER"), ("_start", "START"), ("_end", "END"))
}
_TILE_TOKENS = {
    "image_token": "<image>",
    "fake_image_token": "<fake_token_around_image>",
    "global_image_token": "<global-img>",
    "end_of_utterance_token": "<end_of_utterance>",
}
_SPECIAL_TOKENS = {"qwen": _QWEN_TOKENS, "erni": _ERNIE_TOKENS, "padd": _ERNIE_TOKENS, "idef": _TILE_TOKENS}


def write_media_model(folder, model_type, *, config=None, image=None, video=None, processor=None):
    """Writes all that preprocessing needs. The other arguments are the contents of the four configs."""
    folder = Path(folder)
    # These merges cross the borders between a prompt's text and a layout's.
    merges = [(":", "<"), ("Ġ", "<"), ("Ċ", "Ċ")]
    words = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(models.BPE({word: token for token, word in enumerate(words)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = _SPECIAL_TOKENS[model_type[:4]]
    tokenizer.add_special_tokens([*special.values(), "<row_1_col_1>", "<row_1_col_2>", "<row_2_col_1>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    token_ids = {f"{name}_id": tokenizer.token_to_id(text) for name, text in special.items()}
    files = {
        "config.json": {"model_type": model_type, "vision_config": {}, **token_ids, **(config or {})},
        "tokenizer_config.json": {"tokenizer_class": "TokenizersBackend", "extra_special_tokens": special},
        "preprocessor_config.json": image or {},
        "video_preprocessor_config.json": video,
        "processor_config.json": processor,
    }
    for name, content in files.items():
        if content is not None:
            (folder / name).write_text(json.dumps(content))
    if model_type.startswith("ernie"):
        (folder / FONT_FILE).write_bytes(ImageFont.load_default(10).font_bytes)
    return folder


def load_processor(folder, defaults=None):
    files = ModelFiles(folder, revision="")
    tokenizer = Tokenizer.from_str(files.read_tokenizer())
    return MediaProcessor.load(files, tokenizer, defaults), tokenizer
