"""When a scheduler asks for pixels, and what it has a backend encode and keep. No image is really encoded."""

import random
from hashlib import sha256

import pytest

from pdserve.common.cache_shape import FULL_CACHE
from pdserve.common.media import MediaSpan, Pixels
from pdserve.common.prompt import Prompt
from pdserve.common.wire.prompt import read_prompt, write_prompt
from pdserve.engine import messages
from pdserve.engine.cache.manager import CacheManager
from pdserve.engine.cache.prefix_cache import PrefixCache
from pdserve.engine.scheduler.lifecycle import SequenceLifecycle
from pdserve.engine.scheduler.media import MediaScheduler
from pdserve.engine.scheduler.scheduler import Scheduler
from tests.engine.test_recent_pages import GPT_OSS, QWEN

IMAGE_TOKEN = 1


class Encoder:
    """Encoding a token costs half as much as computing it."""

    def multiplies(self, num_tokens):
        return num_tokens

    def problem_with(self, span, pixels):
        return None if pixels.data == span.hash else "they are another image's"


def make_prompt(*parts, salt=b""):
    """A part is a list of text tokens, or an image's name and its number of tokens."""
    tokens = []
    spans = []
    position = 0
    for part in parts:
        if isinstance(part, list):
            tokens += part
            position += len(part)
            continue
        _, length = part
        image_hash = sha256(repr(part).encode()).digest()
        spans.append(MediaSpan(image_hash, len(tokens), 1, length, position, position, next_position=position + 1))
        tokens += [IMAGE_TOKEN] * length
        position += 1
    return Prompt(tokens, salt, tuple(spans))


class Node:
    """Plays the backend, which checks each step's media, and the router, which gives pixels when it is told to."""

    def __init__(self, shape=FULL_CACHE, blocks=4000, step_tokens=256, cache_tokens=1000):
        self.lifecycle = SequenceLifecycle(CacheManager(PrefixCache(blocks), 16, shape=shape), 8)
        self.scheduler = Scheduler(self.lifecycle, step_tokens, 8)
        self.media = MediaScheduler(
            self.lifecycle, Encoder(), cache_tokens=cache_tokens, max_step_tokens=step_tokens, multiplies_per_token=2
        )
        self.scheduler.media = self.media
        self.cache_tokens = cache_tokens
        self.kept = {}
        self.wanted = []
        self.events = []
        self.steps = []
        self._last_id = 0

    def submit(self, prompt, max_tokens=2, purpose=messages.Purpose.GENERATE, **fields):
        self._last_id += 1
        length = len(prompt.tokens)
        self.lifecycle.submit(messages.Submit(self._last_id, purpose, prompt, length, length + max_tokens, **fields))
        return self.lifecycle.sequences[self._last_id]

    def schedule(self):
        self.scheduler.admit()
        step = self.scheduler.schedule() if len(self.scheduler.in_flight) < 2 else None
        assert step != []
        if step:
            self.steps.append(step)
            self._check(step)
        for event in self.lifecycle.events:
            self.events.append(event)
            if isinstance(event, messages.WantsMedia):
                self.wanted += [messages.Media(event.id, each, Pixels(1, 1, 1, each)) for each in event.hashes]
        self.lifecycle.events.clear()
        return step

    def settle(self):
        if self.scheduler.in_flight:
            self.scheduler.settle([2] * len(self.scheduler.in_flight[0]))

    def run(self):
        while self.schedule() or self.scheduler.in_flight or self.wanted:
            self.settle()
            while self.wanted:
                self.media.receive(self.wanted.pop())

    def count(self, kind):
        return sum(isinstance(event, kind) for event in self.events)

    def _check(self, step):
        for use in (use for item in step for use in item.media if use.pixels):
            assert use.pixels.data == use.span.hash and use.key not in self.kept
            for key in use.evicted:
                del self.kept[key]
            self.kept[use.key] = use.span
            assert sum(span.num_tokens for span in self.kept.values()) <= self.cache_tokens
        for item in step:
            spans = self.lifecycle.sequences[item.sequence].prompt.media
            assert [use.span for use in item.media] == [s for s in spans if s.start < item.end and s.end > item.start]
            assert all(self.kept[use.key].hash == use.span.hash for use in item.media)
            assert item.rope_shift == -sum(span.num_tokens - 1 for span in spans if span.end <= item.start)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [FULL_CACHE, GPT_OSS, QWEN])
def test_in_any_order_of_events_each_step_has_the_embeddings_that_it_needs(shape):
    for seed in range(40):
        rng = random.Random(seed)
        blocks = shape.max_blocks(520, 16) * rng.choice([1, 2, 9])
        node = Node(shape, blocks, step_tokens=rng.choice([8, 50, 400]), cache_tokens=rng.choice([100, 150, 900]))
        images = [(name, rng.randint(1, 100)) for name in range(6)]
        for _ in range(300):
            action = rng.random()
            if action < 0.05:
                parts = [rng.choice([[rng.randint(2, 3)] * rng.randint(1, 40), *images]) for _ in range(4)]
                fields = {"itl_target_s": rng.choice([0, 0.05]), "tenant": rng.randint(0, seed % 3)}
                node.submit(make_prompt(*parts), rng.randint(1, 100), **fields)
            elif action < 0.06 and node.lifecycle.sequences:
                node.lifecycle.cancel(rng.choice(list(node.lifecycle.sequences)))
            elif action < 0.25 and node.wanted:
                node.media.receive(node.wanted.pop(rng.randrange(len(node.wanted))))
            elif action < 0.6:
                node.settle()
            else:
                node.schedule()
        node.run()
        assert not node.lifecycle.sequences and not node.count(messages.Refused), seed


