from collections.abc import Iterable as _Iterable
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar

from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper

DESCRIPTOR: _descriptor.FileDescriptor

class Peer(_message.Message):
    __slots__ = ("address", "id")
    ID_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    id: str
    address: str
    def __init__(self, id: str | None = ..., address: str | None = ...) -> None: ...

class Orders(_message.Message):
    __slots__ = ("cancels", "releases", "starts")
    STARTS_FIELD_NUMBER: _ClassVar[int]
    RELEASES_FIELD_NUMBER: _ClassVar[int]
    CANCELS_FIELD_NUMBER: _ClassVar[int]
    starts: _containers.RepeatedCompositeFieldContainer[Start]
    releases: _containers.RepeatedCompositeFieldContainer[Release]
    cancels: _containers.RepeatedScalarFieldContainer[int]
    def __init__(
        self,
        starts: _Iterable[Start | _Mapping] | None = ...,
        releases: _Iterable[Release | _Mapping] | None = ...,
        cancels: _Iterable[int] | None = ...,
    ) -> None: ...

class Start(_message.Message):
    __slots__ = (
        "attempt",
        "borrow_min_tokens",
        "held",
        "holder",
        "max_len",
        "prefiller",
        "prompt_len",
        "seed",
        "stop_token_ids",
        "suspect",
        "temperature",
        "tokens",
        "top_k",
        "top_p",
    )
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LEN_FIELD_NUMBER: _ClassVar[int]
    MAX_LEN_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    PREFILLER_FIELD_NUMBER: _ClassVar[int]
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    BORROW_MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    SUSPECT_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    tokens: _containers.RepeatedScalarFieldContainer[int]
    prompt_len: int
    max_len: int
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    temperature: float
    top_k: int
    top_p: float
    seed: int
    prefiller: Peer
    holder: Peer
    borrow_min_tokens: int
    held: bool
    suspect: bool
    def __init__(
        self,
        attempt: int | None = ...,
        tokens: _Iterable[int] | None = ...,
        prompt_len: int | None = ...,
        max_len: int | None = ...,
        stop_token_ids: _Iterable[int] | None = ...,
        temperature: float | None = ...,
        top_k: int | None = ...,
        top_p: float | None = ...,
        seed: int | None = ...,
        prefiller: Peer | _Mapping | None = ...,
        holder: Peer | _Mapping | None = ...,
        borrow_min_tokens: int | None = ...,
        held: bool = ...,
        suspect: bool = ...,
    ) -> None: ...

