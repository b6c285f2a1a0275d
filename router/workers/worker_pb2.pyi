from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class LatencySamples(_message.Message):
    __slots__ = ("first_tokens", "ends")
    class FirstToken(_message.Message):
        __slots__ = ("at", "ttft_s")
        AT_FIELD_NUMBER: _ClassVar[int]
        TTFT_S_FIELD_NUMBER: _ClassVar[int]
        at: float
        ttft_s: float
        def __init__(self, at: _Optional[float] = ..., ttft_s: _Optional[float] = ...) -> None: ...
    class RequestEnd(_message.Message):
        __slots__ = ("at", "ttft_s", "itl_s")
        AT_FIELD_NUMBER: _ClassVar[int]
        TTFT_S_FIELD_NUMBER: _ClassVar[int]
        ITL_S_FIELD_NUMBER: _ClassVar[int]
        at: float
        ttft_s: float
        itl_s: float
        def __init__(self, at: _Optional[float] = ..., ttft_s: _Optional[float] = ..., itl_s: _Optional[float] = ...) -> None: ...
    FIRST_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ENDS_FIELD_NUMBER: _ClassVar[int]
    first_tokens: _containers.RepeatedCompositeFieldContainer[LatencySamples.FirstToken]
    ends: _containers.RepeatedCompositeFieldContainer[LatencySamples.RequestEnd]
    def __init__(self, first_tokens: _Optional[_Iterable[_Union[LatencySamples.FirstToken, _Mapping]]] = ..., ends: _Optional[_Iterable[_Union[LatencySamples.RequestEnd, _Mapping]]] = ...) -> None: ...

class CountsRequest(_message.Message):
    __slots__ = ("kind",)
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        METRICS: _ClassVar[CountsRequest.Kind]
        STREAMS: _ClassVar[CountsRequest.Kind]
    METRICS: CountsRequest.Kind
    STREAMS: CountsRequest.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    kind: CountsRequest.Kind
    def __init__(self, kind: _Optional[_Union[CountsRequest.Kind, str]] = ...) -> None: ...

