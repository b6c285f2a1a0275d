from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Prompt(_message.Message):
    __slots__ = ("tokens", "salt", "media", "media_source")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SALT_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    MEDIA_SOURCE_FIELD_NUMBER: _ClassVar[int]
    tokens: bytes
    salt: bytes
    media: _containers.RepeatedCompositeFieldContainer[MediaSpan]
    media_source: str
    def __init__(self, tokens: _Optional[bytes] = ..., salt: _Optional[bytes] = ..., media: _Optional[_Iterable[_Union[MediaSpan, _Mapping]]] = ..., media_source: _Optional[str] = ...) -> None: ...

class MediaSpan(_message.Message):
    __slots__ = ("hash", "start", "rows", "columns", "time", "origin", "next_position")
    HASH_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    NEXT_POSITION_FIELD_NUMBER: _ClassVar[int]
    hash: bytes
    start: int
    rows: int
    columns: int
    time: int
    origin: int
    next_position: int
    def __init__(self, hash: _Optional[bytes] = ..., start: _Optional[int] = ..., rows: _Optional[int] = ..., columns: _Optional[int] = ..., time: _Optional[int] = ..., origin: _Optional[int] = ..., next_position: _Optional[int] = ...) -> None: ...

class MediaRequest(_message.Message):
    __slots__ = ("number", "hash")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    HASH_FIELD_NUMBER: _ClassVar[int]
    number: int
    hash: bytes
    def __init__(self, number: _Optional[int] = ..., hash: _Optional[bytes] = ...) -> None: ...

class MediaPiece(_message.Message):
    __slots__ = ("source", "number", "frames", "height", "width", "data", "refusal", "proof")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    source: str
    number: int
    frames: int
    height: int
    width: int
    data: bytes
    refusal: str
    proof: bytes
    def __init__(self, source: _Optional[str] = ..., number: _Optional[int] = ..., frames: _Optional[int] = ..., height: _Optional[int] = ..., width: _Optional[int] = ..., data: _Optional[bytes] = ..., refusal: _Optional[str] = ..., proof: _Optional[bytes] = ...) -> None: ...

class Peer(_message.Message):
    __slots__ = ("id", "address")
    ID_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    id: str
    address: str
    def __init__(self, id: _Optional[str] = ..., address: _Optional[str] = ...) -> None: ...

class Commands(_message.Message):
    __slots__ = ("starts", "releases", "cancels", "receipt", "proof")
    STARTS_FIELD_NUMBER: _ClassVar[int]
    RELEASES_FIELD_NUMBER: _ClassVar[int]
    CANCELS_FIELD_NUMBER: _ClassVar[int]
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    starts: _containers.RepeatedCompositeFieldContainer[Start]
    releases: _containers.RepeatedCompositeFieldContainer[Release]
    cancels: _containers.RepeatedScalarFieldContainer[int]
    receipt: bool
    proof: bytes
    def __init__(self, starts: _Optional[_Iterable[_Union[Start, _Mapping]]] = ..., releases: _Optional[_Iterable[_Union[Release, _Mapping]]] = ..., cancels: _Optional[_Iterable[int]] = ..., receipt: bool = ..., proof: _Optional[bytes] = ...) -> None: ...

class Start(_message.Message):
    __slots__ = ("attempt", "prompt", "prompt_len", "max_len", "stop_token_ids", "temperature", "top_k", "top_p", "seed", "prefiller", "holder", "borrow_min_tokens", "held", "traceparent", "itl_target_s", "suspect", "min_p", "logprobs", "prompt_logprobs", "rules", "tenant", "priority", "due_in_s", "loan_s", "overrun_s", "shared_tokens")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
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
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    ITL_TARGET_S_FIELD_NUMBER: _ClassVar[int]
    SUSPECT_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    RULES_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    DUE_IN_S_FIELD_NUMBER: _ClassVar[int]
    LOAN_S_FIELD_NUMBER: _ClassVar[int]
    OVERRUN_S_FIELD_NUMBER: _ClassVar[int]
    SHARED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    prompt: Prompt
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
    traceparent: str
    itl_target_s: float
    suspect: bool
    min_p: float
    logprobs: int
    prompt_logprobs: int
    rules: Rules
    tenant: int
    priority: int
    due_in_s: float
    loan_s: float
    overrun_s: float
    shared_tokens: int
    def __init__(self, attempt: _Optional[int] = ..., prompt: _Optional[_Union[Prompt, _Mapping]] = ..., prompt_len: _Optional[int] = ..., max_len: _Optional[int] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., seed: _Optional[int] = ..., prefiller: _Optional[_Union[Peer, _Mapping]] = ..., holder: _Optional[_Union[Peer, _Mapping]] = ..., borrow_min_tokens: _Optional[int] = ..., held: bool = ..., traceparent: _Optional[str] = ..., itl_target_s: _Optional[float] = ..., suspect: bool = ..., min_p: _Optional[float] = ..., logprobs: _Optional[int] = ..., prompt_logprobs: _Optional[int] = ..., rules: _Optional[_Union[Rules, _Mapping]] = ..., tenant: _Optional[int] = ..., priority: _Optional[int] = ..., due_in_s: _Optional[float] = ..., loan_s: _Optional[float] = ..., overrun_s: _Optional[float] = ..., shared_tokens: _Optional[int] = ...) -> None: ...

