"""Sorts the nodes into groups, so that one placement need look at only a few of them. Pure."""

import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import compress, repeat
from operator import contains

from pdserve.common.cache_shape import CacheShape
from pdserve.common.registry.records import Fingerprint, NodeState
from pdserve.common.settings import Role
from pdserve.router.nodes.view import NodeView


@dataclass
class LendingGroup:
    """Nodes that can lend to each other."""

    fingerprint: Fingerprint
    cache_shape: CacheShape
    decoders: list[NodeView] = field(default_factory=list)
    prefillers: list[NodeView] = field(default_factory=list)
    _nodes: list[NodeView] = field(default_factory=list)
    # Each node's set of cached blocks, in the order of `_nodes`, so that a search need not touch the nodes.
    _caches: list[set[int]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self._nodes)

    def add(self, node: NodeView) -> None:
        if node.assignment.role is Role.PREFILL:
            self.prefillers.append(node)
        else:
            self.decoders.append(node)
        self._nodes.append(node)
        self._caches.append(node.cached)

    def longest_run(self, hashes: Iterable[int], rng: random.Random) -> tuple[list[int], NodeView | None]:
        """Returns the longest leading run of these short hashes that any node has cached, and one such node.

        It follows one node for as long as that has the next block, and hashes no further than someone has it. So a
        prompt costs about one look at each node, whether none or all of them have seen its start.
        """
        run: list[int] = []
        holders = self._nodes
        caches = self._caches
        holder = rng.choice(self._nodes)
        for block_hash in hashes:
            if block_hash not in holder.cached:
                # This keeps the nodes that have the block. It runs in C, which matters with a thousand nodes.
                holders = list(compress(holders, map(contains, caches, repeat(block_hash))))
                if not holders:
                    break
                caches = [node.cached for node in holders]
                holder = rng.choice(holders)
            run.append(block_hash)
        return run, holder if run else None


class NodeIndex:
    """A snapshot, which must be made anew whenever a node comes, goes, or changes its state or role."""

    def __init__(self, nodes: Iterable[NodeView]) -> None:
        self.ready: list[NodeView] = []
        self._groups: dict[tuple[NodeState, str], dict[Fingerprint, LendingGroup]] = {}
        for node in nodes:
            state = node.state
            fingerprint = node.member.fingerprint
            groups = self._groups.setdefault((state, node.model_key), {})
            group = groups.get(fingerprint)
            if group is None:
                group = LendingGroup(fingerprint, node.member.cache_shape)
                groups[fingerprint] = group
            group.add(node)
            if state is NodeState.READY:
                self.ready.append(node)
        self.decoders = [node for node in self.ready if node.assignment.role is not Role.PREFILL]
        # These nodes take new streams. Prefill nodes do so only when no other node is ready.
        self.takers = self.decoders or self.ready

    def groups(self, state: NodeState, model_key: str, model: Fingerprint | None) -> list[LendingGroup]:
        """Returns the groups in this state. With `model`, only those that have the same weights and config."""
        groups = self._groups.get((state, model_key), {}).values()
        return [group for group in groups if model is None or model.same_model(group.fingerprint)]
