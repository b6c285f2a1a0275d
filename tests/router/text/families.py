"""Tiny models with the markers of each family of formats, and templates that have the traits of the real ones."""

import functools
import tempfile
from pathlib import Path

from tokenizers import AddedToken

from tests.router.text.tiny_tokenizers import byte_level_tokenizer, load_tiny_model

_TURNS = "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
TEMPLATES = {
    "qwen": _TURNS + "{# <tool_call> #}[assistant]{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
    "llama": _TURNS + "{# <|start_header_id|>ipython #}[assistant]",
    "ernie": _TURNS + "{# <tool_call> <response> #}[assistant]<think>\n",
    "unknown": _TURNS + "{# <tool_call><function=f> #}[assistant]",
    "plain": "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]",
}
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<response>", "</response>", "<|python_tag|>"]


@functools.cache
def family_model(family, markers="added"):
    """`markers` are "added" tokens as in Qwen3, "special" ones as in Llama 3, or "text" with no tokens of their own."""
    tokenizer = byte_level_tokenizer()
    if markers != "text":
        tokenizer.add_tokens([AddedToken(marker, special=markers == "special", normalized=False) for marker in MARKERS])
    with tempfile.TemporaryDirectory() as folder:
        return load_tiny_model(Path(folder), tokenizer, {"chat_template.jinja": TEMPLATES[family]})


def tokens_of(model, text):
    return model.encode([text], add_special_tokens=False)[0]
