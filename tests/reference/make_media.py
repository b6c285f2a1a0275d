"""Records what transformers gives for the prompt in `media.py`, from the files' bytes on, with its own processors."""

import io

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.video_utils import load_video

from tests.reference.checkpoints import write_tiny_multimodal
from tests.reference.media import MULTIMODAL, media_files, messages, record_path


def record_media(file, scratch):
    """`file` is a module in `families/`."""
    names = [name for name in file.CONFIGS if name in MULTIMODAL]
    arrays = {}
    for name in names:
        folder = write_tiny_multimodal(scratch / f"{name}-media", name)
        inputs = _process(folder)
        tokens = inputs["input_ids"][0].numpy()
        positions = _choose_positions(tokens, file.CONFIGS[name]["image_token_id"])
        exact, rounded = (_logits(folder, dtype, inputs)[positions] for dtype in (torch.float32, torch.bfloat16))
        arrays[name] = exact
        arrays[f"{name}.tokens"] = tokens
        arrays[f"{name}.positions"] = positions
        arrays[f"{name}.bf16_error"] = np.linalg.norm(rounded - exact) / np.linalg.norm(exact)
        print(name, "with media", arrays[f"{name}.bf16_error"])
    if names:
        np.savez_compressed(record_path(names[0]), **arrays)


def _process(folder):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    # For some families, transformers would put the published kind of tokenizer in place of the tiny one.
    processor.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    # Pillow resizes as the models' original processors do. torchvision rounds a few values otherwise.
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    files = media_files(has_video=hasattr(processor, "video_processor"))
    media = {"images": [[Image.open(io.BytesIO(data)) for kind, data in files if kind == "image"]]}
    for kind, data in files:
        if kind == "video":
            path = folder / "video.mp4"
            path.write_bytes(data)
            frames, metadata = load_video(str(path), backend="pyav")
            media |= {"videos": [frames], "video_metadata": [metadata]}
    text = processor.tokenizer.apply_chat_template(messages(files), tokenize=False)
    return processor(text=[text], return_tensors="pt", **media)


def _choose_positions(tokens, image_token):
    """Two neighbours within the first item, two in the middle, the last image's last token, and three decodes."""
    image_positions = np.flatnonzero(tokens == image_token)
    length = len(tokens)
    middle = [length // 2, length * 2 // 3]
    return np.unique([*image_positions[[4, 5, -1]], *middle, *range(length - 4, length)])


def _logits(folder, dtype, inputs):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
    return model(**inputs).logits[0].float().numpy()
