"""Writes the text files of tiny models, one for each family of tokenizer. In both, ids 0 to 255 are the bytes."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from pdserve.common.hub.download import ModelFiles
from pdserve.common.settings import ModelSettings
from pdserve.router.text.model import ServedModel

BOS, EOS, MARK = 256, 257, 258
VOCAB_SIZE = 300  # more rows than tokens, as in Qwen
SPECIAL = ["<s>", "</s>", "<mark>"]
# Tokens that end inside a character: STRADDLE finishes one "中" and starts the next.
STRADDLE, LETTER_AND_LEAD = 259, 260
WORDS = {"▁": 259, "▁Hello": 260, "▁world": 261, "ing": 262}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.content == 'refuse' %}{{ raise_exception('roles must alternate') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}{% if 'tool_calls' in m %}{{ m.tool_calls[0].function | tojson }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}{{ extra }}"
)


def byte_level_tokenizer():
    # Byte-level BPE spells printable bytes as themselves, and the others as the characters from U+0100 on.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(char for char in alphabet if ord(char) > 255)
    spelling = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    merged = ["".join(spelling[byte] for byte in piece) for piece in (b"\xad\xe4\xb8", b"a\xe4")]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(spelling + SPECIAL + merged)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return _with_special_tokens(tokenizer)


def sentencepiece_tokenizer():
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + SPECIAL + list(WORDS)
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return _with_special_tokens(tokenizer)


def _with_special_tokens(tokenizer):
    tokenizer.add_special_tokens([AddedToken(token, special=True) for token in SPECIAL])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer


def load_tiny_model(folder, tokenizer=None, files=None, **settings):
    """`files` replaces the defaults by name: a dict is written as JSON, a string as it is, and None not at all."""
    contents = {
        "tokenizer.json": (tokenizer or byte_level_tokenizer()).to_str(),
        "config.json": {"vocab_size": VOCAB_SIZE},
        "tokenizer_config.json": {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE},
        **(files or {}),
    }
    for name, content in contents.items():
        if content is not None:
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return ServedModel.load(ModelFiles(folder, ""), "acme/tiny", ModelSettings(**settings))