class Counts(_message.Message):
    __slots__ = ("metrics", "streams")
    class Series(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class StreamsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    METRICS_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    metrics: _containers.RepeatedCompositeFieldContainer[Counts.Series]
    streams: _containers.ScalarMap[str, int]
    def __init__(self, metrics: _Optional[_Iterable[_Union[Counts.Series, _Mapping]]] = ..., streams: _Optional[_Mapping[str, int]] = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("charges", "admissions")
    class Charge(_message.Message):
        __slots__ = ("digest", "tokens")
        DIGEST_FIELD_NUMBER: _ClassVar[int]
        TOKENS_FIELD_NUMBER: _ClassVar[int]
        digest: str
        tokens: int
        def __init__(self, digest: _Optional[str] = ..., tokens: _Optional[int] = ...) -> None: ...
    class Admission(_message.Message):
        __slots__ = ("digest", "counted")
        DIGEST_FIELD_NUMBER: _ClassVar[int]
        COUNTED_FIELD_NUMBER: _ClassVar[int]
        digest: str
        counted: bool
        def __init__(self, digest: _Optional[str] = ..., counted: bool = ...) -> None: ...
    CHARGES_FIELD_NUMBER: _ClassVar[int]
    ADMISSIONS_FIELD_NUMBER: _ClassVar[int]
    charges: _containers.RepeatedCompositeFieldContainer[Batch.Charge]
    admissions: _containers.RepeatedCompositeFieldContainer[Batch.Admission]
    def __init__(self, charges: _Optional[_Iterable[_Union[Batch.Charge, _Mapping]]] = ..., admissions: _Optional[_Iterable[_Union[Batch.Admission, _Mapping]]] = ...) -> None: ...

class BatchReply(_message.Message):
    __slots__ = ("debts_s", "verdicts")
    DEBTS_S_FIELD_NUMBER: _ClassVar[int]
    VERDICTS_FIELD_NUMBER: _ClassVar[int]
    debts_s: _containers.RepeatedScalarFieldContainer[float]
    verdicts: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, debts_s: _Optional[_Iterable[float]] = ..., verdicts: _Optional[_Iterable[bytes]] = ...) -> None: ...

class ResponseKey(_message.Message):
    __slots__ = ("digest", "response_id")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_ID_FIELD_NUMBER: _ClassVar[int]
    digest: str
    response_id: str
    def __init__(self, digest: _Optional[str] = ..., response_id: _Optional[str] = ...) -> None: ...

class SaveRequest(_message.Message):
    __slots__ = ("key", "value")
    KEY_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    key: ResponseKey
    value: bytes
    def __init__(self, key: _Optional[_Union[ResponseKey, _Mapping]] = ..., value: _Optional[bytes] = ...) -> None: ...

class LoadReply(_message.Message):
    __slots__ = ("value",)
    VALUE_FIELD_NUMBER: _ClassVar[int]
    value: bytes
    def __init__(self, value: _Optional[bytes] = ...) -> None: ...

class DeleteReply(_message.Message):
    __slots__ = ("existed",)
    EXISTED_FIELD_NUMBER: _ClassVar[int]
    existed: bool
    def __init__(self, existed: bool = ...) -> None: ...

class Header(_message.Message):
    __slots__ = ("name", "value")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    name: bytes
    value: bytes
    def __init__(self, name: _Optional[bytes] = ..., value: _Optional[bytes] = ...) -> None: ...

class RequestHead(_message.Message):
    __slots__ = ("http_version", "method", "scheme", "root_path", "path", "raw_path", "query_string", "headers", "asgi")
    class AsgiEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    HTTP_VERSION_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    SCHEME_FIELD_NUMBER: _ClassVar[int]
    ROOT_PATH_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    RAW_PATH_FIELD_NUMBER: _ClassVar[int]
    QUERY_STRING_FIELD_NUMBER: _ClassVar[int]
    HEADERS_FIELD_NUMBER: _ClassVar[int]
    ASGI_FIELD_NUMBER: _ClassVar[int]
    http_version: str
    method: str
    scheme: str
    root_path: str
    path: str
    raw_path: bytes
    query_string: bytes
    headers: _containers.RepeatedCompositeFieldContainer[Header]
    asgi: _containers.ScalarMap[str, str]
    def __init__(self, http_version: _Optional[str] = ..., method: _Optional[str] = ..., scheme: _Optional[str] = ..., root_path: _Optional[str] = ..., path: _Optional[str] = ..., raw_path: _Optional[bytes] = ..., query_string: _Optional[bytes] = ..., headers: _Optional[_Iterable[_Union[Header, _Mapping]]] = ..., asgi: _Optional[_Mapping[str, str]] = ...) -> None: ...

class ResponseHead(_message.Message):
    __slots__ = ("status", "headers")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    HEADERS_FIELD_NUMBER: _ClassVar[int]
    status: int
    headers: _containers.RepeatedCompositeFieldContainer[Header]
    def __init__(self, status: _Optional[int] = ..., headers: _Optional[_Iterable[_Union[Header, _Mapping]]] = ...) -> None: ...

class Body(_message.Message):
    __slots__ = ("data", "has_more")
    DATA_FIELD_NUMBER: _ClassVar[int]
    HAS_MORE_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    has_more: bool
    def __init__(self, data: _Optional[bytes] = ..., has_more: bool = ...) -> None: ...

class RequestPart(_message.Message):
    __slots__ = ("head", "body")
    HEAD_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    head: RequestHead
    body: Body
    def __init__(self, head: _Optional[_Union[RequestHead, _Mapping]] = ..., body: _Optional[_Union[Body, _Mapping]] = ...) -> None: ...

class ResponsePart(_message.Message):
    __slots__ = ("head", "body")
    HEAD_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    head: ResponseHead
    body: Body
    def __init__(self, head: _Optional[_Union[ResponseHead, _Mapping]] = ..., body: _Optional[_Union[Body, _Mapping]] = ...) -> None: ...