class Rules(_message.Message):
    __slots__ = ("biased_tokens", "biases", "repetition_penalty", "presence_penalty", "frequency_penalty", "min_tokens", "bad_words", "grammar", "reasoning", "allowed_tokens")
    BIASED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BIASES_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BAD_WORDS_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    REASONING_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    biased_tokens: _containers.RepeatedScalarFieldContainer[int]
    biases: _containers.RepeatedScalarFieldContainer[float]
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    min_tokens: int
    bad_words: _containers.RepeatedCompositeFieldContainer[Word]
    grammar: str
    reasoning: Reasoning
    allowed_tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, biased_tokens: _Optional[_Iterable[int]] = ..., biases: _Optional[_Iterable[float]] = ..., repetition_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., min_tokens: _Optional[int] = ..., bad_words: _Optional[_Iterable[_Union[Word, _Mapping]]] = ..., grammar: _Optional[str] = ..., reasoning: _Optional[_Union[Reasoning, _Mapping]] = ..., allowed_tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class Word(_message.Message):
    __slots__ = ("tokens",)
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class Reasoning(_message.Message):
    __slots__ = ("start", "end", "max_tokens")
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    start: _containers.RepeatedScalarFieldContainer[int]
    end: _containers.RepeatedScalarFieldContainer[int]
    max_tokens: int
    def __init__(self, start: _Optional[_Iterable[int]] = ..., end: _Optional[_Iterable[int]] = ..., max_tokens: _Optional[int] = ...) -> None: ...

