"""Records the drafts of transformers' multi-token prediction, for `make_reference`."""

from unittest.mock import patch

import numpy as np
import torch
from transformers.modeling_layers import MtpModel

from tests.reference.drafts import ANSWER_TOKENS, DRAFTS, PREDICTING, PROMPTS, RECORD, RECURRENT, write_predicting
from tests.reference.hybrid_mtp import HybridMtp


def with_predictor(name, model):
    if name in RECURRENT:
        return model, HybridMtp(model)
    # transformers knows the other families' layers only by the numbers that they have in the published models.
    if model.config.model_type != "ernie4_5_moe":
        model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{model.config.num_hidden_layers}.*"]
    if model.config.model_type == "glm4_moe_lite":  # Its config class does not describe the layer.
        model.config.num_mtp_layers = 1
        model.config.mtp_mlp_layer_types = ["sparse"]
    return model, MtpModel.from_pretrained(model, device_map={"": "cpu"})


def generate(model, prompt, *, use_mtp):
    """Returns the greedy answer under `use_mtp`, and each draft's logits by the length of the answer before it."""
    drafted = {}
    forward = MtpModel.forward

    def watched(self, **arguments):
        result = forward(self, **arguments)
        drafted[arguments["full_input_ids"].shape[1] - len(prompt)] = result[1][0, 0]
        return result

    model.generation_config.eos_token_id = None
    ids = torch.tensor([prompt])
    with patch.object(MtpModel, "forward", watched):
        out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=ANSWER_TOKENS, use_mtp=use_mtp)
    return out[0, len(prompt) :].tolist(), drafted


def draft(model, predictor, tokens, forced=None):
    """Returns [draft, vocabulary]. `use_mtp` drafts once with each layer, so this feeds the layer its own output."""
    ids = torch.tensor([tokens])
    logits = []
    hidden = model(ids[:, :-1], output_hidden_states=True).hidden_states[-1]
    for number in range(DRAFTS):
        out = predictor.forward_layer(0, hidden, torch.arange(1, ids.shape[1])[None], None, input_ids=ids[:, 1:])
        logits.append(predictor.shared_head(out[0, -1]).float())
        token = logits[-1].argmax() if forced is None else forced[number]
        hidden = torch.cat([hidden, out[:, -1:]], 1)
        ids = torch.cat([ids, token.view(1, 1)], 1)
    return torch.stack(logits)


def record_drafts(scratch, load):
    arrays = {}
    for name in PREDICTING:
        folder = write_predicting(scratch / f"{name}-drafts", name)
        pairs = []
        exact, rounded = (with_predictor(name, load(folder, dtype)) for dtype in (torch.float32, torch.bfloat16))
        for case, prompt in PROMPTS.items():
            answer, drafted = generate(exact[0], prompt, use_mtp=name not in RECURRENT)
            texts = [prompt + answer[:length] for length in range(1, ANSWER_TOKENS + 1)]
            logits = torch.stack([draft(*exact, text) for text in texts])
            assert drafted or name in RECURRENT
            assert all(torch.allclose(logits[n - 1, 0], each, atol=1e-3) for n, each in drafted.items())
            arrays[f"{name}.{case}.answer"] = np.array(answer)
            arrays[f"{name}.{case}"] = logits.numpy()
            pairs += [(run, draft(*rounded, text, run.argmax(-1))) for run, text in zip(logits, texts, strict=True)]
        wanted, found = map(torch.stack, zip(*pairs, strict=True))
        arrays[f"{name}.bf16_error"] = float(((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max())
        print(name, "drafts", arrays[f"{name}.bf16_error"])
    np.savez_compressed(RECORD, **arrays)
