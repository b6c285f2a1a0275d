"""Converts `tiktoken.model`, the only tokenizer that Kimi K2 is published with, to tokenizer.json."""

import base64
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from pdserve.common.errors import UserError

# The file lists only tokens. How text is cut into words is in the model's own code, so we take only the code we know.
_KIMI_CLASS = "tokenization_kimi.TikTokenTokenizer"
_WORD_START = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_WORDS = (
    r"\p{Han}+",
    f"{_WORD_START}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_WORD_START}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)
_NUM_RESERVED_IDS = 256  # These follow the file's tokens. tokenizer_config.json names some of them.

# A byte-level vocabulary writes a byte that is no visible Latin-1 character as one from U+0100 on.
_INVISIBLE_BYTES = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_SPELLING = {byte: 0x100 + index for index, byte in enumerate(_INVISIBLE_BYTES)}


class _Token(msgspec.Struct, frozen=True):
    content: str
    special: bool = True


def convert(content: bytes, path: Path, settings: dict[str, Any]) -> str:
    """Returns the text of a tokenizer.json. `content` was read from `path`, and `settings` is tokenizer_config.json."""
    if _KIMI_CLASS not in str(settings.get("auto_map")):
        raise UserError(f"{path} is not Kimi's tokenizer, which is not supported; put a tokenizer.json beside it")
    try:
        named = msgspec.convert(settings.get("added_tokens_decoder"), dict[int, _Token], str_keys=True)
    except msgspec.ValidationError as error:
        raise UserError(f"the added tokens beside {path} are not valid: {error}") from error
    return _convert(content, path, tuple(named.items()))


@lru_cache(maxsize=1)  # A process asks several times as it starts, and a conversion takes a second or two.
def _convert(content: bytes, path: Path, named: tuple[tuple[int, _Token], ...]) -> str:
    ids = _read_vocabulary(content, path)
    # tiktoken joins the two neighbours that make the token with the lowest id, wherever that token is split.
    merges = [
        (text[:split], text[split:])
        for text in ids
        for split in range(1, len(text))
        if text[:split] in ids and text[split:] in ids
    ]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex("|".join(_KIMI_WORDS)), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()

    reserved_ids = range(len(ids), len(ids) + _NUM_RESERVED_IDS)
    added = {token_id: _Token(f"<|reserved_token_{token_id}|>") for token_id in reserved_ids} | dict(named)
    tokenizer.add_tokens([AddedToken(each.content, special=each.special, normalized=False) for each in added.values()])
    for token_id, token in added.items():
        if tokenizer.token_to_id(token.content) != token_id:
            raise UserError(f"{token.content!r} is added as token {token_id}, which does not fit the tokens of {path}")
    return str(tokenizer.to_str())


def _read_vocabulary(content: bytes, path: Path) -> dict[str, int]:
    """Each line has a token's bytes in Base64, and its id."""
    ids = {}
    try:
        for line in filter(None, content.splitlines()):
            encoded, token_id = line.split()
            ids[base64.b64decode(encoded, validate=True).decode("latin-1").translate(_SPELLING)] = int(token_id)
    except ValueError as error:
        raise UserError(f"cannot read {path} as a tiktoken vocabulary: {error}") from error
    if list(ids.values()) != list(range(len(ids))) or not ids.keys() >= set(pre_tokenizers.ByteLevel.alphabet()):
        raise UserError(f"cannot read {path} as a tiktoken vocabulary: some of its tokens are missing")
    return ids
