"""Records what transformers gives, so that the tests need no PyTorch. Run it with `make reference`.

Given the names of files in `families/`, it records only those.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer

from pdserve.common.hub.download import find_model
from tests.reference.checkpoints import POSITIONS, SMOLLM2, TINY, reference_prompt, smollm2_slice, write_tiny
from tests.reference.families import FILES
from tests.reference.make_drafts import record_drafts
from tests.reference.make_media import record_media
from tests.reference.prompts import NEW_TOKENS, make_prompts

HERE = Path(__file__).parent


def load(folder, dtype, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, output_loading_info=True, **options
    )
    # transformers knows a layer for multi-token prediction only by the numbers that it has in published models.
    draft = f"model.layers.{model.config.get_text_config().num_hidden_layers}."
    assert not report["missing_keys"] and all(key.startswith(draft) for key in report["unexpected_keys"]), report
    return model


def record_logits(folders, path, load=load):
    arrays = {}
    for name, folder in folders.items():
        exact = _logits(load(folder, torch.float32))
        rounded = _logits(load(folder, torch.bfloat16))
        arrays[name] = exact
        # What BF16 costs transformers itself sets the tolerance for our BF16.
        arrays[f"{name}.bf16_error"] = np.linalg.norm(rounded - exact) / np.linalg.norm(exact)
        print(name, arrays[f"{name}.bf16_error"])
    np.savez_compressed(path, **arrays)


def _logits(model):
    prompt = reference_prompt(model.config.get_text_config().vocab_size)
    return model(torch.tensor([prompt])).logits[0, POSITIONS].float().numpy()


def record_family(file_name, scratch):
    file = FILES[file_name]
    folders = {name: write_tiny(scratch / name, name) for name in file.CONFIGS}
    record_logits(folders, HERE / "families" / f"{file_name}.npz", getattr(file, "load", load))
    record_media(file, scratch)


def record_greedy():
    files = find_model(SMOLLM2, weights=True)
    model = load(files.folder, torch.float32)
    answers = []
    model.generation_config.eos_token_id = None
    for prompt in make_prompts(Tokenizer.from_file(str(files.folder / "tokenizer.json"))):
        ids = torch.tensor([prompt])
        out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, do_sample=False)
        answers.append(out[0, len(prompt) :].tolist())
    made_with = f"transformers {transformers.__version__}, FP32, {SMOLLM2} at {files.revision}"
    (HERE / "smollm2_greedy.json").write_text(json.dumps({"made_with": made_with, "answers": answers}) + "\n")


def main(file_names, scratch):
    for file_name in file_names or FILES:
        record_family(file_name, scratch)
    if not file_names:
        folders = {name: write_tiny(scratch / name, name) for name in TINY}
        record_logits(folders | {"slice": smollm2_slice()}, HERE / "logits.npz")
        record_drafts(scratch, load)
        record_greedy()


if __name__ == "__main__":
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1:], Path(folder))
