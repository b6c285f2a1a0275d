"""Turns a sequence's tokens into text one at a time, at a bounded cost for each, and never splits a character."""

from array import array
from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from pdserve.router.text.model import ServedModel

_REPLACEMENT = "\ufffd"
# `DecodeStream` decodes all held tokens again at each step, so a long run of invalid bytes takes quadratic time.
_MAX_HELD_TOKENS = 16
# An unfinished character has at most three bytes, and a token at least one.
_UNFINISHED_TOKENS = 3
_JOINED_PIECES = 4096


class Detokenizer:
    _stream: DecodeStream
    # The stream cannot be asked what it holds, so these mirror it.
    _context: list[int]  # tokens already shown, which decide how the next ones are spaced
    _held: list[int]
    _shown_chars: int  # how much of the held tokens' text has gone out

    def __init__(self, model: ServedModel, prompt: list[int], hidden: frozenset[int]) -> None:
        self._tokenizer = model.tokenizer
        self._hidden = hidden
        self._pieces = model.pieces
        # SentencePiece drops the space before a text's first word, so decoding starts behind another token.
        # The prompt's own last one may be special or a part of a character, so a plain one stands in for it.
        self._stand_in = [] if model.plain_token_id is None else [model.plain_token_id]
        prompt_has_text = not model.special_token_ids.issuperset(prompt)
        self._restart(self._stand_in if prompt_has_text else [], held=[])

    def step(self, token: int) -> str:
        """Returns the text that `token` completes, which may be none."""
        if token in self._hidden:
            return ""
        if self._pieces and not self._held:  # A look-up takes a tenth of the stream's time.
            if (piece := self._pieces[token]) is None:
                piece = self._pieces[token] = self._decode([token])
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
        """Gives up all held text but its last character, the only one that later bytes can still complete."""
        tail = self._held[-_UNFINISHED_TOKENS:]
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


def spell_prompt(model: ServedModel, tokens: Sequence[int], text: str | None) -> tuple[str, Sequence[int]]:
    """Returns a prompt's text, which is decoded unless the client gave it, and where each token begins in it."""
    detokenizer = Detokenizer(model, [], model.unused_token_ids)
    pieces = [detokenizer.step(token) for token in tokens]
    if text is None:
        # One join of a million pieces would keep the event loop from the interpreter's lock.
        parts = ["".join(pieces[start : start + _JOINED_PIECES]) for start in range(0, len(pieces), _JOINED_PIECES)]
        text = "".join(parts) + detokenizer.flush()
    offsets = array("I")
    at = 0
    for token, piece in zip(tokens, pieces, strict=True):
        offsets.append(at)
        # The tokenizer may have added a BOS and a space that the client's text lacks, or normalized the text.
        if not text.startswith(piece, at):
            piece = "" if token in model.special_token_ids else piece.removeprefix(" ")
        at = min(at + len(piece), len(text))
    return text, offsets
