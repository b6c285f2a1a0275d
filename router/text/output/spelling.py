"""Gives the bytes and the text of single tokens, for logprobs. A token may be only a part of a character."""

import re

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE spells printable bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {
    **{chr(byte): byte for byte in _PRINTABLE},
    **{chr(0x100 + index): byte for index, byte in enumerate(_UNPRINTABLE)},
}


class Spelling:
    def __init__(self, tokenizer: Tokenizer, plain_token_id: int | None) -> None:
        self._tokenizer = tokenizer
        # SentencePiece drops the space before a text's first word, so a token is decoded behind another.
        self._context = [] if plain_token_id is None else [plain_token_id]
        self._context_chars = len(tokenizer.decode(self._context))
        self._cache: dict[int, bytes] = {}

    def utf8(self, token: int) -> bytes:
        if token not in self._cache:
            self._cache[token] = self._decode(token)
        return self._cache[token]

    def text(self, token: int) -> str:
        utf8 = self.utf8(token)
        try:
            return utf8.decode()
        except UnicodeDecodeError:
            # OpenAI writes such a token in this way. U+FFFD would give many tokens the same name.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in utf8)

    def _decode(self, token: int) -> bytes:
        stored = self._tokenizer.id_to_token(token) or ""
        if byte := _BYTE_TOKEN.fullmatch(stored):
            return bytes.fromhex(byte[1])
        text: str = self._tokenizer.decode([*self._context, token], skip_special_tokens=False)
        if "\ufffd" in text and all(char in _BYTE_OF for char in stored):
            return bytes(_BYTE_OF[char] for char in stored)
        return text[self._context_chars :].encode()
