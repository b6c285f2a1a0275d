"""Keeps a chat's control tokens apart from text that only spells them, so that a client cannot inject one.

Each control token gets a *mark*, which is a random string that no client knows. The chat template is compiled to write
marks. Its output goes to a copy of the tokenizer that has the marks in place of the control tokens. Everything else in
the output is therefore text, however the template has cut or joined it, and whatever the normalizer makes of it.
"""

import re
import secrets
import string
from collections.abc import Collection

from tokenizers import AddedToken, Encoding, Tokenizer
from tokenizers.models import Model

_BRACKETED = re.compile(r"<.+>|\[.+\]|◁.+▷")
_HTML_TAG = re.compile(r"</?[a-z][a-z0-9]*>")
# A mark's random part has only lowercase letters, which JSON and normalizers leave alone. It has no digits, because
# those are added tokens in some vocabularies.
_PREFIX_LETTERS = 6
_SECRET_LETTERS = 12
# A mark does not end in ">", because a normalizer would join that with an accent at the start of a client's text.
_MARK_END = "|"
_MAY_OVERLAP_A_MARK = re.compile(r"[a-z]+|.*<[a-z]*|[a-z]*\|.*", re.DOTALL)


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, trusted_texts: Collection[str] = ()) -> None:
        """`trusted_texts` give tokens their meaning. They are the templates, and the markers that the parsers know."""
        added = tokenizer.get_added_tokens_decoder()
        controls = {token_id: token for token_id, token in added.items() if _is_control(token, trusted_texts)}
        self._prefix = "<" + _random_letters(_PREFIX_LETTERS)
        self.marks = {token.content: self._new_mark() for token in controls.values()}
        self._spellings = {mark: spelling for spelling, mark in self.marks.items()}
        longest_first = sorted(self.marks, key=len, reverse=True)
        self._any_spelling = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._any_mark = re.compile(f"{self._prefix}[a-z]{{{_SECRET_LETTERS}}}{re.escape(_MARK_END)}")

        self._tokenizer = self._copy_with_marks(tokenizer)
        # Maps an id from the copy to the ids that the model gets. The copy numbers the added tokens differently.
        self._replacements = _spelled_by_character(tokenizer, controls)
        for token_id, token in added.items():
            copy_id = self._tokenizer.token_to_id(self.marks.get(token.content, token.content))
            assert copy_id is not None
            self._replacements[copy_id] = [token_id]
        self._mark_ids = frozenset(map(self._tokenizer.token_to_id, self._spellings))
        self._ids_before, self._ids_after = _special_ids_around_text(tokenizer)
        self._may_miss_marks = any(
            _may_prevent_a_match(token, tokenizer, is_control=token_id in controls) for token_id, token in added.items()
        )

    def mark(self, trusted: str) -> str:
        """Replaces the control tokens that a text spells with their marks. The text must not come from a client."""
        return self.marks.get(trusted) or self._any_spelling.sub(lambda match: self.marks[match[0]], trusted)

    def find_unmarked(self, text: str) -> str | None:
        """Returns the first control token that the text spells out, or None."""
        match = self._any_spelling.search(text)
        return match[0] if match else None

    def unmark(self, text: str) -> str:
        return self._any_mark.sub(lambda match: self._spellings.get(match[0], match[0]), text)

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """Tokenizes a template's output. Only marks become control tokens."""
        # The tokenizer's batch calls release the GIL, which its `encode` does not.
        ids: list[int] = self._tokenizer.encode_batch_fast([text])[0].ids
        if self._may_miss_marks and self._count_marks(ids) < text.count(self._prefix):
            repaired = self._without_unmatched_marks(text)
            if repaired != text:
                return self.encode(repaired, add_special_tokens=add_special_tokens)
        replacements = self._replacements
        real_ids = self._ids_before.copy() if add_special_tokens else []
        for token in ids:
            if token in replacements:
                real_ids += replacements[token]
            else:
                real_ids.append(token)
        return real_ids + self._ids_after if add_special_tokens else real_ids

    def _count_marks(self, ids: list[int]) -> int:
        return len([token for token in ids if token in self._mark_ids])

    def _new_mark(self) -> str:
        return f"{self._prefix}{_random_letters(_SECRET_LETTERS)}{_MARK_END}"

    def _copy_with_marks(self, tokenizer: Tokenizer) -> Tokenizer:
        copy = Tokenizer(tokenizer.model)  # The copy shares the vocabulary's memory with the original.
        copy.normalizer = tokenizer.normalizer
        copy.pre_tokenizer = tokenizer.pre_tokenizer
        # The ids of added tokens begin at the vocabulary's size. A vocabulary with gaps already uses some of those ids,
        # so filler tokens take them first.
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
        """Spells out the marks that the tokenizer does not match, because a mark must never reach the model as text.

        Some tokens match only after a space, or as a whole word. In other places they are ordinary text.
        """
        encoding: Encoding = self._tokenizer.encode_batch([text])[0]
        matched_starts = set()
        for index, token in enumerate(encoding.ids):
            if token in self._mark_ids and (span := encoding.token_to_chars(index)):
                matched_starts.add(text.find(self._prefix, span[0]))

        def unmark_if_unmatched(match: re.Match[str]) -> str:
            return match[0] if match.start() in matched_starts else self.unmark(match[0])

        return self._any_mark.sub(unmark_if_unmatched, text)


