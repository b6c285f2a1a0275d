"""What a node's front and its engine process say to each other, as MessagePack over ZeroMQ."""

from enum import Enum

import msgspec

from pdserve.common.hub.download import ModelFiles
from pdserve.common.registry.records import Fingerprint
from pdserve.common.sampling import Logprobs, Rules, Sampling
from pdserve.common.settings import EngineSettings, Role
from pdserve.engine.step import Shape

MAX_GAP_TARGET_S = 1e30  # The scheduler's arithmetic must stay finite.


class Purpose(Enum):
    GENERATE = "generate"
    PREFILL = "prefill"  # a loan: compute what is missing, and lend it all
    SHARE = "share"  # a loan of only what is cached


class Launch(msgspec.Struct):
    """The engine process's config."""

    name: str
    log_level: str
    files: ModelFiles
    settings: EngineSettings
    token: str
    host: str
    advertise_host: str
    socket: str
    vitals_fd: int


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class About(Message):
    """Concerns one sequence, by a number that the front gave it."""

    id: int


# From the front.


class Submit(About):
    purpose: Purpose
    tokens: list[int]
    prompt_len: int = 0
    max_len: int = 0
    sampling: Sampling = Sampling()
    stop_token_ids: frozenset[int] = frozenset()
    borrow_min_tokens: int | None = None  # None: there is no lender
    held: bool = False
    suspect: bool = False
    lend_from: int = 0
    loan_key: bytes = b""
    gap_target_s: float = 0.0  # 0: none
    rules: Rules | None = None
    prompt_logprobs: int | None = None
    salt: bytes = b""
    tenant: int = 0
    priority: int = 0  # among its tenant's sequences, the lowest goes first
    deadline_s: float | None = None  # when its first token or its KV is due, by the host's monotonic clock
    loan_s: float = 0.0  # how long the router expects it to wait for a lender
    overrun_s: float = 0.0  # how much later than planned this node's tokens have been reaching the router


class Cancel(About):
    pass


class Read(About):
    """Copy a lender's blocks into the sequence's, from its block number `first` on."""

    card: bytes
    key: bytes
    blocks: list[int]
    first: int
    reply_to: int  # the id that the `ReadDone` goes to


class EndBorrow(About):
    confirmed: int  # KV up to this position is good; 0 if the loan failed
    cached: int = 0  # up to this position, the lender did not have to compute it


class Release(About):
    tokens: list[int]


class Confirm(About):
    pass


class Connect(About):
    """Prove a path to a peer. Answered like a `Read`."""

    card: bytes


class Time(About):
    """Time a made-up step. Only for an engine that serves nobody."""

    shape: Shape
    repeats: int


class SetRole(Message):
    role: Role


Command = Submit | Cancel | Read | EndBorrow | Release | Confirm | Connect | Time | SetRole


# From the engine.


class Sampled(About):
    position: int
    token: int
    last: bool
    logprobs: Logprobs | None = None
    planned_s: float = 0.0  # the time that its step was predicted to take


class Scored(About):
    """Prompt logprobs, from `position` on. After a preemption, some may come again."""

    position: int
    logprobs: list[Logprobs]


class Cached(About):
    tokens: int


class DeadEnd(About):
    """The sequence has ended, because its rules let no token follow."""

    reason: str


class Admitted(About):
    pass


class Evicted(About):
    """The sequence has ended while it borrowed, to make way for another tenant's. The front submits it again."""


class WantsLoan(About):
    """Blocks are reserved, and the KV from `start` to `end` is missing. Must be answered by `EndBorrow`."""

    start: int
    end: int


class ReadDone(About):
    error: str = ""
    path: str = ""
    size_bytes: int = 0
    duration_s: float = 0.0


class Held(About):
    pass


class Lendable(About):
    blocks: list[int]
    end: int
    last: bool


class Confirmed(About):
    end: int
    tokens_hash: bytes
    cached: int = 0


class Refused(About):
    reason: str


class Crashed(About):
    """Made by the front: the engine crashed while a step with this sequence ran."""

    alone: bool


class Timed(About):
    duration_s: float
    max_step_tokens: int
    steps_in_flight: int


class Ready(Message):
    backend: str
    gpus: list[str]
    fingerprint: Fingerprint
    vocab_size: int
    max_model_len: int
    kv_blocks: int
    kv_block_bytes: int
    card: bytes
    lookahead: int = 0  # how many tokens past its end a loan must name, since its KV depends on them


class Failed(Message):
    reason: str


class Load(Message):
    running: int = 0
    waiting: int = 0
    kv_blocks_in_use: int = 0
    backlog_tokens: int = 0
    prompt_tokens_computed: int = 0
    kv_bytes_received: int = 0
    preemptions: int = 0
    cache_queried_tokens: int = 0
    cache_hit_tokens: int = 0
    step_floor_s: float = 0.0
    step_token_s: float = 0.0
    step_key_s: float = 0.0
    step_overhead_s: float = 0.0
    prompt_token_s: float = 0.0
    prefill_s: float = 0.0
    decode_tokens: int = 0
    decode_keys: int = 0
    max_num_seqs: int = 0
    step_pair_s: float = 0.0
    backlog_pairs: float = 0.0
    late_tokens: int = 0
    unasked_tokens: int = 0
    held_back: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_drafts: list[int] = []


class CacheChanged(Message):
    cached: list[int]
    evicted: list[int]


Output = Sampled | Scored | Cached | DeadEnd
LoanEvent = WantsLoan | ReadDone | Lendable | Confirmed | Refused
SequenceEvent = Output | LoanEvent | Admitted | Evicted | Held | Crashed | Timed
Event = SequenceEvent | Ready | Failed | Load | CacheChanged
