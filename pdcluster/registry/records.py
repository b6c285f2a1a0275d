"""The records in the registry. They are JSON with a format version; readers ignore fields that they don't know."""

import hashlib
from enum import StrEnum

import msgspec

from pdcluster.settings import Role

FORMAT_VERSION = 1
PROTOCOL_VERSION = 1
# Routers and nodes clear a suspect after this many tokens: one from its prefill, and one from a decode step.
SUSPECT_TOKENS = 2


class NodeState(StrEnum):
    """Only a ready node is given work. A node reports the first four itself; routers conclude the rest."""

    READY = "ready"
    STALLED = "stalled"  # its engine is overdue
    STOPPING = "stopping"
    ISOLATED = "isolated"  # no transport that it may use reaches its peers
    UNREACHABLE = "unreachable"
    INCOMPATIBLE = "incompatible"  # it has another tokenizer or protocol
    DRAINING = "draining"
    DRAINED = "drained"


class Fingerprint(msgspec.Struct, frozen=True):
    """All that decides a block's bytes. Nodes lend to each other only if the whole of it agrees."""

    weights: str
    config: str  # shapes, norms and RoPE
    kv_dtype: str
    block_size: int
    protocol: int = PROTOCOL_VERSION

    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()

    def same_model(self, other: "Fingerprint") -> bool:
        """Whether a stream that began under one may go on under the other."""
        return (self.weights, self.config) == (other.weights, other.config)

    def differences(self, other: "Fingerprint") -> list[str]:
        pairs = ((name, getattr(self, name), getattr(other, name)) for name in self.__struct_fields__)
        return [f"{name} {ours} against {theirs}" for name, ours, theirs in pairs if ours != theirs]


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
    version: int = FORMAT_VERSION


class Assignment(msgspec.Struct, frozen=True):
    """What is wanted of a node."""

    role: Role
    drained: bool = False
    retiring: bool = False  # drained by the leader, in order to be removed
    version: int = FORMAT_VERSION


class Wanted(msgspec.Struct, frozen=True):
    counts: dict[Role, int]
    first_counts: str = ""  # what the deployment declared when these were set; a change of that replaces them
    pinned: dict[str, Role] = {}  # roles that an operator has given to single nodes since
    version: int = FORMAT_VERSION

    def __post_init__(self) -> None:
        if self.counts.keys() != set(Role) or min(self.counts.values()) < 0:
            raise ValueError("each role needs a count of at least 0")


class Event(msgspec.Struct, frozen=True):
    time: float  # since the epoch; only ever shown to people
    kind: str
    message: str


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
