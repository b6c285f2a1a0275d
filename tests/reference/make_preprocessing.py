"""Records what transformers' processors give. Run it with `make reference`.

Images are recorded from the Pillow backend. Video has only the torchvision backend, so Pillow stands in for its one
call that resizes. This prints how far the results are from those with torchvision's resizing.
"""

import json
import tempfile
from contextlib import chdir, nullcontext
from unittest.mock import patch

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.image_processing_backends import TorchvisionBackend
from transformers.models.auto.modeling_auto import MODEL_MAPPING

from tests.reference.preprocessing import CASES, MODELS, RECORDED, digest, kind_of, prompt_of
from tests.support.media_files import write_media_model


def resize_with_pillow(_, image, size, resample, **__):
    frames = image.flatten(0, -4).permute(0, 2, 3, 1).numpy()
    resized = np.stack([Image.fromarray(frame).resize((size.width, size.height), resample) for frame in frames])
    return torch.from_numpy(resized).permute(0, 3, 1, 2).unflatten(0, image.shape[:-3]).contiguous()


def run_processor(folder, case, backend):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(folder, backend=backend)
    images = [Image.fromarray(medium.array()) for medium in case.media if kind_of(medium) == "image"]
    clips = [medium for medium in case.media if kind_of(medium) == "video"]
    options = {"do_rescale": False, "do_normalize": False} | (case.oracle_options or {}) | (case.options or {})
    if clips:
        options["videos"] = [clip.array() for clip in clips]
        options["video_metadata"] = [{"total_num_frames": clip.num_frames, "fps": clip.fps} for clip in clips]
    with patch.object(TorchvisionBackend, "resize", resize_with_pillow) if backend == "pil" else nullcontext():
        inputs = processor(text=prompt_of(case), images=images or None, return_tensors="pt", **options)
    return processor.image_processor, inputs


def join_patches(values, grids, settings, model_type):
    """Returns each medium's frames as [frame, height, width, 3]."""
    side = settings.patch_size
    merge = 1 if model_type == "paddleocr_vl" else settings.merge_size
    media = []
    for patches, (groups, rows, columns) in zip(values.split(grids.prod(1).tolist()), grids.tolist(), strict=True):
        patches = patches.reshape(groups, rows // merge, columns // merge, merge, merge, 3, -1, side, side)
        frames = patches.permute(0, 6, 1, 3, 7, 2, 4, 8, 5).reshape(-1, rows * side, columns * side, 3)
        media.append(frames.numpy().astype(np.uint8))
    return media


def images_of(settings, inputs, model_type):
    """Returns each image or tile as [height, width, 3]."""
    if "pixel_values" not in inputs:
        return []
    if model_type == "idefics3":
        return list(inputs["pixel_values"][0].permute(0, 2, 3, 1).numpy().astype(np.uint8))
    return [
        frames[0] for frames in join_patches(inputs["pixel_values"], inputs["image_grid_thw"], settings, model_type)
    ]


def frames_of(settings, inputs, model_type):
    if "pixel_values_videos" not in inputs:
        return []
    videos = join_patches(inputs["pixel_values_videos"], inputs["video_grid_thw"], settings, model_type)
    return [frame for video in videos for frame in video]


def positions_of(config, inputs):
    if config.model_type == "idefics3":
        return torch.arange(inputs["input_ids"].shape[1]).expand(3, -1)
    model = object.__new__(MODEL_MAPPING[type(config)])  # Positions need no weights.
    model.__dict__["config"] = config
    return model.get_rope_index(**inputs)[0][:, 0]


def record(name, case):
    # ERNIE's processor looks for its font in the working directory.
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_media_model(folder, **MODELS[case.model])
        config = transformers.AutoConfig.from_pretrained(folder)
        settings, inputs = run_processor(folder, case, "pil")
        other_run = run_processor(folder, case, "torchvision")
    images = images_of(settings, inputs, config.model_type)
    frames = frames_of(settings, inputs, config.model_type)
    others = images_of(*other_run, config.model_type) + frames_of(*other_run, config.model_type)
    errors = np.concatenate([np.abs(a.astype(int) - b).ravel() for a, b in zip(images + frames, others, strict=True)])
    print(f"{name}: torchvision differs by {errors.mean():.3f} of 255 on average, and {errors.max()} at most")
    return {
        "num_tokens": inputs["input_ids"].shape[1],
        "tokens": digest(inputs["input_ids"]),
        "positions": digest(positions_of(config, inputs)),
        "sizes": sorted({array.shape[:2] for array in images + frames}),
        "images": digest(*images),
        "frames": digest(*frames),
    }


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(record(name, case))}" for name, case in CASES.items()]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
