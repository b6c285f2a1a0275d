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
    # Reports count the work of every router, but only up to a moment ago: (when, sequences, prompt tokens).
    _unreported: deque[tuple[float, int, int]] = field(default_factory=deque)
    _unreported_sequences: int = 0
    _unreported_tokens: int = 0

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

    @property
    def sequences(self) -> int:
        return self.report.running + self.report.waiting + self._unreported_sequences

    @property
    def wait_s(self) -> float:
        """How long a new prompt would wait behind those that the node has yet to compute."""
        return (self.report.backlog_tokens + self._unreported_tokens) * self.report.step_token_s

    def note_work(self, now: float, sequences: int, tokens: int) -> None:
        self._unreported.append((now, sequences, tokens))
        self._unreported_sequences += sequences
        self._unreported_tokens += tokens

    def take_report(self, report: pb.Report, now: float) -> None:
        if report.number == 0:
            self.cached.clear()
        self.cached.update(report.cached)
        self.cached.difference_update(report.evicted)
        self.report, self.unreachable = report, ""
        while self._unreported and self._unreported[0][0] < now - _REPORT_LAG_S:
            _, sequences, tokens = self._unreported.popleft()
            self._unreported_sequences -= sequences
            self._unreported_tokens -= tokens
