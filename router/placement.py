"""Chooses where a sequence decodes, who prefills it, and who lends a prefix that it has cached.

Costs are in seconds: the predicted wait, plus the work that is left after cache hits. This does no I/O and is given
the time, so it can be run against any cluster, real or made up.
"""

import random
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from pdcluster.hashing import chain_hashes, short_hash
from pdcluster.registry.records import Fingerprint, NodeState
from pdcluster.settings import Role
from router.view import NodeView

_FETCH_SHARE = 0.1  # moving a token's KV, against computing it; between what NVLink and TCP achieve
# Prefill on a decode node also delays its streams, so it takes over only from a queue this much longer.
_OVERFLOW_FACTOR = 2.0
_OVERFLOW_SLACK_S = 0.25
_FULL_POOL_S = 5.0  # stands for the wait until sequences end and free their blocks


@dataclass(frozen=True)
class Job:
    tokens: list[int]
    max_len: int
    model: Fingerprint | None = None  # once it has tokens, a stream stays with the weights that made them
    model_key: str = ""
    suspect: bool = False  # kept off lenders, which it might crash too


@dataclass(frozen=True)
class Placement:
    decoder: NodeView
    prefiller: NodeView | None = None
    holder: NodeView | None = None
    borrow_min_tokens: int = 0


class Placer:
    def __init__(self, remote_prefill_min_tokens: int, rng: random.Random) -> None:
        self._min_tokens = remote_prefill_min_tokens
        self._rng = rng

    def place(self, job: Job, nodes: Collection[NodeView], now: float) -> Placement | None:
        """With no decode node, prefill nodes decode; with no prefill node, decode nodes prefill."""
        usable = self._usable(job, nodes)
        if not usable and job.model_key:
            # The last node of a model that is being replaced: no other will come that knows these tokens.
            usable = self._usable(job, nodes, NodeState.STOPPING)
        decoders = {node for node in usable if node.assignment.role is not Role.PREFILL} or set(usable)
        groups = defaultdict(list)  # Only nodes with one fingerprint lend to each other.
        for node in usable:
            groups[node.member.fingerprint].append(node)
        options = [option for group in groups.values() for option in self._options(job, group, decoders)]
        if not options:
            return None
        _, placement, tokens = min(options, key=lambda option: option[0])
        if placement.prefiller:
            placement.prefiller.note_work(now, 0, tokens)
        placement.decoder.note_work(now, 1, 0 if placement.prefiller else tokens)
        return placement

    def place_move(self, job: Job, source: NodeView, nodes: Iterable[NodeView], now: float) -> Placement | None:
        """Where to migrate a sequence, or None if no node suits it better than `source`."""
        if not (targets := self.better_than(source, job, nodes)):
            return None
        fingerprint = source.member.fingerprint
        target = min(targets, key=lambda node: (node.member.fingerprint != fingerprint, _crowding_s(job, node)))
        target.note_work(now, 1, 0)
        return Placement(target, holder=source if target.member.fingerprint == fingerprint else None)

    def better_than(self, source: NodeView, job: Job, nodes: Iterable[NodeView]) -> list[NodeView]:
        """Nodes that decode; or, if there is none and `source` is leaving, any."""
        usable = [node for node in self._usable(job, nodes) if node is not source]
        decoders = [node for node in usable if node.assignment.role is not Role.PREFILL]
        return decoders if decoders or source.state is NodeState.READY else usable

    def _usable(self, job: Job, nodes: Iterable[NodeView], state: NodeState = NodeState.READY) -> list[NodeView]:
        usable = [
            node
            for node in nodes
            if node.state is state
            and node.model_key == job.model_key
            and job.max_len <= node.member.max_model_len
            and (job.model is None or job.model.same_model(node.member.fingerprint))
        ]
        self._rng.shuffle(usable)  # so that routers with the same view don't all break a tie the same way
        return usable

    def _options(
        self, job: Job, group: list[NodeView], decoders: set[NodeView]
    ) -> Iterable[tuple[float, Placement, int]]:
        """For each decoder: the cost, the placement, and the tokens that it leaves to compute."""
        needed = len(job.tokens) - 1
        hit = _cached_tokens(job.tokens, group) if len(group) > 1 else {group[0]: 0}  # One node leaves no choice.
        richest = max(group, key=hit.__getitem__)

        def plan(node: NodeView) -> tuple[float, NodeView | None, int]:
            """What it costs `node` to come by all of the KV, whom it fetches from, and what it computes."""
            fetched = hit[richest] - hit[node]
            if job.suspect or fetched < max(1, self._min_tokens):
                fetched = 0
            computed = needed - hit[node] - fetched
            cost_s = node.wait_s + (computed + fetched * _FETCH_SHARE) * node.report.step_token_s
            return cost_s, richest if fetched else None, computed

        prefillers = [node for node in group if node not in decoders and not job.suspect]
        prefiller = min(prefillers, key=lambda node: plan(node)[0], default=None)
        for node in group:
            if node not in decoders:
                continue
            cost_s, holder, computed = plan(node)
            placement = Placement(node, holder=holder)
            if prefiller and self._is_worth_a_prefiller(node, prefiller, cost_s, computed):
                cost_s, holder, computed = plan(prefiller)
                cost_s += (needed - hit[node]) * _FETCH_SHARE * node.report.step_token_s
                placement = Placement(node, prefiller, holder, self._min_tokens)
            yield cost_s + _crowding_s(job, node), placement, computed

    def _is_worth_a_prefiller(self, decoder: NodeView, prefiller: NodeView, local_s: float, uncached: int) -> bool:
        return self._min_tokens == 0 or (
            decoder.assignment.role is Role.DECODE
            and uncached >= self._min_tokens
            and prefiller.wait_s <= _OVERFLOW_FACTOR * local_s + _OVERFLOW_SLACK_S
        )


def _cached_tokens(tokens: list[int], group: list[NodeView]) -> dict[NodeView, int]:
    """Hashes only as far as some node has the prefix, so a prompt that nobody has seen costs next to nothing."""
    block_size, hit = group[0].member.fingerprint.block_size, dict.fromkeys(group, 0)
    for count, block_hash in enumerate(chain_hashes(tokens[:-1], block_size), 1):
        short = short_hash(block_hash)
        if not (group := [node for node in group if short in node.cached]):
            break
        for node in group:
            hit[node] = count * block_size
    return hit


def _crowding_s(job: Job, node: NodeView) -> float:
    """Counts a step for each sequence that is there, which spreads them evenly unless a cache hit is worth more."""
    free_tokens = (node.member.kv_blocks - node.report.kv_blocks_in_use) * node.member.fingerprint.block_size
    return node.sequences * node.report.step_floor_s + (_FULL_POOL_S if len(job.tokens) > free_tokens else 0)
