"""Model folders with published shapes and no weights, for `--load-format dummy`."""

import itertools
import json
import random
import string
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB = 151_936
_QWEN3 = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": VOCAB,
    "head_dim": 128,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40_960,
    "rope_theta": 1e6,
    "eos_token_id": 151_645,
}


def _sizes(*, layers: int, hidden: int, mlp: int, heads: int) -> dict[str, Any]:
    return {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp, "num_attention_heads": heads}


SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-8b": {**_QWEN3, **_sizes(layers=36, hidden=4096, mlp=12_288, heads=32)},
    "qwen3-0.6b": {**_QWEN3, **_sizes(layers=28, hidden=1024, mlp=3072, heads=16), "tie_word_embeddings": True},
    "qwen3-30b-a3b": {
        **_QWEN3,
        **_sizes(layers=48, hidden=2048, mlp=6144, heads=32),
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "ernie-4.5-21b-a3b": {
        **_sizes(layers=28, hidden=2560, mlp=12_288, heads=20),
        "model_type": "ernie4_5_moe",
        "vocab_size": 103_424,
        "num_key_value_heads": 4,
        "moe_num_experts": 64,
        "moe_k": 6,
        "moe_num_shared_experts": 2,
        "moe_intermediate_size": 1536,
        "moe_layer_start_index": 1,
        "eos_token_id": 2,
    },
}


def write_shape(name: str, parent: str | None = None, **changes: Any) -> Path:
    """Returns a new folder. Its tokenizer has a word for every id, so that a router has to detokenize in earnest."""
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=parent))
    (folder / "config.json").write_text(json.dumps(SHAPES[name] | changes))
    words = ("Ġ" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    vocabulary = itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    ids_by_word = dict(zip(vocabulary, range(SHAPES[name]["vocab_size"]), strict=False))
    tokenizer = Tokenizer(models.BPE(ids_by_word, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def random_prompt(length: int, vocab_size: int = VOCAB) -> list[int]:
    return random.choices(range(256, vocab_size), k=length)