def _may_prevent_a_match(token: AddedToken, tokenizer: Tokenizer, *, is_control: bool) -> bool:
    """Returns whether this added token can cause a mark in a text to go unmatched."""
    if is_control:
        return bool(token.single_word or (token.normalized and tokenizer.normalizer is not None))
    return _MAY_OVERLAP_A_MARK.fullmatch(token.content) is not None


def _is_control(token: AddedToken, trusted_texts: Collection[str]) -> bool:
    """Decides whether an added token is a control token.

    The `special` flag is not enough, because many control tokens lack it. But not every added token is a control token
    either: some are digits, spaces, words or HTML.
    """
    if token.special:
        return True
    if _BRACKETED.fullmatch(token.content) and not _HTML_TAG.fullmatch(token.content):
        return True
    has_letters = any(char.isalpha() for char in token.content)
    has_punctuation = any(char in string.punctuation for char in token.content)
    return has_letters and has_punctuation and any(token.content in text for text in trusted_texts)


def _spelled_by_character(tokenizer: Tokenizer, controls: dict[int, AddedToken]) -> dict[int, list[int]]:
    """Maps each control token that is also in the base vocabulary to the ids of its single characters.

    Tokenizing plain text can yield such a token, as it does in Unigram models.
    """
    model = tokenizer.model
    pieces = {token_id: token.content for token_id, token in controls.items() if model.id_to_token(token_id)}
    # The token for an unknown character stands for real text, so it is left as it is.
    for unknown in _character_ids(model, "\U0010ffff"):
        pieces.pop(unknown, None)
    return {
        token_id: [piece for char in spelling for piece in _character_ids(model, char)]
        for token_id, spelling in pieces.items()
    }


def _character_ids(model: Model, char: str) -> list[int]:
    try:
        return [piece.id for piece in model.tokenize(char)]
    except Exception:
        # The vocabulary has neither the character nor a token for unknown ones. The library raises nothing narrower.
        return []


def _special_ids_around_text(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Returns the ids that `add_special_tokens` puts before a text, and those that it puts after it."""
    encoding = tokenizer.encode("a")
    text_indexes = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    if not text_indexes:
        return encoding.ids, []
    return encoding.ids[: text_indexes[0]], encoding.ids[text_indexes[-1] + 1 :]


def _random_letters(count: int) -> str:
    return "".join(secrets.choice(string.ascii_lowercase) for _ in range(count))
