"""Chooses where a sequence decodes, who prefills it, and who lends a prefix that it has cached.

Costs are in seconds: the predicted wait, plus the work that is left after cache hits. This module does no I/O and is
given the time, so the simulator runs it too.
"""

import random
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple

from pdserve.common.cache_shape import MARGIN_TOKENS
from pdserve.common.prompt import Prompt
from pdserve.common.registry.records import Fingerprint, NodeState
from pdserve.common.settings import Role
from pdserve.router.nodes.hits import CachedPrefix
from pdserve.router.nodes.index import LendingGroup, NodeIndex
from pdserve.router.nodes.view import NodeView

# A stream with this few tokens left is not migrated, because decoding them takes no longer than the migration.
FINISH_IN_PLACE_TOKENS = 8
# A loan of a state ends at a checkpoint, so the decode node computes about this many of the prompt's tokens anyway.
_UNLENT_TOKENS = 2 * MARGIN_TOKENS
# The nodes get this share of the TTFT target. The rest is for the way from the client and back.
_NODES_SHARE = 0.97
# A plan uses at most this share of the time left for a first token. The rest allows for errors in the predicted wait.
_PLANNED_SHARE = 0.8
# Chunks on a decode node bring its streams close to the ITL target, where any delay makes them miss it. So a prompt
# waits for a prefill node as long as that takes at most this share of its time. Only beyond that does it go to
# whichever node finishes it first.
_SLACK_SHARE = 0.6
# A prompt holds its blocks on the decode node while it waits. So it chooses to wait for at most this long, and only
# while this share of that node's KV pool is free.
MAX_SLACK_WAIT_S = 1.0
_MIN_FREE_SHARE = 0.25
# With no ITL target, prefill on a decode node stalls its streams. It then takes a prompt only if the prefill node's
# queue is longer than its own time by this factor and this margin.
_OVERFLOW_FACTOR = 2.0
_OVERFLOW_MARGIN_S = 0.25
# The assumed wait on a node with a full KV pool, until sequences end and free their blocks.
_FULL_POOL_S = 5.0
# The assumed wait, in steps, behind each answer that a node has no room to begin.
_HELD_BACK_STEPS = 8
# If a role has more nodes than this, a placement compares a random sample of this size, and the nodes that seem to
# have the best hit.
_MAX_CANDIDATES = 12


@dataclass(frozen=True)
class Job:
    """What placement needs to know of a stream."""

    prompt: Prompt
    max_len: int
    model: Fingerprint | None = None  # Once a stream has tokens, it stays with the weights that made them.
    model_key: str = ""
    suspect: bool = False  # It may have crashed a node, so it is kept off lenders, which it might crash too.
    local: bool = False  # It wants prompt logprobs, so its decode node must compute the whole prompt.
    waited_s: float = 0.0  # The time since the request arrived.


@dataclass(frozen=True)
class Placement:
    decoder: NodeView
    prefiller: NodeView | None = None  # The node that computes the prompt, unless the decoder does.
    holder: NodeView | None = None  # The node that lends a cached prefix.
    borrow_min_tokens: int = 0
    itl_target_s: float = 0.0
    due_in_s: float | None = None  # The time left for the first token.
    loan_s: float = 0.0  # With such a deadline, the time that the decoder should allow for its loan.
    shared_tokens: int = 0  # Whoever computes the prompt keeps a state here, where it parts from an earlier one.


class _Source(NamedTuple):
    """A node that could compute what is missing of a prompt."""

    time_s: float  # The time until the prompt's KV is complete.
    node: NodeView
    holder: NodeView | None  # The node that would lend it a prefix.
    computed_tokens: int
    prefill_s: float  # The time to compute those tokens.


class _Option(NamedTuple):
    """A node that could decode, with the source of its KV."""

    cost_s: float
    decoder: NodeView
    source: _Source
    late: bool  # The first token would miss its target, so the prompt queues behind those that are on time.


_COST = attrgetter("cost_s")


@dataclass(slots=True)
class _Candidates:
    """The nodes of one group that a placement compares."""

    decoders: list[NodeView]
    prefillers: list[NodeView]
    hits: dict[NodeView, int]  # Each node's cached tokens of the prompt. It may be empty if no node has any.
    best_holder: NodeView | None  # The node with the most hits.
    shared_tokens: int = 0