def test_two_images_of_one_size_share_no_kv_and_a_repeated_one_is_not_encoded_again():
    node = Node()
    text = [5] * 40
    for name, opening in (("cat", text), ("dog", text), ("cat", text), ("cat", [6] * 40)):
        node.submit(make_prompt(opening, (name, 100), text))
        node.run()
    assert [event for event in node.events if isinstance(event, messages.Cached)] == [
        messages.Cached(2, 32),
        messages.Cached(3, 176),
    ]
    assert node.media.num_encoded == node.count(messages.WantsMedia) == 2


def test_prompts_with_other_salts_share_no_embeddings():
    node = Node()
    for salt in (b"a", b"b"):
        node.submit(make_prompt(("cat", 100), [5], salt=salt))
        node.run()
    assert node.media.num_encoded == 2


def test_tenants_whose_images_do_not_both_fit_do_not_evict_them_at_every_turn():
    node = Node(step_tokens=64, cache_tokens=1000)
    for tenant in (1, 2):
        node.submit(make_prompt([5], (tenant, 700), [5]), tenant=tenant)
    node.run()
    assert (node.media.num_encoded, node.count(messages.Sampled)) == (2, 4)


def test_a_loan_is_not_preempted_for_another_tenant_each_time_that_it_has_asked_for_pixels():
    node = Node(blocks=20)
    node.submit(make_prompt([5] * 200), purpose=messages.Purpose.PREFILL, tenant=1)
    node.run()
    loan = node.submit(make_prompt(("cat", 100)), purpose=messages.Purpose.PREFILL, tenant=1)
    node.submit(make_prompt([6] * 50), tenant=2)
    for _ in range(5):
        node.schedule()
        node.settle()
        while node.wanted:
            node.media.receive(node.wanted.pop())
    assert (loan.computed, node.count(messages.WantsMedia)) == (100, 1)


def test_encoding_counts_against_a_step_s_tokens():
    node = Node(step_tokens=400)
    for name in range(4):
        node.submit(make_prompt([5], (name, 98), [5]), max_tokens=1)
    node.run()
    assert [[len(item.tokens) for item in step] for step in node.steps] == [[100, 100, 53], [47, 100]]


def test_a_borrower_asks_for_no_pixels_even_if_the_image_ends_after_a_state_s_last_checkpoint():
    prompt = make_prompt([5] * 10, ("cat", 300), [5] * 4)
    lender = Node(QWEN)
    loan = lender.submit(prompt.prefix(313), purpose=messages.Purpose.PREFILL)
    lender.run()
    assert (loan.computed, lender.media.num_encoded) == (310, 1)

    borrower = Node(QWEN)
    borrower.submit(prompt, borrow_min_tokens=0)
    borrower.run()
    borrower.lifecycle.begin_read(messages.Read(1, b"", b"", [], 0, 0, recent_end=310))
    borrower.lifecycle.end_read(1)
    borrower.lifecycle.end_borrow(1, confirmed=310)
    borrower.run()
    assert (borrower.count(messages.Sampled), borrower.count(messages.WantsMedia)) == (2, 0)


@pytest.mark.parametrize(
    ("answer", "words"), [({"error": "gone"}, "gone"), ({"pixels": Pixels(1, 1, 1, b"")}, "another")]
)
def test_a_sequence_that_cannot_have_its_pixels_ends_and_others_go_on(answer, words):
    node = Node()
    for _ in range(2):
        node.submit(make_prompt(("cat", 20), [5]))
    node.schedule()
    node.media.receive(messages.Media(1, node.wanted.pop(0).hash, **answer))
    node.run()
    (refusal,) = (event for event in node.events if isinstance(event, messages.Refused))
    assert refusal.id == 1 and words in refusal.reason
    assert (node.count(messages.Sampled), node.lifecycle.cache.num_in_use) == (2, 0)


def test_a_prompt_s_hashes_cover_its_media_from_the_block_where_each_begins():
    cat = make_prompt([5] * 20, ("cat", 30), [5] * 30)
    dog = make_prompt([5] * 20, ("dog", 30), [5] * 30)
    hashes = list(cat.block_hashes(16))
    assert [ours == theirs for ours, theirs in zip(hashes, dog.block_hashes(16), strict=True)] == [True] + [False] * 4
    assert all(list(cat.block_hashes(16, hashes[:known])) == hashes[known:] for known in range(5))
    assert cat.prefix(20).digest() == dog.prefix(20).digest()
    assert cat.prefix(21).digest() != dog.prefix(21).digest()
    assert read_prompt(write_prompt(cat)) == cat
