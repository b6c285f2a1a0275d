"""Records what transformers gives, so that the tests need no PyTorch. Run it with `make reference`."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer

from pdserve.common.hub.download import find_model
from tests.reference.checkpoints import POSITIONS, SMOLLM2, TINY, reference_prompt, smollm2_slice, write_tiny
from tests.reference.make_drafts import record_drafts
from tests.reference.prompts import NEW_TOKENS, make_prompts

HERE = Path(__file__).parent


def load(folder, dtype):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    # transformers knows GLM's layer for multi-token prediction only by the numbers that it has in published models.
    draft = f"model.layers.{model.config.num_hidden_layers}."
    assert not report["missing_keys"] and all(key.startswith(draft) for key in report["unexpected_keys"]), report
    return model


def record_logits(folders):
    arrays = {}
    for name, folder in folders.items():
        exact, rounded = (
            model(torch.tensor([reference_prompt(model.config.vocab_size)])).logits[0, POSITIONS].float().numpy()
            for model in (load(folder, torch.float32), load(folder, torch.bfloat16))
        )
        arrays[name] = exact
        # What BF16 costs transformers itself sets the tolerance for our BF16.
        arrays[f"{name}.bf16_error"] = np.linalg.norm(rounded - exact) / np.linalg.norm(exact)
        print(name, arrays[f"{name}.bf16_error"])
    np.savez_compressed(HERE / "logits.npz", **arrays)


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


if __name__ == "__main__":
    with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        record_logits({name: write_tiny(Path(scratch) / name, name) for name in TINY} | {"slice": smollm2_slice()})
        record_drafts(Path(scratch), load)
        record_greedy()
