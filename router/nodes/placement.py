"""Chooses where a sequence decodes, who prefills it, and who lends a prefix that it has cached.

Costs are in seconds: the predicted wait, plus the work that is left after cache hits. This does no I/O and is given
the time, so it can be run against any cluster, real or made up.
"""

import random
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from pdserve.common.hashing import chain_hashes
from pdserve.common.registry.records import Fingerprint, NodeState
from pdserve.common.settings import Role
from pdserve.router.nodes.index import Group, NodeIndex
from pdserve.router.nodes.view import NodeView

FINISH_IN_PLACE_TOKENS = 8  # this few take no longer to decode than a migration takes
_FETCH_SHARE = 0.1  # moving a token's KV, against computing it; between what NVLink and TCP achieve
_NODES_SHARE = 0.97  # of the TTFT target; the rest is for the way from the client and back
_PLANNED_SHARE = 0.8  # of the time left for a first token; the rest is for errors in the predicted wait
# Chunks on a decode node bring its streams close to the ITL target, where any delay makes them miss it. So a prompt
# waits for a prefill node as long as that takes no more than this share of its time. Only then does it go
# where it is done first.
_SLACK_SHARE = 0.6
# A prompt holds its blocks on the decode node while it waits. So that wait is bounded, and needs a pool this empty.
MAX_SLACK_WAIT_S = 1.0
_MIN_FREE_SHARE = 0.25
# With no ITL target, prefill on a decode node stalls its streams, so it takes over only from a queue this much longer.
_OVERFLOW_FACTOR = 2.0
_OVERFLOW_SLACK_S = 0.25
_FULL_POOL_S = 5.0  # stands for the wait until sequences end and free their blocks
_HELD_BACK_STEPS = 8  # stands for the wait behind each answer that a node has no room to begin
_MAX_HASHED_TOKENS = 2**17  # They take 20 ms of the event loop. A node still finds all of a longer prefix.
_CHOICES = 12  # Of more nodes in a role, a placement weighs this many at random, and one with the longest prefix.


@dataclass(frozen=True)
class Job:
    tokens: Sequence[int]
    max_len: int
    model: Fingerprint | None = None  # once it has tokens, a stream stays with the weights that made them
    model_key: str = ""
    suspect: bool = False  # kept off lenders, which it might crash too
    salt: bytes = b""  # enters the hashes of its blocks
    local: bool = False  # its prompt's logits are wanted, so no cache or lender can spare its decoder any of it
    waited_s: float = 0.0  # since the request arrived


@dataclass(frozen=True)
class Placement:
    decoder: NodeView
    prefiller: NodeView | None = None
    holder: NodeView | None = None
    borrow_min_tokens: int = 0
    gap_target_s: float = 0.0
    due_in_s: float | None = None  # the time left for its first token
    loan_s: float = 0.0  # how long it should allow for a loan, if it has such a deadline


class _Source(NamedTuple):
    """A node that could compute what is missing of a prompt."""

    time_s: float  # until the KV is complete
    node: NodeView
    holder: NodeView | None  # lends it a prefix
    computed: int  # tokens
    prefill_s: float  # the time that those take


class _Option(NamedTuple):
    cost_s: float
    decoder: NodeView
    source: _Source
    late: bool


_COST = attrgetter("cost_s")


@dataclass(slots=True)
class _Shortlist:
    decoders: list[NodeView]
    prefillers: list[NodeView]
    hits: dict[NodeView, int]  # in tokens; empty if nobody has any
    richest: NodeView | None


