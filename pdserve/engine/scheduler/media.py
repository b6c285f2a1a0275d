"""Asks for the pixels of the media that a node must compute, and fits their encoding into steps.

Pixels are asked for only by a sequence that is about to compute a span whose embeddings are not cached. So a node that
borrows a prompt, or finds it in its prefix cache, never sees them.
"""

from bisect import bisect_left, bisect_right
from hashlib import sha256
from operator import attrgetter
from typing import NamedTuple, Protocol

from pdserve.common.arithmetic import ceil_div
from pdserve.common.media import MediaSpan, Pixels
from pdserve.engine import messages
from pdserve.engine.cache.embeddings import EmbeddingCache
from pdserve.engine.scheduler.lifecycle import SequenceLifecycle
from pdserve.engine.scheduler.pace import MIN_CHUNK_TOKENS
from pdserve.engine.scheduler.sequence import Sequence, State
from pdserve.engine.step import MediaUse

# No further sequence asks for pixels while the engine holds or awaits those of this many tokens. That is about 200 MB.
_MAX_FETCHED_TOKENS = 1 << 16
_START = attrgetter("start")
_END = attrgetter("end")


class EncoderFacts(Protocol):
    """The part of a model's `EncoderSpec` that scheduling needs."""

    def multiplies(self, num_tokens: int) -> int: ...

    def problem_with(self, span: MediaSpan, pixels: Pixels) -> str | None: ...


class MediaChunk(NamedTuple):
    end: int
    uses: list[MediaUse]
    cost_tokens: int  # Its encoding takes as much arithmetic as this many tokens of text.


