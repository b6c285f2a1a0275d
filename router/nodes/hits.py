"""Works out from the nodes' cache events how many tokens of a prompt each node could spare it. Pure.

A node announces the hashes of its full-attention blocks. With windows or states it also announces `resume_hash` of each
position at which it has a state, or a window's page. Its hit is then the last *resume point* within its full-attention
prefix: a position with a state, or with all of the window's pages before it.
"""

import random
from bisect import bisect_left
from collections.abc import Iterator
from itertools import chain, islice

from pdserve.common.arithmetic import ceil_div
from pdserve.common.cache_shape import resume_hash
from pdserve.common.prompt import Prompt, short_hash
from pdserve.router.nodes.index import LendingGroup
from pdserve.router.nodes.view import NodeView

# Hashing this many tokens holds the event loop for 20 ms. The chosen node still finds all of a longer prefix.
_MAX_HASHED_TOKENS = 2**17
# The search of a whole group for a resume point looks up about this many hashes, and checks this many of its finds.
_MAX_LOOKUPS = 8192
_MAX_FINDS = 4


class CachedPrefix:
    """What the nodes of one group have cached of one prompt."""

    def __init__(self, prompt: Prompt, group: LendingGroup, rng: random.Random) -> None:
        shape = group.cache_shape
        self._group = group
        self._rng = rng
        self._block_size = group.fingerprint.block_size
        reusable_tokens = len(prompt.tokens) - 1
        hashed = prompt.prefix(min(reusable_tokens, _MAX_HASHED_TOKENS))
        hashes = map(short_hash, hashed.block_hashes(self._block_size))
        if shape.has_full:
            self._hashes, self._longest_holder = group.longest_run(hashes, rng)
        else:
            self._hashes = list(hashes)
            self._longest_holder = None
        self._resume_hashes = [] if shape.resumes_anywhere else list(map(resume_hash, self._hashes))
        self._pages_needed = max(1, ceil_div(shape.window - 1, self._block_size))
        # A node with this many blocks of a longer prompt is taken to have a resume point in the rest.
        is_cut_short = reusable_tokens > _MAX_HASHED_TOKENS and shape.has_full
        self._blocks_at_cut = _MAX_HASHED_TOKENS // self._block_size if is_cut_short else None

    @property
    def shared_tokens(self) -> int:
        """For a model with states, the longest prefix of which any node has the full attention's KV. Otherwise 0."""
        return len(self._hashes) * self._block_size if self._group.cache_shape.state_blocks else 0

    def holders(self, num_compared: int) -> list[NodeView]:
        """Returns nodes that are likely to have the best hit, for a placement that compares so many others anyway."""
        holders = [self._longest_holder]
        if self._resume_hashes and num_compared < len(self._group):
            holders.append(self._holder_of_last_resume_point())
        return [holder for holder in holders if holder]

    def hits(self, nodes: list[NodeView]) -> dict[NodeView, int]:
        """Returns each node's hit in tokens. The result may be empty if no node has any."""
        hits = {}
        num_blocks = len(self._hashes)
        has_full = self._group.cache_shape.has_full
        for node in nodes if self._hashes else ():
            if has_full:
                num_blocks = _blocks_held(node.cached, self._hashes, guess=num_blocks)
            hit = self._last_resume_point(node, num_blocks) if self._resume_hashes else num_blocks
            hits[node] = hit * self._block_size
        return hits

    def _last_resume_point(self, node: NodeView, num_blocks: int) -> int:
        """Returns the node's last resume point within this many blocks, in blocks."""
        if num_blocks == self._blocks_at_cut:
            return num_blocks
        # With a byte for each position, both the lookups and the search run in C.
        has_page = bytes(map(node.cached.__contains__, self._resume_hashes[:num_blocks]))
        run_start = has_page.rfind(b"\1" * self._pages_needed)
        if run_start >= 0:
            return run_start + self._pages_needed
        # A prefix that is shorter than the window needs only its own pages.
        return num_blocks - len(has_page.lstrip(b"\1"))

    def _holder_of_last_resume_point(self) -> NodeView | None:
        for end in islice(self._ends_of_runs(), _MAX_FINDS):
            # The node that has the last page may have lost the rest of what is needed there.
            needed = self._resume_hashes[max(0, end - self._pages_needed) : end]
            if self._group.cache_shape.has_full:
                needed.append(self._hashes[end - 1])
            run, holder = self._group.longest_run(needed, self._rng)
            if run == needed:
                return holder
        return None

    def _ends_of_runs(self) -> Iterator[int]:
        """Probes all nodes from the prefix's end backwards, and yields where each run of pages that it finds ends.

        The probes are a window apart, so that they miss no whole window.
        """
        hashes = self._resume_hashes
        max_probes = max(1, _MAX_LOOKUPS // len(self._group))
        for probe in chain(range(len(hashes) - 1, 0, -self._pages_needed)[:max_probes], [0]):
            from_probe = (hashes[index] for index in range(probe, len(hashes)))
            run, _ = self._group.longest_run(from_probe, self._rng)
            if run:
                yield probe + len(run)


def _blocks_held(cached: set[int], prefix: list[int], guess: int) -> int:
    """Counts the leading blocks of `prefix` that a cache holds.

    A cache evicts a block only after those that follow it, so this can bisect. It tries `guess` first, because most
    nodes hold the same number.
    """
    holds_at_least_guess = guess == 0 or prefix[guess - 1] in cached
    if holds_at_least_guess and (guess == len(prefix) or prefix[guess] not in cached):
        return guess
    return bisect_left(prefix, True, key=lambda block_hash: block_hash not in cached)
