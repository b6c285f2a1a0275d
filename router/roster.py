"""The nodes, sorted so that one placement need look at only a few of them. Pure."""

import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import compress, repeat
from operator import attrgetter, contains

from pdcluster.hashing import short_hash
from pdcluster.registry.records import Fingerprint, NodeState
from pdcluster.settings import Role
from router.view import NodeView

_cached = attrgetter("cached")


@dataclass
class Group:
    """Nodes that can lend to each other."""

    fingerprint: Fingerprint
    decoders: list[NodeView] = field(default_factory=list)
    prefillers: list[NodeView] = field(default_factory=list)

    def longest_prefix(self, hashes: Iterable[bytes], rng: random.Random) -> tuple[list[int], NodeView | None]:
        """The short hashes of the longest prefix that any node has, and such a node.

        It follows one holder for as long as that has the next block, and hashes no further than someone does. So a
        prompt that nobody has seen costs one look at each node, and one that all have seen not many more.
        """
        prefix: list[int] = []
        holders, holder = self.decoders + self.prefillers, None
        for short in map(short_hash, hashes):
            if holder is None or short not in holder.cached:
                if not (holders := list(compress(holders, map(contains, map(_cached, holders), repeat(short))))):
                    break
                holder = rng.choice(holders)
            prefix.append(short)
        return prefix, holder


class Roster:
    """It must be made anew whenever a node comes, goes, or changes its state or role."""

    def __init__(self, nodes: Iterable[NodeView]) -> None:
        self.ready: list[NodeView] = []
        self._groups: dict[tuple[NodeState, str], dict[Fingerprint, Group]] = {}
        for node in nodes:
            state, fingerprint = node.state, node.member.fingerprint
            groups = self._groups.setdefault((state, node.model_key), {})
            group = groups.get(fingerprint) or groups.setdefault(fingerprint, Group(fingerprint))
            (group.prefillers if node.assignment.role is Role.PREFILL else group.decoders).append(node)
            if state is NodeState.READY:
                self.ready.append(node)
        self.decoders = [node for node in self.ready if node.assignment.role is not Role.PREFILL]

    def groups(self, state: NodeState, model_key: str, model: Fingerprint | None) -> list[Group]:
        groups = self._groups.get((state, model_key), {}).values()
        return [group for group in groups if model is None or model.same_model(group.fingerprint)]
