"""A tiny model that takes images and video, with chat templates of the shapes that real ones have."""

import base64
import io
import random

import av
from PIL import Image
from tokenizers import AddedToken

from tests.router.text.tiny_tokenizers import VOCAB_SIZE, byte_level_tokenizer, load_tiny_model

MEDIA_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
START, END, IMAGE, VIDEO = range(261, 265)
SIDE = 32  # The pixels on each side of a token.

_PARTS = (
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% elif part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}<|vision_start|><|video_pad|><|vision_end|>{% endif %}{% endfor %}"
)
_TEXTS = "{% for part in m.content %}{{ part.text }}{% endfor %}"


def template(content):
    calls = "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}{% endif %}"
    return "{{ bos_token }}{% for m in messages %}[{{ m.role }}]" + content + calls + "{% endfor %}[assistant]"


ANY_TURN = template("{% if m.content is string %}{{ m.content }}{% else %}" + _PARTS + "{% endif %}")
USER_ONLY = template(
    "{% if m.content is string %}{{ m.content }}{% elif m.role == 'user' %}"
    + _PARTS
    + "{% else %}"
    + _TEXTS
    + "{% endif %}"
)
PARTS_ONLY = template("{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}")


def load_seeing_model(folder, source=ANY_TURN, config=None, **settings):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens([AddedToken(token, special=True) for token in MEDIA_TOKENS])
    files = {
        "config.json": {
            "model_type": "qwen3_vl",
            "vocab_size": VOCAB_SIZE,
            "vision_config": {},
            "vision_start_token_id": START,
            "vision_end_token_id": END,
            "image_token_id": IMAGE,
            "video_token_id": VIDEO,
            **(config or {}),
        },
        "preprocessor_config.json": {"min_pixels": SIDE**2},
        "tokenizer_config.json": {"bos_token": "<s>", "eos_token": "</s>"},
        "chat_template.json": {"chat_template": source},
    }
    return load_tiny_model(folder, tokenizer, files, **settings)


def picture(columns, rows=1):
    """Noise, so that each token's worth of it is 3 kB of PNG."""
    size = (SIDE * columns, SIDE * rows)
    noise = random.Random(0).randbytes(3 * size[0] * size[1])
    output = io.BytesIO()
    Image.frombytes("RGB", size, noise).save(output, "PNG")
    return output.getvalue()


def film(seconds=2):
    output = io.BytesIO()
    with av.open(output, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=2, width=2 * SIDE, height=2 * SIDE)
        for number in range(2 * seconds):
            frame = av.VideoFrame.from_image(Image.new("RGB", (2 * SIDE, 2 * SIDE), (number % 256, 0, 0)))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return output.getvalue()


def as_base64(data):
    return base64.b64encode(data).decode()


def data_url(data):
    return f"data:image/png;base64,{as_base64(data)}"


def shown(tokens):
    """A prompt as text, with # for each token of an image and % for each of a video."""
    signs = {START: "(", END: ")", IMAGE: "#", VIDEO: "%"}
    return "".join(chr(token) if token < 256 else signs.get(token, "") for token in tokens)