class Placer:
    """A target of 0 means that there is no such target."""

    def __init__(
        self, remote_prefill_min_tokens: int, rng: random.Random, itl_target_s: float = 0.0, ttft_target_s: float = 0.0
    ) -> None:
        self.itl_target_s = itl_target_s
        self._ttft_target_s = ttft_target_s
        self._remote_prefill_min_tokens = remote_prefill_min_tokens
        self._rng = rng

    def place(self, job: Job, index: NodeIndex, now: float) -> Placement | None:
        """If there is no decode node, prefill nodes decode. If there is no prefill node, decode nodes prefill."""
        groups = self._candidates_by_group(job, index, NodeState.READY)
        if not groups and job.model_key:
            # The stream's model is being replaced and its last node is stopping. No other node will know its tokens.
            groups = self._candidates_by_group(job, index, NodeState.STOPPING)
        if not groups:
            return None
        if not any(candidates.decoders for candidates in groups):
            groups = [replace(candidates, decoders=candidates.prefillers, prefillers=[]) for candidates in groups]
        options = {self._best(job, candidates): candidates for candidates in groups if candidates.decoders}
        best = min(options, key=lambda option: (option.late, option.cost_s))
        decoder = best.decoder
        source = best.source
        decoder.note_work(now, sequences=1, prefill_s=0)
        source.node.note_work(now, sequences=0, prefill_s=source.prefill_s, late=best.late)
        prefiller = None if source.node is decoder else source.node
        due_in_s = self._due_in_s(job)
        return Placement(
            decoder=decoder,
            prefiller=prefiller,
            holder=source.holder,
            borrow_min_tokens=self._remote_prefill_min_tokens if prefiller and not job.prompt.media else 0,
            itl_target_s=self.itl_target_s,
            due_in_s=due_in_s,
            loan_s=0.0 if due_in_s is None else source.time_s / _PLANNED_SHARE,
            shared_tokens=options[best].shared_tokens,
        )

    def place_move(self, job: Job, source: NodeView, index: NodeIndex, now: float) -> Placement | None:
        """Chooses where to migrate a sequence. Returns None if no node suits it better than `source`."""
        targets = self.better_than(source, job, index)
        if not targets:
            return None
        fingerprint = source.member.fingerprint
        # A node with the same fingerprint can fetch the sequence's KV. Any other must compute it again.
        target = min(targets, key=lambda node: (node.member.fingerprint != fingerprint, _crowding_s(job, node)))
        target.note_work(now, sequences=1, prefill_s=0)
        holder = source if target.member.fingerprint == fingerprint else None
        return Placement(target, holder=holder, itl_target_s=self.itl_target_s)

    def better_than(self, source: NodeView, job: Job, index: NodeIndex) -> list[NodeView]:
        """The other nodes that decode. If there is none and `source` is leaving, the prefill nodes."""
        groups = index.groups(NodeState.READY, job.model_key, job.model)
        nodes = [node for group in groups for node in self._sample(job, group.decoders) if node is not source]
        if nodes or source.state is NodeState.READY:
            return nodes
        return [node for group in groups for node in self._sample(job, group.prefillers)]

    def _sample(self, job: Job, nodes: list[NodeView]) -> list[NodeView]:
        """Returns usable nodes in a random order, so that routers with the same view break ties differently."""
        if len(nodes) > _MAX_CANDIDATES:
            usable = _usable(job, self._rng.sample(nodes, _MAX_CANDIDATES))
            if usable:
                return usable
        first = int(self._rng.random() * len(nodes))
        return _usable(job, nodes[first:] + nodes[:first])

    def _candidates_by_group(self, job: Job, index: NodeIndex, state: NodeState) -> list[_Candidates]:
        groups = [self._candidates(job, group) for group in index.groups(state, job.model_key, job.model)]
        return [candidates for candidates in groups if candidates.decoders or candidates.prefillers]

    def _candidates(self, job: Job, group: LendingGroup) -> _Candidates:
        candidates = _Candidates(
            decoders=self._sample(job, group.decoders),
            prefillers=self._sample(job, group.prefillers),
            hits={},
            best_holder=None,
        )
        num_compared = len(candidates.decoders) + len(candidates.prefillers)
        if job.local or num_compared < 2:  # One node leaves no choice.
            return candidates
        prefix = CachedPrefix(job.prompt, group, self._rng)
        for holder in _usable(job, prefix.holders(num_compared)):
            peers = candidates.prefillers if holder.assignment.role is Role.PREFILL else candidates.decoders
            if holder not in peers:
                peers.append(holder)
        candidates.hits = prefix.hits(candidates.decoders + candidates.prefillers)
        candidates.best_holder = max(candidates.hits, key=candidates.hits.__getitem__, default=None)
        candidates.shared_tokens = prefix.shared_tokens
        return candidates

    def _best(self, job: Job, candidates: _Candidates) -> _Option:
        """The cheapest option whose first token is in time. If there is none, the cheapest for a late prompt."""
        due_in_s = self._due_in_s(job)
        options = self._options(job, candidates, late=False)
        if due_in_s is not None:
            in_time = [option for option in options if option.source.time_s <= _PLANNED_SHARE * due_in_s]
            options = in_time or options
        best = min(options, key=_COST)
        if due_in_s is not None and best.source.time_s > due_in_s:
            return min(self._options(job, candidates, late=True), key=_COST)
        return best

    def _options(self, job: Job, candidates: _Candidates, *, late: bool) -> list[_Option]:
        """Returns an option for each node that could decode."""
        prefillers = [] if job.suspect or job.local else candidates.prefillers
        remotes = [self._source(job, candidates, node, late=late) for node in prefillers]
        remote = min(remotes, key=lambda source: source.time_s, default=None)
        options = []
        for node in candidates.decoders:
            source = self._source(job, candidates, node, late=late)
            if remote:
                fetched_tokens = len(job.prompt.tokens) - 1 - candidates.hits.get(node, 0)
                fetch_s = node.fetch_s(fetched_tokens)
                lent = remote
                if late:
                    # Late prompts queue on the nodes that will decode them, where their lenders cannot see them.
                    unasked_tokens = node.report.unasked_tokens * len(candidates.decoders) / len(prefillers)
                    lent = remote._replace(time_s=remote.time_s + unasked_tokens * remote.node.prompt_token_s)
                if self._is_worth_a_prefiller(job, lent, source):
                    source = lent._replace(time_s=lent.time_s + fetch_s)
            options.append(
                _Option(cost_s=_crowding_s(job, node) + source.time_s, decoder=node, source=source, late=late)
            )
        return options

    def _source(self, job: Job, candidates: _Candidates, node: NodeView, *, late: bool) -> _Source:
        """Predicts how `node` would get the prompt's KV: from its own cache, from a holder, and by computing."""
        best_holder = candidates.best_holder
        cached = candidates.hits.get(node, 0)
        fetched = candidates.hits[best_holder] - cached if best_holder else 0
        if job.suspect or fetched < max(1, self._remote_prefill_min_tokens):
            fetched = 0
        computed = len(job.prompt.tokens) - 1 - cached - fetched
        prefill_s = node.prefill_s(cached + fetched, computed)
        time_s = node.wait_s + prefill_s
        if fetched:
            time_s += node.fetch_s(fetched)
        if late:
            time_s += node.late_wait_s
        return _Source(
            time_s=time_s,
            node=node,
            holder=best_holder if fetched else None,
            computed_tokens=computed,
            prefill_s=prefill_s,
        )

    def _is_worth_a_prefiller(self, job: Job, remote: _Source, local: _Source) -> bool:
        """Whether a prefill node should compute the prompt, rather than the node that will decode it."""
        if self._remote_prefill_min_tokens == 0:
            return True
        lent_tokens = local.computed_tokens - (_UNLENT_TOKENS if local.node.member.cache_shape.state_blocks else 0)
        # However few of an image's tokens are uncached, the node that computes them must encode all of the image.
        media = job.prompt.media
        needs_encoder = bool(media) and media[-1].end > len(job.prompt.tokens) - 1 - local.computed_tokens
        is_short = lent_tokens < self._remote_prefill_min_tokens and not needs_encoder
        if local.node.assignment.role is not Role.DECODE or is_short:
            return False
        due_in_s = self._due_in_s(job) or 0
        if remote.node.late_wait_s > local.node.late_wait_s and local.time_s <= _SLACK_SHARE * due_in_s:
            return False  # The prompt would overtake late ones there, while the decode node has time to spare.
        has_slack = remote.time_s <= _SLACK_SHARE * due_in_s
        if has_slack and remote.node.wait_s <= MAX_SLACK_WAIT_S and local.node.free_share >= _MIN_FREE_SHARE:
            return True
        if self.itl_target_s:
            return remote.time_s <= local.time_s + self.itl_target_s
        return remote.node.wait_s <= _OVERFLOW_FACTOR * local.time_s + _OVERFLOW_MARGIN_S

    def _due_in_s(self, job: Job) -> float | None:
        """The time left for a first token, if there is a target and the stream has had none."""
        if not self._ttft_target_s or job.model is not None:
            return None
        return _NODES_SHARE * self._ttft_target_s - job.waited_s


def _usable(job: Job, nodes: list[NodeView]) -> list[NodeView]:
    # A lost node's streams are placed again before the index is rebuilt, so the index may still list that node.
    return [node for node in nodes if not node.unreachable and job.max_len <= node.member.max_model_len]


def _crowding_s(job: Job, node: NodeView) -> float:
    """Charges a step for each sequence on the node, which spreads them evenly unless a cache hit is worth more."""
    steps = node.sequences + _HELD_BACK_STEPS * node.held_back
    pool_wait_s = _FULL_POOL_S if len(job.prompt.tokens) > node.free_tokens else 0
    return steps * node.step_floor_s + pool_wait_s
