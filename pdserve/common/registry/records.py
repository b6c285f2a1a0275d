"""The records in the registry. They are JSON with a format version; readers ignore fields that they don't know."""

from enum import StrEnum

import msgspec

from pdserve.common.cache_shape import FULL_CACHE, CacheShape
from pdserve.common.identity import identify, set_fields
from pdserve.common.settings import Role

FORMAT_VERSION = 1
PROTOCOL_VERSION = 4
# A sequence that was running when an engine crashed is a suspect. Routers and nodes clear it after this many tokens:
# one from its prefill, and one from a decode step.
SUSPECT_TOKENS = 2


class NodeState(StrEnum):
    """Only a ready node is given work. A node reports the first four itself; routers conclude the rest."""

    READY = "ready"
    STALLED = "stalled"  # The node's engine is overdue.
    STOPPING = "stopping"
    ISOLATED = "isolated"  # No transport that the node may use reaches its peers.
    UNREACHABLE = "unreachable"
    INCOMPATIBLE = "incompatible"  # The node has another model or protocol.
    DRAINING = "draining"
    DRAINED = "drained"


class Fingerprint(msgspec.Struct, frozen=True):
    """All that decides a block's bytes. Nodes lend to each other only if the whole of it agrees."""

    # These two decide the text.
    weights: str  # the hash of the weight files' bytes, and of their quantization
    config: str  # the hash of the shapes, norms and RoPE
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
        """Describes each field in which the two differ."""
        differences = []
        for name in self.__struct_fields__:
            ours = getattr(self, name)
            theirs = getattr(other, name)
            if ours != theirs:
                differences.append(f"{name} {ours or 'none'} against {theirs or 'none'}")
        return differences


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
    started_at: float = 0.0  # In seconds since the epoch. It only breaks ties between versions of a model.
    served_model_aliases: tuple[str, ...] = ()  # the model's names after the first
    cache_shape: CacheShape = FULL_CACHE
    has_encoder: bool = False  # whether it takes images
    version: int = FORMAT_VERSION


class Assignment(msgspec.Struct, frozen=True):
    """The role that a node is to have, and whether it is to get work."""

    role: Role
    drained: bool = False
    retiring: bool = False  # The leader has drained the node in order to remove it.
    version: int = FORMAT_VERSION


class Event(msgspec.Struct, frozen=True):
    time: float  # In seconds since the epoch. It is only ever shown to people.
    kind: str
    message: str
    figures: dict[str, float] = {}  # For a decision of the planner, these are the figures behind it.


class Bounds(msgspec.Struct, frozen=True):
    """The minimum and the maximum number of nodes that the planner may give a pool."""

    # Format version 1 stores these under other names.
    min_nodes: int = msgspec.field(name="least")
    max_nodes: int = msgspec.field(name="most")

    def __post_init__(self) -> None:
        if not 1 <= self.min_nodes <= self.max_nodes:
            raise ValueError("the minimum number of nodes must be at least 1 and at most the maximum")

    def __str__(self) -> str:
        return f"{self.min_nodes} to {self.max_nodes} nodes"


class Wanted(msgspec.Struct, frozen=True):
    """One pool's desired state. Operators and the planner both change it, so each write is a compare-and-swap."""

    counts: dict[Role, int]
    pinned: dict[str, Role] = {}  # by node id, the roles that operators have given since the last `pdctl scale`
    frozen: bool = False  # While this is set, the planner leaves the counts alone.
    autoscale: Bounds | None = None
    # These are the counts and the bounds that the deployment last declared. When it declares others, those replace
    # `counts` or `autoscale`.
    first_counts: str = ""
    first_autoscale: Bounds | None = None
    serial: int = 0  # This rises with each change that is not the planner's.
    decision: Event | None = None  # the planner's last decision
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