class Release(_message.Message):
    __slots__ = ("attempt", "tokens")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, attempt: int | None = ..., tokens: _Iterable[int] | None = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("attempts", "notices", "positions", "tokens")
    ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    NOTICES_FIELD_NUMBER: _ClassVar[int]
    attempts: _containers.RepeatedScalarFieldContainer[int]
    positions: _containers.RepeatedScalarFieldContainer[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    notices: _containers.RepeatedCompositeFieldContainer[Notice]
    def __init__(
        self,
        attempts: _Iterable[int] | None = ...,
        positions: _Iterable[int] | None = ...,
        tokens: _Iterable[int] | None = ...,
        notices: _Iterable[Notice | _Mapping] | None = ...,
    ) -> None: ...

class Notice(_message.Message):
    __slots__ = ("attempt", "detail", "duration_s", "kind", "path", "size_bytes")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[Notice.Kind]
        PREFILLING: _ClassVar[Notice.Kind]
        TRANSFERRING: _ClassVar[Notice.Kind]
        BORROWED: _ClassVar[Notice.Kind]
        HELD: _ClassVar[Notice.Kind]
        REFUSED: _ClassVar[Notice.Kind]
        CRASHED: _ClassVar[Notice.Kind]
        CRASHED_ALONE: _ClassVar[Notice.Kind]

    KIND_UNSPECIFIED: Notice.Kind
    PREFILLING: Notice.Kind
    TRANSFERRING: Notice.Kind
    BORROWED: Notice.Kind
    HELD: Notice.Kind
    REFUSED: Notice.Kind
    CRASHED: Notice.Kind
    CRASHED_ALONE: Notice.Kind
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DURATION_S_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    kind: Notice.Kind
    detail: str
    path: str
    size_bytes: int
    duration_s: float
    def __init__(
        self,
        attempt: int | None = ...,
        kind: Notice.Kind | str | None = ...,
        detail: str | None = ...,
        path: str | None = ...,
        size_bytes: int | None = ...,
        duration_s: float | None = ...,
    ) -> None: ...

class WatchRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Report(_message.Message):
    __slots__ = (
        "backlog_tokens",
        "cached",
        "detail",
        "evicted",
        "kv_blocks_in_use",
        "kv_bytes_received",
        "number",
        "paths",
        "prompt_tokens_computed",
        "role",
        "running",
        "state",
        "step_floor_s",
        "step_token_s",
        "waiting",
    )
    class PathsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: str | None = ..., value: str | None = ...) -> None: ...

    STATE_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    KV_BLOCKS_IN_USE_FIELD_NUMBER: _ClassVar[int]
    KV_BYTES_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_COMPUTED_FIELD_NUMBER: _ClassVar[int]
    BACKLOG_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STEP_FLOOR_S_FIELD_NUMBER: _ClassVar[int]
    STEP_TOKEN_S_FIELD_NUMBER: _ClassVar[int]
    PATHS_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    EVICTED_FIELD_NUMBER: _ClassVar[int]
    state: str
    detail: str
    role: str
    running: int
    waiting: int
    kv_blocks_in_use: int
    kv_bytes_received: int
    prompt_tokens_computed: int
    backlog_tokens: int
    step_floor_s: float
    step_token_s: float
    paths: _containers.ScalarMap[str, str]
    number: int
    cached: _containers.RepeatedScalarFieldContainer[int]
    evicted: _containers.RepeatedScalarFieldContainer[int]
    def __init__(
        self,
        state: str | None = ...,
        detail: str | None = ...,
        role: str | None = ...,
        running: int | None = ...,
        waiting: int | None = ...,
        kv_blocks_in_use: int | None = ...,
        kv_bytes_received: int | None = ...,
        prompt_tokens_computed: int | None = ...,
        backlog_tokens: int | None = ...,
        step_floor_s: float | None = ...,
        step_token_s: float | None = ...,
        paths: _Mapping[str, str] | None = ...,
        number: int | None = ...,
        cached: _Iterable[int] | None = ...,
        evicted: _Iterable[int] | None = ...,
    ) -> None: ...

class BorrowerMessage(_message.Message):
    __slots__ = ("finished_reading", "request")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    FINISHED_READING_FIELD_NUMBER: _ClassVar[int]
    request: LoanRequest
    finished_reading: bool
    def __init__(
        self, request: LoanRequest | _Mapping | None = ..., finished_reading: bool = ...
    ) -> None: ...

class LoanRequest(_message.Message):
    __slots__ = ("compute", "fingerprint", "holder", "start", "tokens")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_FIELD_NUMBER: _ClassVar[int]
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    fingerprint: str
    tokens: _containers.RepeatedScalarFieldContainer[int]
    start: int
    compute: bool
    holder: Peer
    def __init__(
        self,
        fingerprint: str | None = ...,
        tokens: _Iterable[int] | None = ...,
        start: int | None = ...,
        compute: bool = ...,
        holder: Peer | _Mapping | None = ...,
    ) -> None: ...

class LenderMessage(_message.Message):
    __slots__ = ("chunk", "confirmation", "grant", "refusal")
    GRANT_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    CONFIRMATION_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    grant: Grant
    chunk: Chunk
    confirmation: Confirmation
    refusal: str
    def __init__(
        self,
        grant: Grant | _Mapping | None = ...,
        chunk: Chunk | _Mapping | None = ...,
        confirmation: Confirmation | _Mapping | None = ...,
        refusal: str | None = ...,
    ) -> None: ...

class Grant(_message.Message):
    __slots__ = ("card", "key")
    CARD_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    card: bytes
    key: bytes
    def __init__(self, card: bytes | None = ..., key: bytes | None = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("blocks", "end", "last")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    blocks: _containers.RepeatedScalarFieldContainer[int]
    end: int
    last: bool
    def __init__(
        self, blocks: _Iterable[int] | None = ..., end: int | None = ..., last: bool = ...
    ) -> None: ...

class Confirmation(_message.Message):
    __slots__ = ("end", "tokens_hash")
    END_FIELD_NUMBER: _ClassVar[int]
    TOKENS_HASH_FIELD_NUMBER: _ClassVar[int]
    end: int
    tokens_hash: bytes
    def __init__(self, end: int | None = ..., tokens_hash: bytes | None = ...) -> None: ...
