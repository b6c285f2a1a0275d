"""What a router knows of one node: its record, its last report, and the work placed on it since."""

from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from pdserve.common.registry.records import Assignment, Member, NodeState
from pdserve.common.steptime import WorkCounter
from pdserve.common.wire import node_pb2 as pb
from pdserve.router.nodes.overruns import Overruns

# Work placed this long before a report arrived is taken to be in that report.
_REPORT_LAG_S = 0.03
# The time to transfer a token's KV, over the time to compute it. It lies between what NVLink and TCP achieve.
_FETCH_SHARE = 0.1
CONNECTING = "connecting"


class _PlacedWork(NamedTuple):
    at: float
    sequences: int
    wait_s: float
    late_wait_s: float


@dataclass(eq=False)
class NodeView:
    member: Member
    assignment: Assignment
    report: pb.Report = field(default_factory=pb.Report)
    # These two give the reason why the node cannot be used, and are empty if it can.
    unreachable: str = CONNECTING
    incompatible: str = ""
    model_key: str = ""
    cached: set[int] = field(default_factory=set)  # the short hashes of the blocks in its prefix cache
    overruns: Overruns = field(default_factory=Overruns)
    counter: WorkCounter = field(init=False)
    # These are worked out from each report, because a protobuf is slow to read for every node in every placement.
    prompt_token_s: float = 0.0
    step_floor_s: float = 0.0
    free_tokens: int = 0  # the length of the longest sequence that its free blocks would hold
    free_blocks: int = 0
    sequences: int = 0
    wait_s: float = 0.0  # how long a new prompt would wait behind those that the node has yet to compute
    late_wait_s: float = 0.0  # how much longer it would wait if it were late, and so came after the other late ones
    held_back: int = 0
    _pair_cost_tokens: float = 0.0  # the cost of attending to one earlier token, in units of computing one token
    # Reports count the work of every router, but only up to a moment ago. This is what this router has placed since.
    _unreported: deque[_PlacedWork] = field(default_factory=deque)

    def __post_init__(self) -> None:
        self.counter = WorkCounter.of(self.member.cache_shape, self.member.fingerprint.block_size)
        self._recompute_load()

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
    def free_share(self) -> float:
        """The share of the node's KV pool that is free."""
        return self.free_blocks / self.member.kv_blocks

    def prefill_s(self, start: int, tokens: int) -> float:
        """How long the node would take for this part of a prompt, at its present pace."""
        return (tokens + self.counter.pairs(start, tokens) * self._pair_cost_tokens) * self.prompt_token_s

    def fetch_s(self, tokens: int) -> float:
        """How long the node would take to read a loan that spares it this many tokens."""
        shape = self.member.cache_shape
        size_tokens: float = tokens
        if tokens and not shape.resumes_anywhere:
            block_size = self.member.fingerprint.block_size
            size_tokens = shape.blocks_lent(tokens, block_size) * block_size / shape.blocks_per_page
        return size_tokens * _FETCH_SHARE * self.report.step_token_s

    def note_work(self, now: float, sequences: int, prefill_s: float, *, late: bool = False) -> None:
        """Counts work that was just placed on the node, until the node's reports include it."""
        if late:
            work = _PlacedWork(at=now, sequences=sequences, wait_s=0, late_wait_s=prefill_s)
        else:
            work = _PlacedWork(at=now, sequences=sequences, wait_s=prefill_s, late_wait_s=0)
        self._unreported.append(work)
        self._add_to_load(work)

    def take_report(self, report: pb.Report, now: float) -> None:
        if report.number == 0:  # The first report of a call starts a new snapshot of the cache.
            self.cached.clear()
        self.cached.update(report.cached)
        self.cached.difference_update(report.evicted)
        self.report = report
        self.unreachable = ""
        while self._unreported and self._unreported[0].at < now - _REPORT_LAG_S:
            self._unreported.popleft()
        self._recompute_load()

    def _recompute_load(self) -> None:
        report = self.report
        self.prompt_token_s = report.prompt_token_s
        self.step_floor_s = report.step_floor_s
        self.free_blocks = self.member.kv_blocks - report.kv_blocks_in_use
        self.free_tokens = self._longest_within(self.free_blocks)
        self.sequences = report.running + report.waiting
        self.held_back = report.held_back
        self._pair_cost_tokens = report.step_pair_s / report.step_token_s if report.step_token_s else 0.0
        on_time_tokens = report.backlog_tokens - report.late_tokens
        self.wait_s = (on_time_tokens + report.backlog_pairs * self._pair_cost_tokens) * self.prompt_token_s
        self.late_wait_s = report.late_tokens * self.prompt_token_s
        for work in self._unreported:
            self._add_to_load(work)

    def _longest_within(self, num_blocks: int) -> int:
        shape = self.member.cache_shape
        block_size = self.member.fingerprint.block_size
        if shape.resumes_anywhere:
            return num_blocks * block_size
        lengths = range(1, self.member.max_model_len + 1)
        return bisect_right(lengths, num_blocks, key=partial(shape.blocks_held, block_size=block_size))

    def _add_to_load(self, work: _PlacedWork) -> None:
        self.sequences += work.sequences
        self.wait_s += work.wait_s
        self.late_wait_s += work.late_wait_s