class Placer:
    """A target of 0 is none."""

    def __init__(
        self, remote_prefill_min_tokens: int, rng: random.Random, gap_target_s: float = 0.0, ttft_target_s: float = 0.0
    ) -> None:
        self.gap_target_s = gap_target_s
        self._ttft_target_s = ttft_target_s
        self._min_tokens = remote_prefill_min_tokens
        self._rng = rng

    def place(self, job: Job, roster: NodeIndex, now: float) -> Placement | None:
        """With no decode node, prefill nodes decode; with no prefill node, decode nodes prefill."""
        shortlists = self._shortlists(job, roster, NodeState.READY)
        if not shortlists and job.model_key:
            # The last node of a model that is being replaced: no other will come that knows these tokens.
            shortlists = self._shortlists(job, roster, NodeState.STOPPING)
        if not shortlists:
            return None
        if not any(shortlist.decoders for shortlist in shortlists):
            shortlists = [_Shortlist(each.prefillers, [], each.hits, each.richest) for each in shortlists]
        options = [self._best(job, shortlist) for shortlist in shortlists if shortlist.decoders]
        _, decoder, source, late = min(options, key=lambda option: (option.late, option.cost_s))
        decoder.note_work(now, 1, 0)
        source.node.note_work(now, 0, source.prefill_s, late=late)
        prefiller = None if source.node is decoder else source.node
        due_in_s = self._due_in_s(job)
        return Placement(
            decoder,
            prefiller,
            source.holder,
            borrow_min_tokens=self._min_tokens if prefiller else 0,
            gap_target_s=self.gap_target_s,
            due_in_s=due_in_s,
            loan_s=0.0 if due_in_s is None else source.time_s / _PLANNED_SHARE,
        )

    def place_move(self, job: Job, source: NodeView, roster: NodeIndex, now: float) -> Placement | None:
        """Where to migrate a sequence, or None if no node suits it better than `source`."""
        if not (targets := self.better_than(source, job, roster)):
            return None
        fingerprint = source.member.fingerprint
        target = min(targets, key=lambda node: (node.member.fingerprint != fingerprint, _crowding_s(job, node)))
        target.note_work(now, 1, 0)
        holder = source if target.member.fingerprint == fingerprint else None
        return Placement(target, holder=holder, gap_target_s=self.gap_target_s)

    def better_than(self, source: NodeView, job: Job, roster: NodeIndex) -> list[NodeView]:
        """Nodes that decode; or, if there is none and `source` is leaving, any."""
        groups = roster.groups(NodeState.READY, job.model_key, job.model)
        nodes = [node for group in groups for node in self._some(job, group.decoders) if node is not source]
        if nodes or source.state is NodeState.READY:
            return nodes
        return [node for group in groups for node in self._some(job, group.prefillers)]

    def _some(self, job: Job, nodes: list[NodeView]) -> list[NodeView]:
        """In an order that varies, so that routers with the same view don't all break a tie the same way."""
        if len(nodes) > _CHOICES and (usable := _usable(job, self._rng.sample(nodes, _CHOICES))):
            return usable
        first = int(self._rng.random() * len(nodes))
        return _usable(job, nodes[first:] + nodes[:first])

    def _shortlists(self, job: Job, roster: NodeIndex, state: NodeState) -> list[_Shortlist]:
        shortlists = [self._shortlist(job, group) for group in roster.groups(state, job.model_key, job.model)]
        return [shortlist for shortlist in shortlists if shortlist.decoders or shortlist.prefillers]

    def _shortlist(self, job: Job, group: Group) -> _Shortlist:
        shortlist = _Shortlist(self._some(job, group.decoders), self._some(job, group.prefillers), {}, None)
        if job.local or len(shortlist.decoders) + len(shortlist.prefillers) < 2:  # One node leaves no choice.
            return shortlist
        size = group.fingerprint.block_size
        hashed = job.tokens[: min(len(job.tokens) - 1, _MAX_HASHED_TOKENS)]
        prefix, richest = group.longest_prefix(chain_hashes(hashed, size, job.salt), self._rng)
        if richest is None:
            return shortlist
        peers = shortlist.prefillers if richest.assignment.role is Role.PREFILL else shortlist.decoders
        if richest not in peers:
            peers += _usable(job, [richest])
        held = 0
        for node in shortlist.decoders + shortlist.prefillers:
            held = _blocks_held(node.cached, prefix, held)
            shortlist.hits[node] = size * held
        shortlist.richest = max(shortlist.hits, key=shortlist.hits.__getitem__)
        return shortlist

    def _best(self, job: Job, shortlist: _Shortlist) -> _Option:
        """The cheapest of the options that give a first token in time; or, with none, the cheapest for a late one."""
        due_in_s = self._due_in_s(job)
        options = self._options(job, shortlist, late=False)
        if due_in_s is not None:
            options = [option for option in options if option.source.time_s <= _PLANNED_SHARE * due_in_s] or options
        best = min(options, key=_COST)
        if due_in_s is not None and best.source.time_s > due_in_s:
            return min(self._options(job, shortlist, late=True), key=_COST)
        return best

    def _options(self, job: Job, shortlist: _Shortlist, *, late: bool) -> list[_Option]:
        """One for each node that could decode."""
        prefillers = [] if job.suspect or job.local else shortlist.prefillers
        remotes = [self._source(job, shortlist, node, late=late) for node in prefillers]
        remote = min(remotes, key=lambda source: source.time_s, default=None)
        options = []
        for node in shortlist.decoders:
            source = self._source(job, shortlist, node, late=late)
            if remote:
                fetched = len(job.tokens) - 1 - shortlist.hits.get(node, 0)
                fetch_s = fetched * _FETCH_SHARE * node.report.step_token_s
                lent = remote
                if late:
                    # Late prompts queue on the nodes that will decode them, where their lenders cannot see them.
                    unasked = node.report.unasked_tokens * len(shortlist.decoders) / len(prefillers)
                    lent = remote._replace(time_s=remote.time_s + unasked * remote.node.prompt_token_s)
                if self._is_worth_a_prefiller(job, lent, source):
                    source = lent._replace(time_s=lent.time_s + fetch_s)
            options.append(_Option(_crowding_s(job, node) + source.time_s, node, source, late))
        return options

    def _source(self, job: Job, shortlist: _Shortlist, node: NodeView, *, late: bool) -> _Source:
        """How `node` would come by all of the prompt's KV."""
        richest = shortlist.richest
        cached = shortlist.hits.get(node, 0)
        fetched = shortlist.hits[richest] - cached if richest else 0
        if job.suspect or fetched < max(1, self._min_tokens):
            fetched = 0
        computed = len(job.tokens) - 1 - cached - fetched
        prefill_s = node.prefill_s(cached + fetched, computed)
        time_s = node.wait_s + prefill_s
        if fetched:
            time_s += fetched * _FETCH_SHARE * node.report.step_token_s
        if late:
            time_s += node.late_wait_s
        return _Source(time_s, node, richest if fetched else None, computed, prefill_s)

    def _is_worth_a_prefiller(self, job: Job, remote: _Source, local: _Source) -> bool:
        if self._min_tokens == 0:
            return True
        if local.node.assignment.role is not Role.DECODE or local.computed < self._min_tokens:
            return False
        due_in_s = self._due_in_s(job) or 0
        if remote.node.late_wait_s > local.node.late_wait_s and local.time_s <= _SLACK_SHARE * due_in_s:
            return False  # It would overtake the late prompts there, while the decode node has time to spare.
        has_slack = remote.time_s <= _SLACK_SHARE * due_in_s
        if has_slack and remote.node.wait_s <= MAX_SLACK_WAIT_S and local.node.free_share >= _MIN_FREE_SHARE:
            return True
        if self.gap_target_s:
            return remote.time_s <= local.time_s + self.gap_target_s
        return remote.node.wait_s <= _OVERFLOW_FACTOR * local.time_s + _OVERFLOW_SLACK_S

    def _due_in_s(self, job: Job) -> float | None:
        """The time left for a first token, if there is a target and the stream has had none."""
        if not self._ttft_target_s or job.model is not None:
            return None
        return _NODES_SHARE * self._ttft_target_s - job.waited_s


def _usable(job: Job, nodes: list[NodeView]) -> list[NodeView]:
    # A lost node's streams are placed again before the roster is made anew.
    return [node for node in nodes if not node.unreachable and job.max_len <= node.member.max_model_len]


def _blocks_held(cached: set[int], prefix: list[int], guess: int) -> int:
    """A prefix outlives what follows it in a cache, so this can bisect. Most nodes hold as much as each other."""
    if (guess == 0 or prefix[guess - 1] in cached) and (guess == len(prefix) or prefix[guess] not in cached):
        return guess
    return bisect_left(prefix, True, key=lambda short: short not in cached)


def _crowding_s(job: Job, node: NodeView) -> float:
    """Counts a step for each sequence that is there, which spreads them evenly unless a cache hit is worth more."""
    is_full = len(job.tokens) > node.free_tokens
    return (node.sequences + _HELD_BACK_STEPS * node.held_back) * node.step_floor_s + (_FULL_POOL_S if is_full else 0)
