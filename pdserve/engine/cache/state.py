"""A sequence's recurrent states. A step reads the state at its start, and writes the one at its end.

Most steps overwrite the state in place. A step writes a spare page instead if its start may be needed again, which
copies nothing. That is so for a sample that may be dropped, for a draft, and for a *checkpoint*: a state that goes into
the prefix cache. A sequence has checkpoints where its prompt parts from an earlier one, shortly before the end of its
prompt, and near the end of its answer. They are idle once they are cached, so they never keep a sequence out.
"""

from array import array
from collections import deque

from pdserve.common.arithmetic import round_down
from pdserve.common.prompt import Prompt
from pdserve.engine.cache.groups import State
from pdserve.engine.cache.keys import PageKeys
from pdserve.engine.cache.prefix_cache import Pages, PrefixCache
from pdserve.engine.cache.recent import RecentPages
from pdserve.engine.step import ScheduledSequence

_UNBOUNDED = 1 << 62
# An answer's newest checkpoint may lie in tokens that its client never gets, so the one before it is kept as well.
_ANSWER_CHECKPOINTS = 2
_PROMPT_CHECKPOINTS = 2


class StatePages(RecentPages):
    def __init__(
        self,
        cache: PrefixCache,
        keys: PageKeys,
        prompt: Prompt,
        *,
        width: int,
        block_size: int,
        margin: int,
        may_rewind: bool,
    ) -> None:
        super().__init__(cache.pool, keys, retention=State(row_values=1), width=width, block_size=block_size)
        self._is_caching = cache.enabled
        self._prompt = prompt
        self._margin = margin
        self._may_rewind = may_rewind  # A step's sample may be dropped, and its last position computed again.
        self._num_reserved = 2 if may_rewind else 1
        self._states: dict[int, int] = {}  # The page of each position, once the steps in flight have run.
        self._checkpoints: set[int] = set()  # The positions among those whose pages no step may write.
        self._packed: dict[int, bytes] = {}  # The blocks of some of its pages, as steps name them.
        self._hit = 0
        self._committed = 0
        self._last_checkpoint = 0
        self._stops: list[int] = []  # The positions of the prompt's checkpoints, at which chunks must end.
        self._answer_from = 0  # From this position on, checkpoints come at intervals.
        # These list the checkpoints that have been cached.
        self._prompt_keys: list[bytes] = []
        self._answer_keys: deque[bytes] = deque()

    @property
    def num_pages(self) -> int:
        return len(self._states) + len(self._spare)

    def count_new(self, hit: int, end: int) -> int:
        return self._num_reserved

    def count_later(self, hit: int, end: int) -> int:
        return _PROMPT_CHECKPOINTS + _ANSWER_CHECKPOINTS

    def begin(self, pages: Pages, *, hit: int, shared: int) -> None:
        self._spare = pages.new
        self._states = {hit: pages.cached[0]} if hit else {}
        self._checkpoints = set(self._states)
        self._hit = hit
        self._committed = hit
        self._last_checkpoint = hit
        self._answer_from = len(self._prompt.tokens)
        prompt_end = self._before(self._answer_from)
        self._plan_stops(hit, [min(self._before(shared), prompt_end), prompt_end])

    def grow(self, end: int, headroom: int) -> int:
        return _UNBOUNDED

    def chunk_end(self, start: int, wanted: int) -> int:
        stops = self._stops
        if self._may_rewind:
            # The last token has a step of its own, so that there is a state to go back to if its sample is dropped.
            stops = [*stops, len(self._prompt.tokens) - 1]
        return min([wanted, *(stop for stop in stops if stop > start)])

    def loan_end(self, wanted: int) -> int:
        # The lent state is then a checkpoint on both nodes. But a borrower is spared the encoding of an image.
        media_ends = [min(span.end, wanted) for span in self._prompt.media[-1:]]
        return max([self._committed, *self._stops, *media_ends])

    def describe(self, item: ScheduledSequence) -> None:
        start = item.start
        states = self._states
        if len(states) > 1 or start not in states:
            self._reuse_all_but(start)
        page = states.get(start)
        if page is not None:
            item.state_in = self._pack(page)
            if self._wants_checkpoint(start):
                self._add_spare(len(self._spare) + self._num_reserved + 1 - self._num_own)
                self._try_checkpoint(start)
        is_in_place = page is not None and start not in self._checkpoints and not (self._may_rewind and item.sampling)
        written = states.pop(start) if is_in_place else self._spare.pop()
        states[item.end] = written
        item.states_out = [self._pack(written)]

    def add_drafts(self, item: ScheduledSequence, count: int, headroom: int) -> int:
        """Each draft has a state of its own, since it is not known yet from which one the sequence will go on."""
        self._add_spare(count, headroom)
        pages = [self._spare.pop() for _ in range(min(count, len(self._spare)))]
        self._states.update(enumerate(pages, item.end + 1))
        item.states_out += map(self._pack, pages)
        return len(pages)

    def commit(self, end: int) -> None:
        self._committed = end
        if len(self._states) == 1 and not self._spare:
            return
        for position in sorted(position for position in self._states if position < end):
            self._retire(position)
        surplus = self._num_own - self._num_reserved
        if surplus > 0:
            self._trim_spare(max(0, len(self._spare) - surplus))
            self._packed.clear()

    def release(self) -> None:
        if self._committed in self._states and self._wants_checkpoint(self._committed):
            self._keep(self._committed)
        # A later checkpoint follows a step whose sample was never taken, and with a lookahead its key needs that token.
        for position in sorted(self._checkpoints):
            if position <= self._committed:
                self._retire(position)
        self._pool.release([*self._states.values(), *self._spare])
        self._states = {}
        self._spare = []
        self._packed.clear()

        if self._committed - self._last_checkpoint >= self._margin:
            self._drop_answer_checkpoints(keep=1)
        keys = [*self._answer_keys, *self._prompt_keys]
        self._answer_keys.clear()
        self._prompt_keys.clear()
        if self._is_caching:
            self._pool.touch(keys)
        else:  # They were kept only so that the sequence could migrate.
            for key in keys:
                self._pool.evict_hash(key)

    @property
    def _num_own(self) -> int:
        """The pages that steps may write."""
        return len(self._spare) + len(self._states) - len(self._checkpoints)

    def _page(self, index: int, position: int) -> int:
        return self._states[position]

    def _adopt(self, pages: list[int], end: int) -> None:
        self.commit(end)
        (self._states[end],) = pages
        # The lent state is worth keeping, as the lender did, and no checkpoint is needed just after it.
        self._plan_stops(end, self._stops)
        self._stops.insert(0, end)

    def _before(self, position: int) -> int:
        return round_down(position - self._margin, self._block_size)

    def _plan_stops(self, start: int, candidates: list[int]) -> None:
        """Each stop costs a step, so one that is within the margin of the checkpoint before it is left out."""
        self._stops = []
        for position in candidates:
            if position - start > self._margin:
                self._stops.append(position)
                start = position

    def _wants_checkpoint(self, position: int) -> bool:
        if position % self._block_size or position <= self._last_checkpoint:
            return False
        if position < self._answer_from:
            return position in self._stops
        return position - self._last_checkpoint >= 2 * self._margin

    def _try_checkpoint(self, position: int) -> None:
        """A checkpoint's page is no longer the sequence's to write, so it takes a page beyond the reserved ones."""
        if self._num_own > self._num_reserved:
            self._keep(position)

    def _keep(self, position: int) -> None:
        self._checkpoints.add(position)
        self._last_checkpoint = position

    def _reuse_all_but(self, start: int) -> None:
        """Earlier states have been read by the time that the next step runs, and later ones were rejected."""
        for position in self._states.keys() - self._checkpoints - {start}:
            self._spare.append(self._states.pop(position))

    def _retire(self, position: int) -> None:
        """Caches or reuses a state that no step will read again."""
        if self._wants_checkpoint(position):
            self._try_checkpoint(position)
        page = self._states.pop(position)
        if position not in self._checkpoints:
            self._spare.append(page)
            return
        self._checkpoints.remove(position)
        self._packed.pop(page, None)
        if position != self._hit:  # A hit's state is cached already, unless its copy from the host tier has failed.
            self._cache_checkpoint(position, page)
        self._pool.release([page], keep=True)

    def _cache_checkpoint(self, position: int, page: int) -> None:
        (key,) = self._keys.recent(self.needed(position))
        is_new = key not in self._pool
        self._pool.publish(page, key)
        if position < self._answer_from:
            self._prompt_keys.append(key)
        elif is_new:
            self._answer_keys.append(key)
            self._drop_answer_checkpoints(keep=_ANSWER_CHECKPOINTS)

    def _drop_answer_checkpoints(self, *, keep: int) -> None:
        while len(self._answer_keys) > keep:
            self._pool.evict_hash(self._answer_keys.popleft())

    def _pack(self, page: int) -> bytes:
        packed = self._packed.get(page)
        if packed is None:
            packed = array("i", self._pool.blocks_of([page])).tobytes()
            self._packed[page] = packed
        return packed