class Release(_message.Message):
    __slots__ = ("attempt", "tokens")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, attempt: _Optional[int] = ..., tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("attempts", "positions", "tokens", "notices", "logprobs", "planned_s", "wants_receipt")
    ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    NOTICES_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PLANNED_S_FIELD_NUMBER: _ClassVar[int]
    WANTS_RECEIPT_FIELD_NUMBER: _ClassVar[int]
    attempts: _containers.RepeatedScalarFieldContainer[int]
    positions: _containers.RepeatedScalarFieldContainer[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    notices: _containers.RepeatedCompositeFieldContainer[Notice]
    logprobs: _containers.RepeatedCompositeFieldContainer[Logprobs]
    planned_s: float
    wants_receipt: bool
    def __init__(self, attempts: _Optional[_Iterable[int]] = ..., positions: _Optional[_Iterable[int]] = ..., tokens: _Optional[_Iterable[int]] = ..., notices: _Optional[_Iterable[_Union[Notice, _Mapping]]] = ..., logprobs: _Optional[_Iterable[_Union[Logprobs, _Mapping]]] = ..., planned_s: _Optional[float] = ..., wants_receipt: bool = ...) -> None: ...

class Logprobs(_message.Message):
    __slots__ = ("attempt", "position", "logprob", "rank", "top_tokens", "top_logprobs")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    position: int
    logprob: float
    rank: int
    top_tokens: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, attempt: _Optional[int] = ..., position: _Optional[int] = ..., logprob: _Optional[float] = ..., rank: _Optional[int] = ..., top_tokens: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class Notice(_message.Message):
    __slots__ = ("attempt", "kind", "detail", "path", "size_bytes", "duration_s", "tokens")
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
        CACHED: _ClassVar[Notice.Kind]
        DEAD_END: _ClassVar[Notice.Kind]
    KIND_UNSPECIFIED: Notice.Kind
    PREFILLING: Notice.Kind
    TRANSFERRING: Notice.Kind
    BORROWED: Notice.Kind
    HELD: Notice.Kind
    REFUSED: Notice.Kind
    CRASHED: Notice.Kind
    CRASHED_ALONE: Notice.Kind
    CACHED: Notice.Kind
    DEAD_END: Notice.Kind
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DURATION_S_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    kind: Notice.Kind
    detail: str
    path: str
    size_bytes: int
    duration_s: float
    tokens: int
    def __init__(self, attempt: _Optional[int] = ..., kind: _Optional[_Union[Notice.Kind, str]] = ..., detail: _Optional[str] = ..., path: _Optional[str] = ..., size_bytes: _Optional[int] = ..., duration_s: _Optional[float] = ..., tokens: _Optional[int] = ...) -> None: ...

class WatchRequest(_message.Message):
    __slots__ = ("proof",)
    PROOF_FIELD_NUMBER: _ClassVar[int]
    proof: bytes
    def __init__(self, proof: _Optional[bytes] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("state", "detail", "role", "running", "waiting", "kv_blocks_in_use", "kv_bytes_received", "prompt_tokens_computed", "backlog_tokens", "step_floor_s", "step_token_s", "paths", "transfers", "loan_failures", "last_loan_failure", "preemptions", "cache_queried_tokens", "cache_hit_tokens", "step_key_s", "step_overhead_s", "prompt_token_s", "prefill_s", "decode_tokens", "decode_keys", "max_num_seqs", "drafts", "draft_tokens", "accepted_drafts", "media_items_encoded", "step_pair_s", "late_tokens", "backlog_pairs", "unasked_tokens", "held_back", "startup_s", "number", "cached", "evicted")
    class PathsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class TransfersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: TransferTotals
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[TransferTotals, _Mapping]] = ...) -> None: ...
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
    TRANSFERS_FIELD_NUMBER: _ClassVar[int]
    LOAN_FAILURES_FIELD_NUMBER: _ClassVar[int]
    LAST_LOAN_FAILURE_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    CACHE_QUERIED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHE_HIT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STEP_KEY_S_FIELD_NUMBER: _ClassVar[int]
    STEP_OVERHEAD_S_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKEN_S_FIELD_NUMBER: _ClassVar[int]
    PREFILL_S_FIELD_NUMBER: _ClassVar[int]
    DECODE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DECODE_KEYS_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_SEQS_FIELD_NUMBER: _ClassVar[int]
    DRAFTS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_DRAFTS_FIELD_NUMBER: _ClassVar[int]
    MEDIA_ITEMS_ENCODED_FIELD_NUMBER: _ClassVar[int]
    STEP_PAIR_S_FIELD_NUMBER: _ClassVar[int]
    LATE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BACKLOG_PAIRS_FIELD_NUMBER: _ClassVar[int]
    UNASKED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HELD_BACK_FIELD_NUMBER: _ClassVar[int]
    STARTUP_S_FIELD_NUMBER: _ClassVar[int]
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
    transfers: _containers.MessageMap[str, TransferTotals]
    loan_failures: int
    last_loan_failure: str
    preemptions: int
    cache_queried_tokens: int
    cache_hit_tokens: int
    step_key_s: float
    step_overhead_s: float
    prompt_token_s: float
    prefill_s: float
    decode_tokens: int
    decode_keys: int
    max_num_seqs: int
    drafts: int
    draft_tokens: int
    accepted_drafts: _containers.RepeatedScalarFieldContainer[int]
    media_items_encoded: int
    step_pair_s: float
    late_tokens: int
    backlog_pairs: float
    unasked_tokens: int
    held_back: int
    startup_s: float
    number: int
    cached: _containers.RepeatedScalarFieldContainer[int]
    evicted: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, state: _Optional[str] = ..., detail: _Optional[str] = ..., role: _Optional[str] = ..., running: _Optional[int] = ..., waiting: _Optional[int] = ..., kv_blocks_in_use: _Optional[int] = ..., kv_bytes_received: _Optional[int] = ..., prompt_tokens_computed: _Optional[int] = ..., backlog_tokens: _Optional[int] = ..., step_floor_s: _Optional[float] = ..., step_token_s: _Optional[float] = ..., paths: _Optional[_Mapping[str, str]] = ..., transfers: _Optional[_Mapping[str, TransferTotals]] = ..., loan_failures: _Optional[int] = ..., last_loan_failure: _Optional[str] = ..., preemptions: _Optional[int] = ..., cache_queried_tokens: _Optional[int] = ..., cache_hit_tokens: _Optional[int] = ..., step_key_s: _Optional[float] = ..., step_overhead_s: _Optional[float] = ..., prompt_token_s: _Optional[float] = ..., prefill_s: _Optional[float] = ..., decode_tokens: _Optional[int] = ..., decode_keys: _Optional[int] = ..., max_num_seqs: _Optional[int] = ..., drafts: _Optional[int] = ..., draft_tokens: _Optional[int] = ..., accepted_drafts: _Optional[_Iterable[int]] = ..., media_items_encoded: _Optional[int] = ..., step_pair_s: _Optional[float] = ..., late_tokens: _Optional[int] = ..., backlog_pairs: _Optional[float] = ..., unasked_tokens: _Optional[int] = ..., held_back: _Optional[int] = ..., startup_s: _Optional[float] = ..., number: _Optional[int] = ..., cached: _Optional[_Iterable[int]] = ..., evicted: _Optional[_Iterable[int]] = ...) -> None: ...

