"""Chooses where a sequence decodes, who prefills it, and who lends a prefix that it has cached.

Costs are in seconds: the predicted wait, plus the work that is left after cache hits. This does no I/O and is given
the time, so it can be run against any cluster, real or made up.
"""

import math
import random
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from pdcluster.hashing import chain_hashes
from pdcluster.registry.records import Fingerprint, NodeState
from pdcluster.settings import Role
from router.roster import Group, Roster
from router.view import NodeView

FINISH_IN_PLACE_TOKENS = 8  # this few take no longer to decode than a migration takes
_FETCH_SHARE = 0.1  # moving a token's KV, against computing it; between what NVLink and TCP achieve
# With no target for the gap, prefill on a decode node delays its streams, so it takes over only from a queue this
# much longer. With a target its chunks do no harm, and a prompt goes where it is done first.
_OVERFLOW_FACTOR = 2.0
_OVERFLOW_SLACK_S = 0.25
_FULL_POOL_S = 5.0  # stands for the wait until sequences end and free their blocks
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


@dataclass(frozen=True)
class Placement:
    decoder: NodeView
    prefiller: NodeView | None = None
    holder: NodeView | None = None
    borrow_min_tokens: int = 0
    gap_target_s: float = 0.0


@dataclass(slots=True)
class _Shortlist:
    decoders: list[NodeView]
    prefillers: list[NodeView]
    hits: dict[NodeView, int]  # in tokens; empty if nobody has any
    richest: NodeView | None


class Placer:
    def __init__(self, remote_prefill_min_tokens: int, rng: random.Random, gap_target_s: float = 0.0) -> None:
        self.gap_target_s = gap_target_s
        self._min_tokens = remote_prefill_min_tokens
        self._rng = rng

    def place(self, job: Job, roster: Roster, now: float) -> Placement | None:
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
        _, placement, tokens = min(options, key=lambda option: option[0])
        if placement.prefiller:
            placement.prefiller.note_work(now, 0, tokens)
        placement.decoder.note_work(now, 1, 0 if placement.prefiller else tokens)
        return placement

    def place_move(self, job: Job, source: NodeView, roster: Roster, now: float) -> Placement | None:
        """Where to migrate a sequence, or None if no node suits it better than `source`."""
        if not (targets := self.better_than(source, job, roster)):
            return None
        fingerprint = source.member.fingerprint
        target = min(targets, key=lambda node: (node.member.fingerprint != fingerprint, _crowding_s(job, node)))
        target.note_work(now, 1, 0)
        holder = source if target.member.fingerprint == fingerprint else None
        return Placement(target, holder=holder, gap_target_s=self.gap_target_s)

    def better_than(self, source: NodeView, job: Job, roster: Roster) -> list[NodeView]:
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

    def _shortlists(self, job: Job, roster: Roster, state: NodeState) -> list[_Shortlist]:
        shortlists = [self._shortlist(job, group) for group in roster.groups(state, job.model_key, job.model)]
        return [shortlist for shortlist in shortlists if shortlist.decoders or shortlist.prefillers]

    def _shortlist(self, job: Job, group: Group) -> _Shortlist:
        shortlist = _Shortlist(self._some(job, group.decoders), self._some(job, group.prefillers), {}, None)
        if job.local or len(shortlist.decoders) + len(shortlist.prefillers) < 2:  # One node leaves no choice.
            return shortlist
        size = group.fingerprint.block_size
        prefix, richest = group.longest_prefix(chain_hashes(job.tokens[:-1], size, job.salt), self._rng)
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

    def _best(self, job: Job, shortlist: _Shortlist) -> tuple[float, Placement, int]:
        """The least cost, its placement, and the tokens that it leaves to compute."""
        needed, hits, richest = len(job.tokens) - 1, shortlist.hits, shortlist.richest

        def plan(node: NodeView) -> tuple[float, NodeView | None, int]:
            """What it costs `node` to come by all of the KV, whom it fetches from, and what it computes."""
            if richest is None:
                return node.wait_s + needed * node.prompt_token_s, None, needed
            fetched = hits[richest] - hits[node]
            if job.suspect or fetched < max(1, self._min_tokens):
                fetched = 0
            computed = needed - hits[node] - fetched
            cost_s = node.wait_s + computed * node.prompt_token_s + fetched * _FETCH_SHARE * node.report.step_token_s
            return cost_s, richest if fetched else None, computed

        prefillers = [] if job.suspect or job.local else shortlist.prefillers
        prefiller = min(prefillers, key=lambda node: plan(node)[0], default=None)
        remote = plan(prefiller) if prefiller else (math.inf, None, 0)
        best_s, best = math.inf, (shortlist.decoders[0], False, remote)
        for node in shortlist.decoders:
            local = plan(node)
            lent = prefiller is not None and self._is_worth_a_prefiller(node, prefiller, remote[0], local[0], local[2])
            cost_s = _crowding_s(job, node) + (remote if lent else local)[0]
            if lent:
                cost_s += (needed - hits.get(node, 0)) * _FETCH_SHARE * node.report.step_token_s
            if cost_s < best_s:
                best_s, best = cost_s, (node, lent, remote if lent else local)
        decoder, lent, (_, holder, computed) = best
        lender, min_tokens = (prefiller, self._min_tokens) if lent else (None, 0)
        return best_s, Placement(decoder, lender, holder, min_tokens, self.gap_target_s), computed

    def _is_worth_a_prefiller(
        self, decoder: NodeView, prefiller: NodeView, remote_s: float, local_s: float, uncached: int
    ) -> bool:
        if self._min_tokens == 0:
            return True
        if decoder.assignment.role is not Role.DECODE or uncached < self._min_tokens:
            return False
        if self.gap_target_s:
            return remote_s <= local_s + self.gap_target_s
        return prefiller.wait_s <= _OVERFLOW_FACTOR * local_s + _OVERFLOW_SLACK_S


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
    return node.sequences * node.step_floor_s + (_FULL_POOL_S if len(job.tokens) > node.free_tokens else 0)
