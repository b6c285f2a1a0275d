"""What a router knows of one node: its record, its last report, and the work sent since."""

from collections import deque
from dataclasses import dataclass, field

from pdcluster.registry.records import Assignment, Member, NodeState
from pdcluster.wire import node_pb2 as pb

# Work placed this long before a report arrived is taken to be in that report.
_REPORT_LAG_S = 0.03
CONNECTING = "connecting"


@dataclass(eq=False)
class NodeView:
    member: Member
    assignment: Assignment
    report: pb.Report = field(default_factory=pb.Report)
    unreachable: str = CONNECTING  # why, or empty
    incompatible: str = ""
    model_key: str = ""
    cached: set[int] = field(default_factory=set)
    # From the report, which is slow to read for every node in every placement.
    prompt_token_s: float = 0.0
    step_floor_s: float = 0.0
    free_tokens: int = 0
    sequences: int = 0
    wait_s: float = 0.0  # how long a new prompt would wait behind those that the node has yet to compute
    # Reports count the work of every router, but only up to a moment ago: (when, sequences, prompt tokens).
    _unreported: deque[tuple[float, int, int]] = field(default_factory=deque)

    def __post_init__(self) -> None:
        self._digest()

    @property
    def name(self) -> str:
        return f"{self.member.id} ({self.member.pod})" if self.member.pod else self.member.id

    @property
    def state(self) -> NodeState:
        if self.incompatible:
            return NodeState.INCOMPATIBLE
        if self.unreachable:
            return NodeState.UNREACHABLE
        if self.assignment.drained and self.report.state == NodeState.READY:
            return NodeState.DRAINING if self.sequences else NodeState.DRAINED
        return NodeState(self.report.state)

    @property
    def detail(self) -> str:
        return self.incompatible or self.unreachable or self.report.detail

    def note_work(self, now: float, sequences: int, tokens: int) -> None:
        self._unreported.append((now, sequences, tokens))
        self.sequences += sequences
        self.wait_s += tokens * self.prompt_token_s

    def take_report(self, report: pb.Report, now: float) -> None:
        if report.number == 0:
            self.cached.clear()
        self.cached.update(report.cached)
        self.cached.difference_update(report.evicted)
        self.report, self.unreachable = report, ""
        while self._unreported and self._unreported[0][0] < now - _REPORT_LAG_S:
            self._unreported.popleft()
        self._digest()

    def _digest(self) -> None:
        report = self.report
        self.prompt_token_s, self.step_floor_s = report.prompt_token_s, report.step_floor_s
        self.free_tokens = (self.member.kv_blocks - report.kv_blocks_in_use) * self.member.fingerprint.block_size
        self.sequences = report.running + report.waiting + sum([work[1] for work in self._unreported])
        self.wait_s = (report.backlog_tokens + sum([work[2] for work in self._unreported])) * self.prompt_token_s
