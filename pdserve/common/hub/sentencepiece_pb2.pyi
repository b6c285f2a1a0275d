from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Model(_message.Message):
    __slots__ = ("pieces", "trainer", "normalizer")
    PIECES_FIELD_NUMBER: _ClassVar[int]
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    NORMALIZER_FIELD_NUMBER: _ClassVar[int]
    pieces: _containers.RepeatedCompositeFieldContainer[Piece]
    trainer: Trainer
    normalizer: Normalizer
    def __init__(self, pieces: _Optional[_Iterable[_Union[Piece, _Mapping]]] = ..., trainer: _Optional[_Union[Trainer, _Mapping]] = ..., normalizer: _Optional[_Union[Normalizer, _Mapping]] = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("text", "score", "kind")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        NORMAL: _ClassVar[Piece.Kind]
        UNKNOWN: _ClassVar[Piece.Kind]
        CONTROL: _ClassVar[Piece.Kind]
        USER_DEFINED: _ClassVar[Piece.Kind]
        UNUSED: _ClassVar[Piece.Kind]
        BYTE: _ClassVar[Piece.Kind]
    NORMAL: Piece.Kind
    UNKNOWN: Piece.Kind
    CONTROL: Piece.Kind
    USER_DEFINED: Piece.Kind
    UNUSED: Piece.Kind
    BYTE: Piece.Kind
    TEXT_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    text: bytes
    score: float
    kind: Piece.Kind
    def __init__(self, text: _Optional[bytes] = ..., score: _Optional[float] = ..., kind: _Optional[_Union[Piece.Kind, str]] = ...) -> None: ...

class Trainer(_message.Message):
    __slots__ = ("algorithm",)
    class Algorithm(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNIGRAM: _ClassVar[Trainer.Algorithm]
        BPE: _ClassVar[Trainer.Algorithm]
    UNIGRAM: Trainer.Algorithm
    BPE: Trainer.Algorithm
    ALGORITHM_FIELD_NUMBER: _ClassVar[int]
    algorithm: Trainer.Algorithm
    def __init__(self, algorithm: _Optional[_Union[Trainer.Algorithm, str]] = ...) -> None: ...

class Normalizer(_message.Message):
    __slots__ = ("character_map", "adds_leading_space", "removes_extra_spaces", "escapes_spaces")
    CHARACTER_MAP_FIELD_NUMBER: _ClassVar[int]
    ADDS_LEADING_SPACE_FIELD_NUMBER: _ClassVar[int]
    REMOVES_EXTRA_SPACES_FIELD_NUMBER: _ClassVar[int]
    ESCAPES_SPACES_FIELD_NUMBER: _ClassVar[int]
    character_map: bytes
    adds_leading_space: bool
    removes_extra_spaces: bool
    escapes_spaces: bool
    def __init__(self, character_map: _Optional[bytes] = ..., adds_leading_space: bool = ..., removes_extra_spaces: bool = ..., escapes_spaces: bool = ...) -> None: ...