class TransferTotals(_message.Message):
    __slots__ = ("loans", "size_bytes", "duration_s", "tokens")
    LOANS_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DURATION_S_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    loans: int
    size_bytes: int
    duration_s: float
    tokens: int
    def __init__(self, loans: _Optional[int] = ..., size_bytes: _Optional[int] = ..., duration_s: _Optional[float] = ..., tokens: _Optional[int] = ...) -> None: ...

class BorrowerMessage(_message.Message):
    __slots__ = ("request", "finished_reading", "proof")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    FINISHED_READING_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    request: LoanRequest
    finished_reading: bool
    proof: bytes
    def __init__(self, request: _Optional[_Union[LoanRequest, _Mapping]] = ..., finished_reading: bool = ..., proof: _Optional[bytes] = ...) -> None: ...

class LoanRequest(_message.Message):
    __slots__ = ("fingerprint", "prompt", "start", "compute", "holder", "traceparent", "itl_target_s", "tenant", "priority", "due_in_s", "shared_tokens")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_FIELD_NUMBER: _ClassVar[int]
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    ITL_TARGET_S_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    DUE_IN_S_FIELD_NUMBER: _ClassVar[int]
    SHARED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    fingerprint: str
    prompt: Prompt
    start: int
    compute: bool
    holder: Peer
    traceparent: str
    itl_target_s: float
    tenant: int
    priority: int
    due_in_s: float
    shared_tokens: int
    def __init__(self, fingerprint: _Optional[str] = ..., prompt: _Optional[_Union[Prompt, _Mapping]] = ..., start: _Optional[int] = ..., compute: bool = ..., holder: _Optional[_Union[Peer, _Mapping]] = ..., traceparent: _Optional[str] = ..., itl_target_s: _Optional[float] = ..., tenant: _Optional[int] = ..., priority: _Optional[int] = ..., due_in_s: _Optional[float] = ..., shared_tokens: _Optional[int] = ...) -> None: ...

class LenderMessage(_message.Message):
    __slots__ = ("grant", "chunk", "confirmation", "refusal")
    GRANT_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    CONFIRMATION_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    grant: Grant
    chunk: Chunk
    confirmation: Confirmation
    refusal: str
    def __init__(self, grant: _Optional[_Union[Grant, _Mapping]] = ..., chunk: _Optional[_Union[Chunk, _Mapping]] = ..., confirmation: _Optional[_Union[Confirmation, _Mapping]] = ..., refusal: _Optional[str] = ...) -> None: ...

class Grant(_message.Message):
    __slots__ = ("card", "key")
    CARD_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    card: bytes
    key: bytes
    def __init__(self, card: _Optional[bytes] = ..., key: _Optional[bytes] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("blocks", "end", "last", "recent_blocks")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    RECENT_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    blocks: _containers.RepeatedScalarFieldContainer[int]
    end: int
    last: bool
    recent_blocks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, blocks: _Optional[_Iterable[int]] = ..., end: _Optional[int] = ..., last: bool = ..., recent_blocks: _Optional[_Iterable[int]] = ...) -> None: ...

class Confirmation(_message.Message):
    __slots__ = ("end", "prompt_hash", "cached")
    END_FIELD_NUMBER: _ClassVar[int]
    PROMPT_HASH_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    end: int
    prompt_hash: bytes
    cached: int
    def __init__(self, end: _Optional[int] = ..., prompt_hash: _Optional[bytes] = ..., cached: _Optional[int] = ...) -> None: ...
