"""Tiny checkpoints in their families' published layouts. Each file in this folder is found by itself, and has:

- `CONFIGS`, the config.json of each checkpoint, by its name;
- `shapes(config)`, which returns the shape of each tensor, by its published name;
- optionally `DISTRIBUTIONS`, the mean and the standard deviation of tensors, by how their names end;
- optionally `convert(config, tensors)`, which takes the BF16 bits that were drawn, and returns the tensors to store;
- optionally `write_media_files(folder, config)`, which adds the preprocessor's config and a tokenizer for images;
- optionally `load(folder, dtype)`, which returns the model of transformers if `AutoModelForCausalLM` does not.

`python -m tests.reference.make_reference NAME` records the logits of NAME.py's checkpoints in NAME.npz.
Their logits for a prompt with images and video go to NAME.media.npz.
"""

import importlib
import pkgutil

FILES = {file.name: importlib.import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__)}
FILE_BY_CHECKPOINT = {name: file for file in FILES.values() for name in file.CONFIGS}