class MediaScheduler:
    def __init__(
        self,
        lifecycle: SequenceLifecycle,
        encoder: EncoderFacts,
        *,
        cache_tokens: int,
        max_step_tokens: int,
        multiplies_per_token: int,
    ) -> None:
        self.num_encoded = 0
        self._lifecycle = lifecycle
        self._encoder = encoder
        self._cache = EmbeddingCache(cache_tokens)
        self._max_step_tokens = max_step_tokens
        self._multiplies_per_token = multiplies_per_token

    def with_pixels(self, ready: list[Sequence]) -> list[Sequence]:
        """Leaves out the sequences that lack pixels for their next chunk, and asks for those."""
        self._cache.begin_step()
        unfinished = [sequence for sequence in ready if sequence.has_media_ahead]
        if not unfinished:
            return ready
        fetched_tokens = sum(span.num_tokens for sequence in unfinished for span, _ in sequence.pixels.values())
        waiting = set()
        for sequence in unfinished:
            # A sequence that has begun to fetch goes on, or it could hold its pixels for ever.
            if sequence.pixels or fetched_tokens < _MAX_FETCHED_TOKENS:
                fetched_tokens += self._ask(sequence)
            if not all(self._is_available(sequence, span) for span in self._spans_ahead(sequence, steps=1)):
                waiting.add(sequence)
        return [sequence for sequence in ready if sequence not in waiting]

    def receive(self, answer: messages.Media) -> None:
        sequence = self._lifecycle.sequences.get(answer.id)
        if sequence is None or sequence.state is not State.RUNNING or answer.hash not in sequence.pixels:
            return
        span, _ = sequence.pixels[answer.hash]
        if problem := self._encoder.problem_with(span, answer.pixels) if answer.pixels else answer.error:
            self._lifecycle.refuse(sequence, f"the pixels of an image could not be had: {problem}")
        else:
            sequence.pixels[answer.hash] = span, answer.pixels

    def in_chunk_order(self, prefilling: list[Sequence]) -> list[Sequence]:
        """Keeps the items that sequences are partway through. If the first must wait for their room, they go first.

        Otherwise two tenants whose images do not both fit would evict and encode them again at every turn.
        """
        partway = []
        for sequence in prefilling:
            span = _span_at_next_token(sequence)
            if span and span.start < sequence.scheduled and (key := _key(sequence, span)) in self._cache:
                self._cache.use(key)
                partway.append(sequence)
        first = prefilling[0]
        span = _span_at_next_token(first)
        if span is None or _key(first, span) in self._cache or self._cache.has_room(span.num_tokens):
            return prefilling
        return partway + [sequence for sequence in prefilling if sequence not in partway]

    def plan_chunk(self, sequence: Sequence, end: int, *, room_tokens: int, is_first: bool) -> MediaChunk:
        """Shortens the chunk that would go to `end`, until it and its encoding take no more than `room_tokens`.

        An item cannot be encoded in parts, so the step's first chunk may encode one item whatever that costs.
        """
        start = sequence.scheduled
        uses: list[MediaUse] = []
        cost_tokens = 0
        for span in _spans_between(sequence, start, end):
            first = max(start, span.start)
            if first >= end:
                break
            use = MediaUse(_key(sequence, span), span)
            if use.key in self._cache:
                self._cache.use(use.key)
            else:
                its_cost = ceil_div(self._encoder.multiplies(span.num_tokens), self._multiplies_per_token)
                is_affordable = first - start + cost_tokens + its_cost < room_tokens or (is_first and not cost_tokens)
                if not (is_affordable and self._is_available(sequence, span) and self._cache.has_room(span.num_tokens)):
                    return MediaChunk(end=first, uses=uses, cost_tokens=cost_tokens)
                _, use.pixels = sequence.pixels[span.hash]
                use.evicted = self._cache.add(use.key, span.num_tokens)
                self.num_encoded += 1
                cost_tokens += its_cost
                end = min(end, max(start + room_tokens - cost_tokens, first + MIN_CHUNK_TOKENS))
            sequence.pixels.pop(span.hash, None)
            uses.append(use)
        return MediaChunk(end=end, uses=uses, cost_tokens=cost_tokens)

    def _ask(self, sequence: Sequence) -> int:
        """Asks for the items of the sequence's next two steps, and returns their number of tokens."""
        wanted = {
            span.hash: span
            for span in self._spans_ahead(sequence, steps=2)
            if span.hash not in sequence.pixels and _key(sequence, span) not in self._cache
        }
        if wanted:
            sequence.pixels.update((span.hash, (span, None)) for span in wanted.values())
            self._lifecycle.events.append(messages.WantsMedia(sequence.request.id, list(wanted)))
        return sum(span.num_tokens for span in wanted.values())

    def _spans_ahead(self, sequence: Sequence, *, steps: int) -> tuple[MediaSpan, ...]:
        end = min(sequence.known, sequence.scheduled + steps * self._max_step_tokens)
        return _spans_between(sequence, sequence.scheduled, end)

    def _is_available(self, sequence: Sequence, span: MediaSpan) -> bool:
        _, pixels = sequence.pixels.get(span.hash, (span, None))
        return pixels is not None or _key(sequence, span) in self._cache


def rope_shift(spans: tuple[MediaSpan, ...], position: int) -> int:
    """Returns what M-RoPE adds to the position of text that follows the spans that end by `position`."""
    num_before = bisect_right(spans, position, key=_END)
    if not num_before:
        return 0
    last = spans[num_before - 1]
    return last.next_position - last.end


def _spans_between(sequence: Sequence, start: int, end: int) -> tuple[MediaSpan, ...]:
    spans = sequence.prompt.media
    return spans[bisect_right(spans, start, key=_END) : bisect_left(spans, end, key=_START)]


def _span_at_next_token(sequence: Sequence) -> MediaSpan | None:
    spans = _spans_between(sequence, sequence.scheduled, sequence.scheduled + 1)
    return spans[0] if spans else None


def _key(sequence: Sequence, span: MediaSpan) -> bytes:
    """Embeddings are shared only where KV is, since a hit shows in the time to the first token."""
    return sha256(span.hash + f"{span.rows}x{span.columns}:".encode() + sequence.prompt.salt).digest()
