"""Divides one machine's GPUs among nodes.

Each GPU is cut into equal slots, and each rank of a node takes one slot. A node cannot change its share of a GPU's
memory once it has started, so the slots are fixed at the start too.
"""

import logging
from collections import Counter
from dataclasses import dataclass

from pdserve.common.arithmetic import ceil_div
from pdserve.common.wording import counted

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Place:
    """The part of the machine that one node has."""

    index: int  # The node's number on this machine.
    size: int  # The node's tensor-parallel size.
    devices: tuple[str, ...]  # The GPU of each rank. It is empty on a CPU.
    share: int  # The node may use 1/share of the memory of each of its devices.


class Places:
    def __init__(self, devices: list[str], tp_sizes: list[int], max_nodes: int | None) -> None:
        """`tp_sizes` has the tensor-parallel size of each initial node. `devices` is empty on a CPU."""
        devices = list(dict.fromkeys(devices))
        num_nodes = max_nodes or len(tp_sizes)
        # Nodes that may be added later are assumed to be of the largest size.
        num_ranks = sum(tp_sizes) + (num_nodes - len(tp_sizes)) * max(tp_sizes)
        self._slots_per_device: Counter[str] = Counter()
        if devices:
            for slot in range(max(num_ranks, len(devices))):
                self._slots_per_device[devices[slot % len(devices)]] += 1
        self._max_nodes = max_nodes
        self._cpu_share = num_nodes
        self._taken: list[Place] = []
        sharers = "nodes" if max(tp_sizes) == 1 else "ranks"
        for device, count in self._slots_per_device.items():
            if count > 1:
                log.warning("%d %s must share GPU %s: each gets 1/%d of its memory", count, sharers, device, count)

    def room(self, tp_size: int) -> int | None:
        """Returns how many nodes of this size fit beside those of other sizes, or None if only memory limits them."""
        other_sizes = [place.size for place in self._taken if place.size != tp_size]
        limits = []
        if self._slots_per_device:
            limits.append((self._slots_per_device.total() - sum(other_sizes)) // tp_size)
        if self._max_nodes:
            limits.append(self._max_nodes - len(other_sizes))
        return min(limits, default=None)

    def objection(self, tp_size: int, num_nodes: int) -> str | None:
        """Returns why `num_nodes` nodes of this size do not fit, or None if they do."""
        room = self.room(tp_size)
        if room is None or num_nodes <= room:
            return None
        if others := sum(place.size != tp_size for place in self._taken):
            return f"there are places for {room} such nodes beside the {others} of other pools; scale those down first"
        return f"there are places for {counted(room, 'node')}; `pdctl up --max-nodes {num_nodes}` makes that many"

    def take(self, tp_size: int) -> Place | None:
        """Reserves a place for one node, or returns None if there is no room."""
        room = self.room(tp_size)
        num_taken = sum(place.size == tp_size for place in self._taken)
        if room is not None and num_taken >= room:
            return None
        if self._slots_per_device:
            devices = self._choose_devices(tp_size)
            share = max(ceil_div(self._slots_per_device[device], ranks) for device, ranks in Counter(devices).items())
        else:
            devices = []
            share = self._cpu_share
        free_indices = set(range(len(self._taken) + 1)) - {place.index for place in self._taken}
        place = Place(index=min(free_indices), size=tp_size, devices=tuple(devices), share=share)
        self._taken.append(place)
        return place

    def give_back(self, place: Place) -> None:
        self._taken.remove(place)

    def _choose_devices(self, num_ranks: int) -> list[str]:
        """Gives each rank a free slot. It prefers a GPU that this node is not on yet, and then the least used GPU."""
        used_slots = Counter(device for place in self._taken for device in place.devices)
        chosen: list[str] = []
        for _ in range(num_ranks):
            with_free_slots = self._slots_per_device - used_slots
            best = min(with_free_slots, key=lambda device: (chosen.count(device), used_slots[device]))
            chosen.append(best)
            used_slots[best] += 1
        return chosen
