"""Model folders with published shapes and no weights, for `--load-format dummy`."""

import itertools
import json
import random
import string
import tempfile
from pathlib import Path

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
_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "tie_word_embeddings")
SHAPES = {"qwen3-8b": (36, 4096, 12_288, 32, False), "qwen3-0.6b": (28, 1024, 3072, 16, True)}


def write_shape(name: str, parent: str | None = None) -> Path:
    """The tokenizer has a word for every id, so that the router pays for detokenizing."""
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=parent))
    (folder / "config.json").write_text(json.dumps(_QWEN3 | dict(zip(_KEYS, SHAPES[name], strict=True))))
    words = ("Ġ" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    vocabulary = itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    tokenizer = Tokenizer(models.BPE(dict(zip(vocabulary, range(VOCAB), strict=False)), []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def random_prompt(length: int) -> list[int]:
    return random.choices(range(256, VOCAB), k=length)
