"""Finds the language model within a multimodal checkpoint."""

from typing import Any

# These keys describe the whole checkpoint. Where both levels of config.json give one, the outer level decides.
_OUTER_KEYS = (
    "model_type",
    "architectures",
    "tie_word_embeddings",
    "dtype",
    "torch_dtype",
    "eos_token_id",
    "quantization_config",
    "compression_config",
)
# Gemma 3's published configs leave the size at its default. A router needs it, and knows nothing of families.
_DEFAULT_VOCAB_SIZES = {"gemma3": 262208}

# How the names of the language model's tensors may begin, and how they do in a text-only checkpoint. Qwen's encoder
# has two spellings too.
_TEXT_PREFIXES = {
    "model.language_model.": "model.",
    "model.text_model.": "model.",
    "model.visual.": "visual.",
    "model.projector.": "mlp_AR.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
}
VISION_PREFIXES = tuple(
    f"{parent}{module}." for parent in ("", "model.") for module in ("visual", "vision_tower", "multi_modal_projector")
)


def flatten_config(raw: dict[str, Any]) -> dict[str, Any]:
    """Returns config.json with the keys of its `text_config`, if it has one, at the top."""
    text_config = raw.get("text_config")
    if not isinstance(text_config, dict):
        return raw
    outer = {key: raw[key] for key in _OUTER_KEYS if raw.get(key) is not None}
    default_vocab_size = _DEFAULT_VOCAB_SIZES.get(str(raw.get("model_type")), raw.get("vocab_size"))
    return {"vocab_size": default_vocab_size, **text_config, **outer}


def text_only_name(name: str) -> str:
    """Returns the name that a tensor would have in a checkpoint of the language model alone."""
    for prefix, replacement in _TEXT_PREFIXES.items():
        if name.startswith(prefix):
            return replacement + name.removeprefix(prefix)
    return name
