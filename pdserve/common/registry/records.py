"""The records in the registry. They are JSON with a format version; readers ignore fields that they don't know."""

from enum import StrEnum

import msgspec

from pdserve.common.identity import identify, set_fields
from pdserve.common.settings import Role

FORMAT_VERSION = 1
PROTOCOL_VERSION = 3
# Routers and nodes clear a suspect after this many tokens: one from its prefill, and one from a decode step.
SUSPECT_TOKENS = 2


class NodeState(StrEnum):
    """Only a ready node is given work. A node reports the first four itself; routers conclude the rest."""

    READY = "ready"
    STALLED = "stalled"  # its engine is overdue
    STOPPING = "stopping"
    ISOLATED = "isolated"  # no transport that it may use reaches its peers
    UNREACHABLE = "unreachable"
    INCOMPATIBLE = "incompatible"  # it has another model or protocol
    DRAINING = "draining"
    DRAINED = "drained"


class Fingerprint(msgspec.Struct, frozen=True):
    """All that decides a block's bytes. Nodes lend to each other only if the whole of it agrees."""

    # These two decide the text.
    weights: str  # the files' bytes, and their quantization
    config: str  # shapes, norms and RoPE
    # The rest decide only how KV is laid out and moved.
    kv_dtype: str
    block_size: int
    protocol: int = PROTOCOL_VERSION
    predictor: str = ""  # the weights of the layer for multi-token prediction, if blocks hold its KV

    def digest(self) -> str:
        # The protocol's default moves with each release, so it must not be left out as other defaults are.
        return identify("fingerprint", set_fields(self) | {"protocol": self.protocol})

    def same_model(self, other: "Fingerprint") -> bool:
        """Whether a stream that began under one may go on under the other."""
        return (self.weights, self.config) == (other.weights, other.config)

    def differences(self, other: "Fingerprint") -> list[str]:
        pairs = ((name, getattr(self, name), getattr(other, name)) for name in self.__struct_fields__)
        return [f"{name} {ours or 'none'} against {theirs or 'none'}" for name, ours, theirs in pairs if ours != theirs]


class Member(msgspec.Struct, frozen=True):
    """What stays true of a node while it runs."""

    id: str
    address: str
    host: str
    pod: str | None
    pid: int
    backend: str
    gpus: list[str]
    model: str
    served_model_name: str
    revision: str
    tokenizer: str
    fingerprint: Fingerprint
    max_model_len: int
    kv_blocks: int
    kv_block_bytes: int
    tensor_parallel_size: int = 1
    requested_revision: str = ""  # its --revision, which led to the commit in `revision`
    config_file: str = ""  # the hash of its config.json
    prompt_files: str = ""  # the hash of its chat templates, special tokens and sampling defaults
    started_at: float = 0.0  # since the epoch; it only breaks ties between versions of a model
    version: int = FORMAT_VERSION


class Assignment(msgspec.Struct, frozen=True):
    """What is wanted of a node."""

    role: Role
    drained: bool = False
    retiring: bool = False  # drained by the leader, in order to be removed
    version: int = FORMAT_VERSION


class Event(msgspec.Struct, frozen=True):
    time: float  # since the epoch; only ever shown to people
    kind: str
    message: str
    figures: dict[str, float] = {}  # those behind a decision of the planner


class Bounds(msgspec.Struct, frozen=True):
    """How few and how many nodes the planner may give a pool."""

    least: int
    most: int

    def __post_init__(self) -> None:
        if not 1 <= self.least <= self.most:
            raise ValueError("the least must be from 1 to the most")

    def __str__(self) -> str:
        return f"{self.least} to {self.most} nodes"


class Wanted(msgspec.Struct, frozen=True):
    """What is wanted of one pool. Operators and the planner both change it, so each write names what it replaces."""

    counts: dict[Role, int]
    pinned: dict[str, Role] = {}  # roles that an operator has given to single nodes since the last scale
    frozen: bool = False  # the planner leaves the counts alone
    autoscale: Bounds | None = None
    # What the deployment declared when the counts, and the bounds, were set. A change of that replaces them.
    first_counts: str = ""
    first_autoscale: Bounds | None = None
    serial: int = 0  # rises with each change that is not the planner's
    decision: Event | None = None  # the planner's last
    version: int = FORMAT_VERSION

    def __post_init__(self) -> None:
        if self.counts.keys() != set(Role) or min(self.counts.values()) < 0:
            raise ValueError("each role needs a count of at least 0")


class History(msgspec.Struct, frozen=True):
    """The leader's latest events, for routers that start later."""

    events: list[Event]
    version: int = FORMAT_VERSION


class Leader(msgspec.Struct, frozen=True):
    name: str
    id: str
    version: int = FORMAT_VERSION


class SharedToken(msgspec.Struct, frozen=True):
    token: str
    version: int = FORMAT_VERSION
