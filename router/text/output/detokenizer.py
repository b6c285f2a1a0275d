"""Incremental detokenizing, which has a bounded cost for each token and never splits a character."""

from array import array
from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from pdserve.router.text.model import ServedModel

_REPLACEMENT = "\ufffd"
# `DecodeStream` decodes all held tokens again at each step, so a long run of invalid bytes takes quadratic time.
_MAX_HELD_TOKENS = 16
# An unfinished character has at most three bytes, and a token at least one.
_MAX_TOKENS_PER_UNFINISHED_CHAR = 3
_PIECES_PER_JOIN = 4096


class Detokenizer:
    _stream: DecodeStream
    # `DecodeStream` does not expose its state, so the next three fields mirror it.
    _context: list[int]  # Tokens that have been shown. They decide how the next tokens are spaced.
    _held: list[int]  # Tokens whose text is not complete yet.
    _shown_chars: int  # How many characters of the held tokens' text have already been returned.

    def __init__(self, model: ServedModel, prompt: list[int], hidden: frozenset[int]) -> None:
        self._tokenizer = model.tokenizer
        self._hidden = hidden
        self._token_texts = model.token_texts
        # SentencePiece drops the space before a text's first word, so decoding starts behind another token.
        # The prompt's last token may be special or a part of a character, so a plain token stands in for it.
        self._stand_in = [] if model.plain_token_id is None else [model.plain_token_id]
        prompt_has_text = not model.special_token_ids.issuperset(prompt)
        self._restart(self._stand_in if prompt_has_text else [], held=[])

    def step(self, token: int) -> str:
        """Returns the text that `token` completes, which may be empty."""
        if token in self._hidden:
            return ""
        if self._token_texts is not None and not self._held:
            # The fast path: a look-up takes a tenth of the time of `DecodeStream`.
            piece = self._token_texts.get(token)
            if piece is None:
                piece = self._decode([token])
                self._token_texts[token] = piece
            if _REPLACEMENT not in piece:
                return piece
        self._held.append(token)
        try:
            text: str | None = self._stream.step(self._tokenizer, token)
        except Exception:
            # With byte fallback, one invalid byte spoils the whole run of byte tokens, even those already shown.
            # The stream then raises a bare `Exception` and stays broken.
            return self.flush()
        if text is None:
            return self._release_settled() if len(self._held) >= _MAX_HELD_TOKENS else ""
        text = text[self._shown_chars :]
        self._context = self._held
        self._held = []
        self._shown_chars = 0
        return text

    def flush(self) -> str:
        """Returns the text of all held tokens, with U+FFFD for bytes that make no character."""
        if not self._held:
            return ""
        text = self._held_text()
        self._restart(self._stand_in, held=[])
        return text

    def _release_settled(self) -> str:
        """Returns all held text except its last character, which is the only one that later bytes can complete."""
        tail = self._held[-_MAX_TOKENS_PER_UNFINISHED_CHAR:]
        tail_text = self._decode(tail)
        if not tail_text.endswith(_REPLACEMENT):
            return self.flush()
        text = self._held_text()
        self._restart([], held=tail, shown_chars=len(tail_text) - 1)
        return text[:-1]

    def _restart(self, context: list[int], *, held: list[int], shown_chars: int = 0) -> None:
        self._context = context
        self._held = held
        self._shown_chars = shown_chars
        self._stream = DecodeStream(context + held, skip_special_tokens=False)

    def _held_text(self) -> str:
        before = self._decode(self._context)
        text = self._decode(self._context + self._held)
        text = text[len(before) :] if text.startswith(before) else self._decode(self._held)
        return text[self._shown_chars :]

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=False)
        return text


def decode_prompt(model: ServedModel, tokens: Sequence[int], text: str | None) -> tuple[str, Sequence[int]]:
    """Returns a prompt's text, and the offset of each token in it. It decodes the text only if `text` is None."""
    detokenizer = Detokenizer(model, [], model.unused_token_ids)
    pieces = [detokenizer.step(token) for token in tokens]
    if text is None:
        # A single join of a million pieces would hold the GIL for long, and stall the event loop.
        parts = ["".join(pieces[start : start + _PIECES_PER_JOIN]) for start in range(0, len(pieces), _PIECES_PER_JOIN)]
        text = "".join(parts) + detokenizer.flush()
    offsets = array("I")
    offset = 0
    for token, piece in zip(tokens, pieces, strict=True):
        offsets.append(offset)
        # The tokenizer may have added a BOS and a space that the client's text lacks, or normalized the text.
        if not text.startswith(piece, offset):
            piece = "" if token in model.special_token_ids else piece.removeprefix(" ")
        offset = min(offset + len(piece), len(text))
    return text, offsets
