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
    start = 8 + int.from_bytes(content[:8], "little")
    listed = {key: entry for key, entry in json.loads(content[8:start]).items() if key != "__metadata__"}
    tensors = {key: (e["dtype"], e["shape"], content[start:][slice(*e["data_offsets"])]) for key, e in listed.items()}
    change(tensors)
    header, data = {}, b""
    for key, (dtype, shape, own) in tensors.items():
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(own)]}
        data += own
    encoded = json.dumps(header).encode()
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)


def leave_inputs_unrounded(monkeypatch):
    """On Paddle. What remains is the weights' own doing, which a reference can be held to closely."""
    from pdserve.engine.backends.paddle.quantized import Packed

    pack = Packed.of
    monkeypatch.setattr(Packed, "of", lambda matrix: pack(replace(matrix, activations=None)))
