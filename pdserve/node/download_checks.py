"""Finds the faults that a hub model's small files already show, before its weights are downloaded."""

import re

from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.common.hub.multimodal import text_only_name
from pdserve.engine.models.pixel_scaling import read_pixel_scaling
from pdserve.engine.models.spec import ModelSpec

_LAYER_NAME = re.compile(r"(?:model|ernie)\.layers\.(\d{1,9})\.")


def check_before_download(files: ModelFiles, spec: ModelSpec) -> None:
    files.read_tokenizer()
    if spec.encoder:
        read_pixel_scaling(files, spec.encoder)
    # The layers for multi-token prediction may be numbered after the decoder's, and are left out here.
    all_names = map(text_only_name, files.weight_index())
    names = [name for name in all_names if not name.startswith(spec.unused_prefixes)]
    listed_layers = {int(match[1]) for name in names if (match := _LAYER_NAME.match(name))}
    num_layers = len(spec.layers)
    if names and listed_layers != set(range(num_layers)):
        raise UserError(
            f"the checkpoint's index lists tensors of {len(listed_layers)} decoder layers, "
            f"and its config.json calls for layers 0 to {num_layers - 1}"
        )
