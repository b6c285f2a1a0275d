"""The nodes, sorted so that one placement need look at only a few of them. Pure."""

import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import compress, repeat
from operator import contains

from pdserve.common.hashing import short_hash
from pdserve.common.registry.records import Fingerprint, NodeState
from pdserve.common.settings import Role
from pdserve.router.nodes.view import NodeView


@dataclass
class Group:
    """Nodes that can lend to each other."""

    fingerprint: Fingerprint
    decoders: list[NodeView] = field(default_factory=list)
    prefillers: list[NodeView] = field(default_factory=list)
    _nodes: list[NodeView] = field(default_factory=list)
    _caches: list[set[int]] = field(default_factory=list)  # theirs, so that a search need not touch the nodes

    def add(self, node: NodeView) -> None:
        (self.prefillers if node.assignment.role is Role.PREFILL else self.decoders).append(node)
        self._nodes.append(node)
        self._caches.append(node.cached)

    def longest_prefix(self, hashes: Iterable[bytes], rng: random.Random) -> tuple[list[int], NodeView | None]:
        """The short hashes of the longest prefix that any node has, and such a node.

        It follows one node for as long as that has the next block, and hashes no further than someone has it. So a
        prompt costs about one look at each node, whether none or all of them have seen its start.
        """
        prefix: list[int] = []
        holders = self._nodes
        caches = self._caches
        holder = rng.choice(self._nodes)
        for short in map(short_hash, hashes):
            if short not in holder.cached:
                if not (holders := list(compress(holders, map(contains, caches, repeat(short))))):
                    break
                caches = [node.cached for node in holders]
                holder = rng.choice(holders)
            prefix.append(short)
        return prefix, holder if prefix else None


class NodeIndex:
    """It must be made anew whenever a node comes, goes, or changes its state or role."""

    def __init__(self, nodes: Iterable[NodeView]) -> None:
        self.ready: list[NodeView] = []
        self._groups: dict[tuple[NodeState, str], dict[Fingerprint, Group]] = {}
        for node in nodes:
            state = node.state
            fingerprint = node.member.fingerprint
            groups = self._groups.setdefault((state, node.model_key), {})
            group = groups.get(fingerprint) or groups.setdefault(fingerprint, Group(fingerprint))
            group.add(node)
            if state is NodeState.READY:
                self.ready.append(node)
        self.decoders = [node for node in self.ready if node.assignment.role is not Role.PREFILL]
        self.takers = self.decoders or self.ready  # of new streams

    def groups(self, state: NodeState, model_key: str, model: Fingerprint | None) -> list[Group]:
        groups = self._groups.get((state, model_key), {}).values()
        return [group for group in groups if model is None or model.same_model(group.fingerprint)]
