"""Keeps a chat's control tokens apart from text that only spells them.

Each control token gets a *mark*, a random string that no client knows. A template is compiled to write marks, and its
output goes to a copy of the tokenizer that has the marks in place of the control tokens. Whatever else is in the output
is therefore text, however the template has cut or joined it, and whatever the normalizer makes of it.
"""

import re
import secrets
import string
from collections.abc import Collection

from tokenizers import AddedToken, Encoding, Tokenizer
from tokenizers.models import Model

_BRACKETED = re.compile(r"<.+>|\[.+\]|◁.+▷")
_HTML_TAG = re.compile(r"</?[a-z][a-z0-9]*>")
# Marks have only small letters, which JSON and normalizers leave alone. Digits are added tokens in some vocabularies.
_PREFIX_LETTERS = 6
_SECRET_LETTERS = 12
# A normalizer would join a final ">" with an accent at the start of a client's text.
_MARK_END = "|"
_MAY_OVERLAP_A_MARK = re.compile(r"[a-z]+|.*<[a-z]*|[a-z]*\|.*", re.DOTALL)


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, named: Collection[str] = ()) -> None:
        """`named` has the texts that give tokens a meaning: the templates, and the markers that we know of."""
        added = tokenizer.get_added_tokens_decoder()
        controls = {token_id: token for token_id, token in added.items() if _is_control(token, named)}
        self._prefix = "<" + _random_letters(_PREFIX_LETTERS)
        self.marks = {token.content: self._new_mark() for token in controls.values()}
        self._spellings = {mark: spelling for spelling, mark in self.marks.items()}
        longest_first = sorted(self.marks, key=len, reverse=True)
        self._any_spelling = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._any_mark = re.compile(f"{self._prefix}[a-z]{{{_SECRET_LETTERS}}}{re.escape(_MARK_END)}")

        self._tokenizer = self._copy_with_marks(tokenizer)
        # From an id that the copy gives to those that the model gets. The copy numbers added tokens in its own way.
        self._replacements = _spelled_by_character(tokenizer, controls)
        for token_id, token in added.items():
            copy_id = self._tokenizer.token_to_id(self.marks.get(token.content, token.content))
            assert copy_id is not None
            self._replacements[copy_id] = [token_id]
        self._mark_ids = frozenset(map(self._tokenizer.token_to_id, self._spellings))
        self._before, self._after = _added_around(tokenizer)
        self._may_miss_marks = any(
            token.single_word or (token.normalized and tokenizer.normalizer is not None)
            if token_id in controls
            else _MAY_OVERLAP_A_MARK.fullmatch(token.content)
            for token_id, token in added.items()
        )

    def mark(self, trusted: str) -> str:
        """Makes the control tokens that this text spells real. It must not come from a client."""
        return self.marks.get(trusted) or self._any_spelling.sub(lambda found: self.marks[found[0]], trusted)

    def find_unmarked(self, text: str) -> str | None:
        """The first control token that the text spells."""
        found = self._any_spelling.search(text)
        return found[0] if found else None

    def unmark(self, text: str) -> str:
        return self._any_mark.sub(lambda found: self._spellings.get(found[0], found[0]), text)

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """Only marks become control tokens."""
        # Unlike `encode`, the batch calls release the GIL.
        ids: list[int] = self._tokenizer.encode_batch_fast([text])[0].ids
        if self._may_miss_marks and len([token for token in ids if token in self._mark_ids]) < text.count(self._prefix):
            mended = self._without_unmatched_marks(text)
            if mended != text:
                return self.encode(mended, add_special_tokens=add_special_tokens)
        replacements = self._replacements
        real_ids = self._before.copy() if add_special_tokens else []
        for token in ids:
            if token in replacements:
                real_ids += replacements[token]
            else:
                real_ids.append(token)
        return real_ids + self._after if add_special_tokens else real_ids

    def _new_mark(self) -> str:
        return f"{self._prefix}{_random_letters(_SECRET_LETTERS)}{_MARK_END}"

    def _copy_with_marks(self, tokenizer: Tokenizer) -> Tokenizer:
        copy = Tokenizer(tokenizer.model)  # The two share the vocabulary's memory.
        copy.normalizer = tokenizer.normalizer
        copy.pre_tokenizer = tokenizer.pre_tokenizer
        # New ids begin at the vocabulary's size, so fillers take those that a vocabulary with gaps already uses.
        vocabulary = tokenizer.get_vocab(with_added_tokens=False)
        num_gaps = max(vocabulary.values(), default=-1) + 1 - len(vocabulary)
        fillers = [AddedToken(self._new_mark(), normalized=False) for _ in range(num_gaps)]
        tokens = [
            AddedToken(
                self.marks.get(token.content, token.content),
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for token in tokenizer.get_added_tokens_decoder().values()
        ]
        copy.add_tokens([*fillers, *tokens])
        return copy

    def _without_unmatched_marks(self, text: str) -> str:
        """Some tokens count only after a space, or as a word. Elsewhere they are text, and a mark must not show."""
        encoding: Encoding = self._tokenizer.encode_batch([text])[0]
        matched = set()
        for index, token in enumerate(encoding.ids):
            if token in self._mark_ids and (span := encoding.token_to_chars(index)):
                matched.add(text.find(self._prefix, span[0]))
        return self._any_mark.sub(lambda found: found[0] if found.start() in matched else self.unmark(found[0]), text)


def _is_control(token: AddedToken, named: Collection[str]) -> bool:
    """Many control tokens are not flagged as special. But digits, spaces, words and HTML are added tokens too."""
    if token.special:
        return True
    if _BRACKETED.fullmatch(token.content) and not _HTML_TAG.fullmatch(token.content):
        return True
    has_letters = any(char.isalpha() for char in token.content)
    has_signs = any(char in string.punctuation for char in token.content)
    return has_letters and has_signs and any(token.content in text for text in named)


def _spelled_by_character(tokenizer: Tokenizer, controls: dict[int, AddedToken]) -> dict[int, list[int]]:
    """A control token that is also a piece of the vocabulary can come out of plain text, as in Unigram models."""
    model = tokenizer.model
    pieces = {token_id: token.content for token_id, token in controls.items() if model.id_to_token(token_id)}
    # What the model gives for a character that it lacks stands for text.
    for unknown in _character_ids(model, "\U0010ffff"):
        pieces.pop(unknown, None)
    return {
        token_id: [piece for char in spelling for piece in _character_ids(model, char)]
        for token_id, spelling in pieces.items()
    }


def _character_ids(model: Model, char: str) -> list[int]:
    try:
        return [piece.id for piece in model.tokenize(char)]
    except Exception:  # The model has neither the character nor a token for unknown ones. It raises nothing narrower.
        return []


def _added_around(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The tokens that `add_special_tokens` puts before a text and after it."""
    encoding = tokenizer.encode("a")
    own = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else (encoding.ids, [])


def _random_letters(count: int) -> str:
    return "".join(secrets.choice(string.ascii_lowercase) for _ in range(count))
