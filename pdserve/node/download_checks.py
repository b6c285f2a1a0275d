"""What a hub model's small files already show to be wrong, found before its weights are downloaded."""

import re

from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.engine.models.config import ModelSpec

_LAYER = re.compile(r"(?:model|ernie)\.layers\.(\d{1,9})\.")


def check_before_download(files: ModelFiles, model: ModelSpec) -> None:
    files.read_tokenizer()
    # The layers for multi-token prediction may follow the decoder's.
    names = [name for name in files.weight_index() if not name.startswith(model.unused_prefixes)]
    layers = {int(found[1]) for name in names if (found := _LAYER.match(name))}
    if names and layers != set(range(model.num_layers)):
        raise UserError(
            f"the checkpoint's index lists tensors of {len(layers)} decoder layers, "
            f"and its config.json calls for layers 0 to {model.num_layers - 1}"
        )
