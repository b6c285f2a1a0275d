"""The checkpoints that quantization libraries wrote, and ways to look at a quantized model."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from tests.reference.checkpoints import VOCAB, write_tokenizer

FOLDER = Path(__file__).parents[1] / "reference" / "quantized"
CHECKPOINTS = sorted(path.name for path in FOLDER.iterdir())


def recorded_logits(name):
    return np.load(FOLDER / name / "logits.npz")["logits"]


def copy_checkpoint(folder, name, change=None, **options):
    """`options` go into quantization_config. `change` may alter a dict of each tensor's type, shape and bytes."""
    shutil.copytree(FOLDER / name, folder, dirs_exist_ok=True)
    write_tokenizer(folder, VOCAB)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= options
    (folder / "config.json").write_text(json.dumps(config))
    if change:
        rewrite(folder / "model.safetensors", change)
    return folder


def rewrite(path, change):
    content = path.read_bytes()
    data_offset = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:data_offset])
    header.pop("__metadata__", None)
    tensors = {}
    for key, entry in header.items():
        start, end = entry["data_offsets"]
        tensors[key] = (entry["dtype"], entry["shape"], content[data_offset + start : data_offset + end])

    change(tensors)

    header = {}
    data = b""
    for key, (dtype, shape, tensor_bytes) in tensors.items():
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(tensor_bytes)]}
        data += tensor_bytes
    encoded = json.dumps(header).encode()
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)


def leave_inputs_unrounded(monkeypatch):
    """Stops Paddle from quantizing activations, so that its logits can be held closely to a reference."""
    from pdserve.engine.backends.paddle.quantized import Packed

    pack = Packed.of
    monkeypatch.setattr(Packed, "of", lambda matrix: pack(replace(matrix, activations=None)))
