"""The cases in which preprocessing is compared with transformers', and the form in which results are recorded."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.support.media_files import picture

RECORDED = Path(__file__).with_name("preprocessing.json")


class Still(NamedTuple):
    height: int
    width: int

    def array(self):
        return picture(self.height, self.width)


class Clip(NamedTuple):
    height: int
    width: int
    num_frames: int
    fps: float

    def array(self):
        return np.stack([picture(self.height, self.width, seed) for seed in range(self.num_frames)])


class Case(NamedTuple):
    model: str
    media: list
    options: dict | None = None
    oracle_options: dict | None = None  # What makes transformers sample frames as the model's own code does.


def size(low, high):
    return {"size": {"shortest_edge": low, "longest_edge": high}}


_QWEN3 = {"patch_size": 16, "merge_size": 2, "temporal_patch_size": 2}
_TILES = {"max_image_size": {"longest_edge": 32}, "size": {"longest_edge": 128}}
# By name, the arguments of `write_media_model`. Between them they have each place and spelling of the settings.
MODELS = {
    "qwen2_5_vl": {
        "model_type": "qwen2_5_vl",
        "config": {"vision_config": {"tokens_per_second": 2}},
        "image": {"min_pixels": 3136, "max_pixels": 50176},
    },
    "qwen2_5_vl defaults": {"model_type": "qwen2_5_vl"},
    "qwen3_vl": {"model_type": "qwen3_vl", "image": _QWEN3 | size(4096, 65536), "video": _QWEN3 | size(4096, 200000)},
    "qwen3_vl_moe": {
        "model_type": "qwen3_vl_moe",
        "image": _QWEN3 | size(4096, 65536) | {"image_processor_type": "Qwen2VLImageProcessorFast"},
        "video": _QWEN3 | {"video_processor_type": "Qwen3VLVideoProcessor"},
    },
    "qwen3_5": {
        "model_type": "qwen3_5",
        "processor": {
            "image_processor": _QWEN3 | size(16384, 65536),
            "video_processor": size(4096, 99999) | {"fps": 4},
        },
    },
    "qwen3_5_moe": {"model_type": "qwen3_5_moe", "image": _QWEN3 | size(4096, 65536)},
    "ernie4_5_vl_moe": {
        "model_type": "ernie4_5_vl_moe",
        "video": size(3136, 20000) | {"draw_on_frames": True, "font": "Roboto-Regular.ttf"},
    },
    "paddleocr_vl": {"model_type": "paddleocr_vl", "image": {"min_pixels": 3136, "max_pixels": 50176}},
    "paddleocr_vl defaults": {"model_type": "paddleocr_vl"},
    "idefics3": {
        "model_type": "idefics3",
        "config": {"vision_config": {"image_size": 32, "patch_size": 8}, "scale_factor": 2},
        "image": _TILES,
        "processor": {"image_seq_len": 4},
    },
}

# Shrunk, kept, rounded at a half, enlarged, a pixel, and two strips.
_STILLS = [Still(300, 421), Still(224, 224), Still(70, 80), Still(30, 17), Still(1, 1), Still(3, 590), Still(900, 20)]
_SAMPLED = {"do_sample_frames": True, "fps": 2}
_AS_IS = {"do_sample_frames": False}
CASES = {
    **{f"{name} images": Case(name, _STILLS) for name in MODELS},
    "qwen2_5_vl max_pixels": Case("qwen2_5_vl", _STILLS[:3], {"min_pixels": 784, "max_pixels": 6000}),
    "qwen2_5_vl video": Case("qwen2_5_vl", [Still(60, 90), Clip(50, 70, 37, 7), Still(60, 60)], None, _SAMPLED),
    "qwen2_5_vl slow video": Case("qwen2_5_vl", [Clip(56, 56, 31, 1), Still(60, 60)], {"fps": 0.4}, _SAMPLED),
    "qwen2_5_vl num_frames": Case("qwen2_5_vl", [Clip(56, 84, 20, 24)], {"num_frames": 7}, {"do_sample_frames": True}),
    "qwen2_5_vl every frame": Case("qwen2_5_vl defaults", [Clip(56, 84, 3, 3)], _AS_IS),
    "qwen2_5_vl capped": Case(
        "qwen2_5_vl", [Clip(120, 160, 8, 2)], {"cap_pixels_per_frame": True, "max_video_tokens": 48}, _SAMPLED
    ),
    "qwen3_vl size": Case("qwen3_vl", _STILLS[:3], size(1024, 9000)),
    "qwen3_vl video": Case("qwen3_vl", [Clip(50, 70, 37, 10), Still(64, 96), Clip(200, 260, 9, 3)]),
    "qwen3_vl num_frames": Case("qwen3_vl", [Clip(64, 64, 5, 25)], {"num_frames": 7}, {"fps": None}),
    "qwen3_vl capped": Case("qwen3_vl", [Clip(120, 160, 8, 2)], {"cap_pixels_per_frame": True, "max_video_tokens": 6}),
    "qwen3_vl_moe video": Case("qwen3_vl_moe", [Clip(20, 50, 6, 30)]),
    "qwen3_5 video": Case("qwen3_5", [Clip(96, 128, 30, 12)]),
    "qwen3_5_moe video": Case("qwen3_5_moe", [Clip(96, 128, 30, 12)], {"fps": 3.5}),
    "ernie4_5_vl_moe video": Case("ernie4_5_vl_moe", [Clip(112, 140, 43, 4), Still(60, 60)], None, {"fps": 2}),
    "ernie4_5_vl_moe short video": Case("ernie4_5_vl_moe", [Clip(150, 200, 5, 5)], None, {"fps": 2}),
    "idefics3 whole": Case("idefics3", _STILLS, {"do_image_splitting": False}),
    "idefics3 one tile": Case("idefics3", _STILLS[:2], {"size": {"longest_edge": 32}}),
    "idefics3 odd size": Case("idefics3", _STILLS, {"size": {"longest_edge": 75}}),
}

_PLACEHOLDERS = {
    "qwen": "<|vision_start|><|{kind}_pad|><|vision_end|>",
    "erni": "<|{KIND}_START|><|{KIND}_PLACEHOLDER|><|{KIND}_END|>",
    "padd": "<|{KIND}_START|><|{KIND}_PLACEHOLDER|><|{KIND}_END|>",
    "idef": "<image>",
}


def kind_of(medium):
    return "video" if isinstance(medium, Clip) else "image"


def prompt_of(case):
    text = ""
    for number, medium in enumerate(case.media):
        kind = kind_of(medium)
        text += ["Look:", "\n", " and, then  "][number % 3]
        text += _PLACEHOLDERS[case.model[:4]].format(kind=kind, KIND=kind.upper())
    return text + "\nWhat is it?"


def digest(*arrays):
    return hashlib.sha256(b"".join(np.asarray(array, np.int64).tobytes() for array in arrays)).hexdigest()[:16]
