"""Divides one machine's devices among nodes. A node's share of a GPU is fixed when it starts, so the places are too."""

import logging
from collections import Counter
from dataclasses import dataclass

from pdserve.common.arithmetic import ceil_div
from pdserve.common.wording import counted

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Place:
    index: int  # among the machine's nodes
    size: int  # in ranks
    devices: tuple[str, ...]  # one for each rank; none on a CPU
    share: int  # the node may use one part in this many of each device


class Places:
    def __init__(self, devices: list[str], sizes: list[int], max_nodes: int | None) -> None:
        """`sizes` are the tensor-parallel sizes of the first nodes, and `devices` is empty on a CPU."""
        devices = list(dict.fromkeys(devices))
        ranks = sum(sizes) + ((max_nodes or len(sizes)) - len(sizes)) * max(sizes)
        self._slots = Counter(devices[rank % len(devices)] for rank in range(max(ranks, len(devices))) if devices)
        self._max_nodes = max_nodes
        self._cpu_share = max_nodes or len(sizes)
        self._taken: list[Place] = []
        for device, count in self._slots.items():
            if count > 1:
                what = "nodes" if max(sizes) == 1 else "ranks"
                log.warning("%d %s must share GPU %s: each gets 1/%d of its memory", count, what, device, count)

    def room(self, size: int) -> int | None:
        """How many nodes of this size fit beside those of other sizes. None if only memory limits them."""
        others = [place.size for place in self._taken if place.size != size]
        limits = [(self._slots.total() - sum(others)) // size] if self._slots else []
        return min(limits + ([self._max_nodes - len(others)] if self._max_nodes else []), default=None)

    def objection(self, size: int, nodes: int) -> str | None:
        if (room := self.room(size)) is None or nodes <= room:
            return None
        if others := sum(place.size != size for place in self._taken):
            return f"there are places for {room} such nodes beside the {others} of other pools; scale those down first"
        return f"there are places for {counted(room, 'node')}; `pdctl up --max-nodes {nodes}` makes that many"

    def take(self, size: int) -> Place | None:
        if (room := self.room(size)) is not None and room <= sum(place.size == size for place in self._taken):
            return None
        used = Counter(device for place in self._taken for device in place.devices)
        devices: list[str] = []
        while self._slots and len(devices) < size:
            devices.append(min(self._slots - used, key=lambda device: (devices.count(device), used[device])))
            used[devices[-1]] += 1
        shares = (ceil_div(self._slots[device], ranks) for device, ranks in Counter(devices).items())
        share = max(shares, default=self._cpu_share)
        index = min(set(range(len(self._taken) + 1)) - {place.index for place in self._taken})
        self._taken.append(Place(index, size, tuple(devices), share))
        return self._taken[-1]

    def give_back(self, place: Place) -> None:
        self._taken.remove(place)
