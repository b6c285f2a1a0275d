"""The commands that an engine takes, and the events that it sends back to its client."""

from enum import Enum

import msgspec

from pdserve.common.cache_shape import FULL_CACHE, CacheShape
from pdserve.common.hub.download import ModelFiles
from pdserve.common.media import Pixels
from pdserve.common.prompt import Prompt
from pdserve.common.registry.records import Fingerprint
from pdserve.common.sampling import Logprobs, Rules, Sampling
from pdserve.common.settings import EngineSettings, Role
from pdserve.engine.step import Shape

MAX_ITL_TARGET_S = 1e30  # The scheduler's arithmetic must stay finite.


class Purpose(Enum):
    GENERATE = "generate"
    PREFILL = "prefill"  # A loan that computes what is missing, and lends all of it.
    SHARE = "share"  # A loan of only what is cached.


class Launch(msgspec.Struct):
    """The config of an engine process."""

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


class SequenceMessage(Message):
    """Concerns one sequence, by the id that the client gave it."""

    id: int


# Commands


class Submit(SequenceMessage):
    """Starts a sequence or a loan."""

    purpose: Purpose
    prompt: Prompt
    prompt_len: int = 0  # The tokens of `prompt` after this many were generated before a resume.
    max_len: int = 0  # The sequence ends when it has this many tokens.
    sampling: Sampling = Sampling()
    stop_token_ids: frozenset[int] = frozenset()
    rules: Rules | None = None
    prompt_logprobs: int | None = None

    borrow_min_tokens: int | None = None  # It borrows KV if at least this many tokens are uncached. None: no lender.
    held: bool = False  # It gets its KV, and then waits for a `Release`.
    suspect: bool = False  # It was in a step that crashed an engine.
    lend_from: int = 0  # A loan's borrower has the KV below this position already.
    loan_key: bytes = b""
    shared_tokens: int = 0  # Some node has cached an earlier prompt that began with this many of its tokens.

    tenant: int = 0
    priority: int = 0  # Among one tenant's sequences, the lowest goes first.
    itl_target_s: float = 0.0  # 0 means no target.
    deadline_s: float | None = None  # Its first token or its KV is due at this time, by the host's monotonic clock.
    loan_s: float = 0.0  # The router expects it to wait this long for its lender.
    overrun_s: float = 0.0  # This node's tokens have been reaching the router this much later than planned.


class Cancel(SequenceMessage):
    pass


class Read(SequenceMessage):
    """Copies a lender's blocks into the sequence's blocks, from the index `first` of its block table on."""

    card: bytes
    key: bytes
    blocks: list[int]
    first: int
    reply_to: int  # The `ReadDone` goes to this id.
    recent_end: int = 0  # Unless this is 0, the blocks are instead the window or the state at this position.


class EndBorrow(SequenceMessage):
    confirmed: int  # The KV below this position is good. It is 0 if the loan failed.
    cached: int = 0  # The lender did not have to compute the KV below this position.


class Media(SequenceMessage):
    """Answers `WantsMedia` for one item, with its pixels or an error."""

    hash: bytes
    pixels: Pixels | None = None
    error: str = ""


class Release(SequenceMessage):
    """Lets a held sequence run, after these further tokens."""

    tokens: list[int]


class Confirm(SequenceMessage):
    """Asks whether a loan still stands, now that its borrower has read it. `Confirmed` or `Refused` answers."""


class Connect(SequenceMessage):
    """Proves a transfer path to a peer. `ReadDone` answers."""

    card: bytes


class Time(SequenceMessage):
    """Times a dummy step. This is only for an engine that serves nobody."""

    shape: Shape
    repeats: int


class SetRole(Message):
    role: Role


Command = Submit | Cancel | Read | EndBorrow | Media | Release | Confirm | Connect | Time | SetRole


# Events


class Sampled(SequenceMessage):
    position: int
    token: int
    last: bool
    logprobs: Logprobs | None = None
    planned_s: float = 0.0  # The time that its step was predicted to take.


class Scored(SequenceMessage):
    """Prompt logprobs, from `position` on. After a preemption, some may come again."""

    position: int
    logprobs: list[Logprobs]


class Cached(SequenceMessage):
    """Some node's cache had the KV of this many leading tokens."""

    tokens: int


class DeadEnd(SequenceMessage):
    """The sequence has ended, because its rules let no token follow."""

    reason: str


class Admitted(SequenceMessage):
    """The sequence has its blocks."""


class Evicted(SequenceMessage):
    """The sequence has ended while it borrowed, to make way for another tenant's. The client submits it again."""


class WantsLoan(SequenceMessage):
    """Blocks are reserved, and the KV from `start` to `end` is missing. `EndBorrow` must answer."""

    start: int
    end: int


class WantsMedia(SequenceMessage):
    """The sequence cannot go on without the pixels of these items. `Media` must answer for each."""

    hashes: list[bytes]


class ReadDone(SequenceMessage):
    error: str = ""
    path: str = ""
    size_bytes: int = 0
    duration_s: float = 0.0


class Held(SequenceMessage):
    """A held sequence has its KV."""


class Lendable(SequenceMessage):
    """The borrower may read these further blocks of a loan, which hold the KV up to the position `end`."""

    blocks: list[int]
    end: int
    last: bool
    recent_blocks: list[int] = []  # The window or the state at `end`. They come with the last blocks.


class Confirmed(SequenceMessage):
    end: int
    prompt_hash: bytes
    cached: int = 0


class Refused(SequenceMessage):
    """A loan has ended without a confirmation, or a sequence because it cannot have its media."""

    reason: str


class Crashed(SequenceMessage):
    """The engine crashed while a step with this sequence ran. The client makes this event itself."""

    alone: bool


class Timed(SequenceMessage):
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
    lookahead: int = 0  # A loan must name this many tokens past its end, since its KV depends on them.
    cache_shape: CacheShape = FULL_CACHE
    max_item_tokens: int = 0  # The size of the largest media item that it takes. It is 0 with no encoder.


class Failed(Message):
    """The engine could not start."""

    reason: str


class Load(Message):
    """Each field is copied to the field of the same name in a `Report`. proto/node.proto describes them."""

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
    media_items_encoded: int = 0


class CacheChanged(Message):
    """The short hashes of the blocks that have entered and left the prefix cache."""

    cached: list[int]
    evicted: list[int]


Output = Sampled | Scored | Cached | DeadEnd
LoanEvent = WantsLoan | ReadDone | Lendable | Confirmed | Refused
SequenceEvent = Output | LoanEvent | WantsMedia | Admitted | Evicted | Held | Crashed | Timed
Event = SequenceEvent | Ready | Failed | Load | CacheChanged
