"""The cases on which drafts from multi-token prediction are compared with transformers, and their checkpoints."""

import json
from pathlib import Path

import numpy as np

from tests.reference.checkpoints import TINY, VOCAB, reference_prompt, write_tiny, write_tiny_paddle
from tests.reference.tensors import save_bfloat16, to_bfloat16

RECORD = Path(__file__).with_name("drafts.npz")
# Each token takes every expert. Otherwise 16 bits flip some choices, and a tolerance for that would hide wrong wiring.
PREDICTING = {
    "ernie4_5_moe": {"moe_k": 8},
    "glm4_moe": {"num_experts_per_tok": 12, "topk_group": 3},
    "deepseek_v3": {"num_experts_per_tok": 8, "topk_group": 4},
    "glm4_moe_lite": {},
    "qwen3_5": {},
    "qwen3_next": {"num_experts_per_tok": 4},
}
RECURRENT = ("qwen3_5", "qwen3_next")
# The record has each prompt's greedy answer, and the logits of so many drafts after each token of that.
ANSWER_TOKENS = 5
DRAFTS = 3
MTP = json.dumps({"method": "mtp", "num_speculative_tokens": DRAFTS})

_TOKENS = reference_prompt(VOCAB)
PROMPTS = {
    "one": _TOKENS[:1],
    "edge": _TOKENS[:31],  # Its drafts lie in the next block.
    "long": _TOKENS[:100],
    "fork": _TOKENS[:48] + _TOKENS[120:123],  # It parts from "long" just after a block.
}


def write_predicting(folder: Path, name) -> Path:
    return write_tiny(folder, name, **PREDICTING[name])


def write_predicting_paddle(folder: Path, inner="mtp") -> Path:
    """Writes ERNIE as FastDeploy has it, with the MTP layer in the folder `inner` unless that is None."""

    def move_out(tensors):
        (folder / inner).mkdir(parents=True)
        moved = {name: tensors.pop(name) for name in list(tensors) if ".mtp_" in name}
        save_bfloat16(folder / inner / "model.safetensors", moved, "U16")
        return tensors

    return write_tiny_paddle(folder, "ernie4_5_moe", change=move_out if inner else dict, **PREDICTING["ernie4_5_moe"])


def write_predictable(folder: Path) -> Path:
    """Writes a GLM whose drafts are often right.

    Its layers are damped, so a token mostly follows from the one before it, and its MTP layer passes that token's
    embedding on.
    """
    hidden = TINY["glm4_moe"]["hidden_size"]
    layer = f"model.layers.{TINY['glm4_moe']['num_hidden_layers']}"

    def construct(tensors):
        for name in tensors:
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                tensors[name] = to_bfloat16((tensors[name].astype(np.uint32) << 16).view(np.float32) / 100)
        return tensors | {
            f"{layer}.enorm.weight": to_bfloat16(np.ones(hidden)),
            f"{layer}.eh_proj.weight": to_bfloat16(np.eye(hidden, 2 * hidden)),
            f"{layer}.shared_head.norm.weight": tensors["model.norm.weight"],
        }

    return write_tiny(folder, "glm4_moe", change=construct)
