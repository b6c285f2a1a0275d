"""Converts ERNIE's SentencePiece `tokenizer.model`, the only tokenizer of -Paddle checkpoints, to tokenizer.json."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from google.protobuf.message import DecodeError
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

from pdserve.common.errors import UserError
from pdserve.common.hub import sentencepiece_pb2 as pb

_SPACE = "▁"


class _Piece(NamedTuple):
    text: str
    score: float
    kind: pb.Piece.Kind


class _Token(msgspec.Struct):
    content: str
    special: bool = True


def convert(content: bytes, path: Path, settings: dict[str, Any], added_ids: dict[str, Any]) -> str:
    """Returns the text of a tokenizer.json. `content` was read from `path`, which errors name.

    `settings` is special_tokens_map.json updated with tokenizer_config.json, and `added_ids` is added_tokens.json.
    """
    pieces = _read_pieces(content, path, settings)
    try:
        added_tokens = _read_added_tokens(settings, added_ids)
        special_texts = _read_special_texts(settings)
    except (msgspec.ValidationError, TypeError) as error:
        raise UserError(f"the added or special tokens beside {path} are not valid: {error}") from error

    vocabulary = {piece.text: token_id for token_id, piece in enumerate(pieces)}
    # These tokens are matched in the text before any merging. The value says whether the token is special.
    unmerged = {piece.text: True for piece in pieces if piece.kind in (pb.Piece.UNKNOWN, pb.Piece.CONTROL)}
    unmerged |= {piece.text: False for piece in pieces if piece.kind == pb.Piece.USER_DEFINED}
    for token_id, token in sorted(added_tokens.items()):
        if vocabulary.setdefault(token.content, len(vocabulary)) != token_id:
            raise UserError(f"{token.content!r} is added as token {token_id}, which does not fit the tokens of {path}")
        unmerged[token.content] = token.special
    unmerged |= {text: True for text in special_texts if text in vocabulary}

    unknown = next((piece.text for piece in pieces if piece.kind == pb.Piece.UNKNOWN), None)
    tokenizer = Tokenizer(models.BPE(vocabulary, _merges(pieces), unk_token=unknown, fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
    tokenizer.decoder = decoders.Sequence([decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_tokens(
        [AddedToken(text, special=is_special, normalized=not is_special) for text, is_special in unmerged.items()]
    )
    return str(tokenizer.to_str())


def _read_pieces(content: bytes, path: Path, settings: dict[str, Any]) -> list[_Piece]:
    try:
        model = pb.Model.FromString(content)
        pieces = [_Piece(text=piece.text.decode(), score=piece.score, kind=piece.kind) for piece in model.pieces]
    except (DecodeError, UnicodeDecodeError) as error:
        raise UserError(f"cannot read {path} as a SentencePiece model: {error}") from error
    has_pieces = pieces and all(piece.text for piece in pieces)
    if not (has_pieces and model.HasField("trainer") and model.HasField("normalizer")):
        raise UserError(f"cannot read {path} as a SentencePiece model: its pieces or its settings are missing")
    if reason := _why_unsupported(model, settings):
        raise UserError(f"{path} {reason}, which is not supported; put the model's tokenizer.json beside it")
    return pieces


def _why_unsupported(model: pb.Model, settings: dict[str, Any]) -> str | None:
    normalizer = model.normalizer
    if model.trainer.algorithm != pb.Trainer.BPE:
        return "is not BPE"
    if normalizer.character_map or normalizer.removes_extra_spaces or not normalizer.escapes_spaces:
        return "normalizes text"
    if normalizer.adds_leading_space:
        return "adds a space to text"
    if settings.get("add_bos_token") or settings.get("add_eos_token"):
        return "adds tokens around text"
    return None


def _read_added_tokens(settings: dict[str, Any], added_ids: dict[str, Any]) -> dict[int, _Token]:
    """Returns the tokens by id. Where both files list an id, tokenizer_config.json wins."""
    tokens = {token_id: _Token(text) for text, token_id in msgspec.convert(added_ids, dict[str, int]).items()}
    return tokens | msgspec.convert(settings.get("added_tokens_decoder") or {}, dict[int, _Token], str_keys=True)


def _read_special_texts(settings: dict[str, Any]) -> list[str]:
    """Returns the texts of `eos_token` and its like, each of which may be given as text or as an object."""
    entries = [value for key, value in settings.items() if key.endswith("_token") and isinstance(value, str | dict)]
    entries += settings.get("additional_special_tokens") or ()
    tokens = msgspec.convert(entries, list[str | _Token])
    return [token if isinstance(token, str) else token.content for token in tokens]


def _merges(pieces: list[_Piece]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the piece with the best score, wherever that piece is split."""
    scores = {piece.text: piece.score for piece in pieces if piece.kind == pb.Piece.NORMAL}
    return [
        (text[:split], text[split:])
        for text in sorted(scores, key=lambda text: -scores[text])
        for split in range(len(text) - 1, 0, -1)
        if text[:split] in scores and text[split:] in scores
    ]
