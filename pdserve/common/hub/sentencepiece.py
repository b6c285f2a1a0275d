"""Makes a tokenizer.json of ERNIE's SentencePiece `tokenizer.model`, which is all that its -Paddle checkpoints have."""

import struct
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

from pdserve.common.errors import UserError

_SPACE = "▁"
_Kind = IntEnum("_Kind", "NORMAL UNKNOWN CONTROL USER_DEFINED UNUSED BYTE")


class _Piece(NamedTuple):
    text: str
    score: float
    kind: _Kind


class _Token(msgspec.Struct):
    content: str
    special: bool = True


def convert(content: bytes, path: Path, settings: dict[str, Any], added_ids: dict[str, Any]) -> str:
    """`content` was read from `path`, which errors name.

    `settings` is tokenizer_config.json over special_tokens_map.json, and `added_ids` is added_tokens.json.
    """
    pieces = _read_pieces(content, path, settings)
    vocabulary = {piece.text: token for token, piece in enumerate(pieces)}
    # Tokens that are found in the text before any merging, and whether each is special.
    whole = {piece.text: True for piece in pieces if piece.kind in (_Kind.UNKNOWN, _Kind.CONTROL)}
    whole |= {piece.text: False for piece in pieces if piece.kind == _Kind.USER_DEFINED}
    try:
        added = {token: _Token(text) for text, token in msgspec.convert(added_ids, dict[str, int]).items()}
        added |= msgspec.convert(settings.get("added_tokens_decoder") or {}, dict[int, _Token], str_keys=True)
        named = [value for key, value in settings.items() if key.endswith("_token") and isinstance(value, str | dict)]
        named = msgspec.convert([*named, *(settings.get("additional_special_tokens") or ())], list[str | _Token])
    except (msgspec.ValidationError, TypeError) as error:
        raise UserError(f"the added or special tokens beside {path} are not valid: {error}") from error
    for token, entry in sorted(added.items()):
        if vocabulary.setdefault(entry.content, len(vocabulary)) != token:
            raise UserError(f"{entry.content!r} is added as token {token}, which does not fit the tokens of {path}")
        whole[entry.content] = entry.special
    whole |= {text: True for name in named if (text := getattr(name, "content", name)) in vocabulary}

    unknown = next((piece.text for piece in pieces if piece.kind == _Kind.UNKNOWN), None)
    tokenizer = Tokenizer(models.BPE(vocabulary, _merges(pieces), unk_token=unknown, fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
    tokenizer.decoder = decoders.Sequence([decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_tokens([AddedToken(text, special=special, normalized=not special) for text, special in whole.items()])
    return str(tokenizer.to_str())


def _fields(message: bytes) -> list[tuple[int, Any]]:
    """By number, since the sentencepiece package's generated classes work only with the newest protobuf."""
    fields: Any = UnknownFieldSet(Empty.FromString(message))  # Its stubs do not know that it is a sequence.
    return [(field.field_number, field.data) for field in fields]


def _read_piece(message: bytes) -> _Piece:
    fields = dict(_fields(message))
    (score,) = struct.unpack("<f", struct.pack("<I", fields.get(2, 0)))
    return _Piece(fields[1].decode(), score, _Kind(fields.get(3, 1)))


def _read_pieces(content: bytes, path: Path, settings: dict[str, Any]) -> list[_Piece]:
    """The numbers and defaults are those of SentencePiece's sentencepiece_model.proto."""
    try:
        model = _fields(content)
        pieces = [_read_piece(message) for number, message in model if number == 1]
        trainer, normalizer = (dict(_fields(dict(model)[number])) for number in (2, 3))
    except (DecodeError, LookupError, TypeError, ValueError, AttributeError, struct.error) as error:
        raise UserError(f"cannot read {path} as a SentencePiece model: {error!r}") from error
    unsupported = {
        "is not BPE": trainer.get(3) != 2,
        "normalizes text": normalizer.get(2) or normalizer.get(4, True) or not normalizer.get(5, True),
        "adds a space to text": normalizer.get(3, True),
        "adds tokens around text": settings.get("add_bos_token") or settings.get("add_eos_token"),
    }
    if reason := next((reason for reason, holds in unsupported.items() if holds), None):
        raise UserError(f"{path} {reason}, which is not supported; put the model's tokenizer.json beside it")
    return pieces


def _merges(pieces: list[_Piece]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the piece with the best score, wherever it is split."""
    scores = {piece.text: piece.score for piece in pieces if piece.kind == _Kind.NORMAL}
    return [
        (piece[:split], piece[split:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for split in range(len(piece) - 1, 0, -1)
        if piece[:split] in scores and piece[split:] in scores
    ]
