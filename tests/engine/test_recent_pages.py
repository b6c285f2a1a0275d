"""How much a sequence with windows or a state holds, lends and finds in the cache, at the sizes of real models.

No KV is computed here. test_scheduler.py checks that every page has the right content.
"""

import random

import pytest

from pdserve.common.cache_shape import CacheShape, resume_hash
from pdserve.common.prompt import Prompt, short_hash
from pdserve.engine import messages
from pdserve.engine.cache.manager import CacheManager
from pdserve.engine.cache.prefix_cache import PrefixCache
from pdserve.engine.scheduler.lifecycle import SequenceLifecycle
from pdserve.engine.scheduler.scheduler import Scheduler

BLOCK_SIZE = 16
GPT_OSS = CacheShape(window=128, window_blocks=1)
GEMMA = CacheShape(window=1024, window_blocks=6)
MISTRAL = CacheShape(has_full=False, window=4096, window_blocks=1)
QWEN = CacheShape(state_blocks=101)


class Node:
    """A scheduler with two steps in flight, whose samples are random."""

    def __init__(self, shape, num_blocks=20_000, host_slots=0, caching=True):
        self.cache = PrefixCache(num_blocks, host_slots, enabled=caching)
        self.lifecycle = SequenceLifecycle(CacheManager(self.cache, BLOCK_SIZE, shape=shape), 256)
        self.scheduler = Scheduler(self.lifecycle, 8192, 256)
        self.rng = random.Random(0)
        self._last_id = 0

    def text(self, length):
        return self.rng.choices(range(1000), k=length)

    def submit(self, tokens, max_tokens=1, purpose=messages.Purpose.GENERATE, **fields):
        self._last_id += 1
        request = messages.Submit(
            self._last_id, purpose, Prompt(tokens), len(tokens), len(tokens) + max_tokens, **fields
        )
        self.lifecycle.submit(request)
        return self.lifecycle.sequences[self._last_id]

    def run_until(self, condition):
        scheduler = self.scheduler
        while not condition():
            scheduler.admit()
            if len(scheduler.in_flight) < 2 and scheduler.schedule():
                continue
            if scheduler.in_flight:
                scheduler.settle(self.text(len(scheduler.in_flight[0])))
            elif self.cache.swaps:
                self.lifecycle.swapped(self.cache.swaps.pop(0), True)
            else:
                assert condition()

    def answer(self, tokens, max_tokens=1, **fields):
        """Returns the sequence once it has ended, and how many of its prompt's tokens were not computed."""
        before = self.scheduler.prompt_tokens_computed
        sequence = self.submit(tokens, max_tokens, **fields)
        self.run_until(lambda: not self.lifecycle.sequences)
        return sequence, len(tokens) - (self.scheduler.prompt_tokens_computed - before)

    def lend(self, tokens, purpose):
        """Returns the position that the loan reaches, and the number of its blocks."""
        self.lifecycle.events.clear()
        loan = self.submit(tokens, purpose=purpose)
        self.run_until(lambda: loan.state.name == "LENT")
        chunks = [event for event in self.lifecycle.events if isinstance(event, messages.Lendable)]
        self.lifecycle.confirm(loan.request.id)
        return chunks[-1].end, sum(len(chunk.blocks) + len(chunk.recent_blocks) for chunk in chunks)


def test_a_long_sequence_of_gpt_oss_holds_about_half_of_what_full_kv_would():
    full_kv_blocks = 2 * 32_000 // BLOCK_SIZE
    node = Node(GPT_OSS)
    sequence = node.submit(node.text(31_900), 200)
    node.run_until(lambda: len(sequence.tokens) >= 32_000)
    assert node.cache.num_in_use == pytest.approx(GPT_OSS.blocks_held(32_000, BLOCK_SIZE), abs=2)
    assert node.cache.num_in_use <= 0.505 * full_kv_blocks

    # Its chunks take more pages only where the pool has them to spare.
    small = Node(GPT_OSS, num_blocks=int(0.51 * full_kv_blocks))
    small.answer(small.text(31_900), 100)
    assert small.scheduler.preemptions == 0


@pytest.mark.parametrize("shape", [GPT_OSS, GEMMA, MISTRAL, QWEN])
def test_the_longest_sequence_runs_in_the_smallest_pool_that_is_said_to_hold_it(shape):
    node = Node(shape, num_blocks=shape.max_blocks(10_000, BLOCK_SIZE))
    first, _ = node.answer(node.text(6000), 100)
    second, cached = node.answer(first.tokens + node.text(3800), 100)
    assert len(second.tokens) == 10_000
    assert cached >= 6100 - 64
    assert node.scheduler.preemptions == 0


@pytest.mark.parametrize("shape", [GPT_OSS, GEMMA, MISTRAL, QWEN])
def test_a_loan_carries_nothing_from_behind_the_window_and_only_one_state(shape):
    node = Node(shape)
    end, num_blocks = node.lend(node.text(9999), messages.Purpose.PREFILL)
    assert end == (9968 if shape.state_blocks else 9999)
    assert num_blocks == pytest.approx(shape.blocks_lent(9999, BLOCK_SIZE), abs=2)


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("shape", [GPT_OSS, MISTRAL, QWEN])
def test_a_running_sequence_can_be_lent_from_a_position_that_it_has_passed(shape, caching):
    """A migration asks for the tokens that the router has, while the old node decodes on."""
    node = Node(shape, caching=caching)
    sequence = node.submit(node.text(5003), 1000)
    for length in range(5004, 5200, 7):
        node.run_until(lambda length=length: len(sequence.tokens) >= length + 20)
        end, _ = node.lend(sequence.tokens[: length - 1], messages.Purpose.SHARE)
        assert length - 64 <= end < length


@pytest.mark.parametrize("dropped", [0, 3, 16])
def test_a_later_turn_computes_at_most_64_of_the_tokens_that_it_shares(dropped):
    """`dropped` tokens, such as a stop string or the opening of a reasoning section, do not come again."""
    node = Node(QWEN)
    for _ in range(60):
        prompt = node.text(node.rng.choice([20, 100, 1000]) + node.rng.randrange(32))
        first, _ = node.answer(prompt, node.rng.randint(1, 120))
        # A template may leave the answer out, or rewrite it.
        for earlier in (first.tokens, prompt):
            shared = earlier[: len(earlier) - dropped]
            _, cached = node.answer(shared + node.text(node.rng.randint(1, 60)))
            assert len(shared) - cached <= 64


@pytest.mark.parametrize("length", [*range(1, 130, 7), 1000, 20_000])
def test_from_the_third_request_on_a_system_prompt_is_reused(length):
    node = Node(QWEN)
    system = node.text(length)
    # The first two questions begin alike by chance.
    questions = [[1] * 9 + node.text(200), [1] * 9 + node.text(5), node.text(300), node.text(1)]
    cached = [node.answer(system + question, 40)[1] for question in questions]
    assert min(cached[2:]) >= length - 64


def test_a_state_is_kept_where_the_prompt_parts_from_one_on_another_node():
    node = Node(QWEN)
    system = node.text(500)
    node.answer(system + node.text(300), shared_tokens=496)
    assert node.answer(system + node.text(300))[1] == 480


def test_checkpoints_give_way_to_sequences():
    node = Node(QWEN, num_blocks=8 * QWEN.blocks_held(600, BLOCK_SIZE) + 8)
    sequences = [node.submit(node.text(300), 300) for _ in range(8)]
    node.run_until(lambda: all(len(sequence.tokens) > 300 for sequence in sequences))
    assert not any(sequence.state.name == "ENDED" for sequence in sequences)
    node.run_until(lambda: not node.lifecycle.sequences)
    assert node.scheduler.preemptions == 0


def test_a_long_answer_leaves_at_most_three_states_in_the_cache():
    node = Node(QWEN)
    sequence, _ = node.answer(node.text(300), 2000)
    hashes = [short_hash(block_hash) for block_hash in sequence.prompt.block_hashes(BLOCK_SIZE)]
    announced = set(node.cache.take_changes().cached)
    resume_points = [BLOCK_SIZE * (index + 1) for index, each in enumerate(hashes) if resume_hash(each) in announced]
    assert resume_points == [272, 2256, 2288]
    assert node.cache.pool.num_blocks - node.cache.pool.num_free == len(hashes) + 3 * QWEN.state_blocks


@pytest.mark.parametrize("shape", [GPT_OSS, GEMMA, QWEN])
def test_an_evicted_window_or_state_comes_back_from_the_host_tier(shape):
    node = Node(shape, num_blocks=shape.max_blocks(1500, BLOCK_SIZE), host_slots=20_000)
    first, _ = node.answer(node.text(1000), 1)
    for _ in range(3):
        node.answer(node.text(1400))
    assert node.answer(first.tokens + node.text(100))[1] >= 1000 - 64


def test_a_long_prompt_does_not_wait_for_the_host_tier_until_the_decodes_have_ended():
    """Each step gives up pages of windows while a copy is under way."""
    node = Node(GPT_OSS, num_blocks=700, host_slots=2000)

    def step():
        node.scheduler.admit()
        node.scheduler.settle(node.text(len(node.scheduler.schedule())))
        while node.cache.swaps:
            node.lifecycle.swapped(node.cache.swaps.pop(0), True)

    for length in range(200, 200 + BLOCK_SIZE):
        node.submit(node.text(length), 100)
    for _ in range(10):
        step()
    long = node.submit(node.text(2400))
    for _ in range(5):
        step()
    assert long.state.name != "WAITING"
    assert node.scheduler.preemptions == 0


def test_a_node_that_only_borrows_holds_a_common_prefix_once():
    node = Node(QWEN)
    system = node.text(1600)
    for _ in range(3):
        sequence = node.submit(system + node.text(100), 1000, borrow_min_tokens=0)
        node.run_until(lambda sequence=sequence: sequence.state.name == "BORROWING")
        node.lifecycle.begin_read(messages.Read(sequence.request.id, b"", b"", [], 0, 0, recent_end=1680))
        node.lifecycle.end_read(sequence.request.id)
        node.lifecycle.end_borrow(sequence.request.id, confirmed=1680)
        assert sequence.computed == 1680
    tables = [sequence.cache.blocks for sequence in node.lifecycle.sequences.values()]
    assert len({block for table in tables for block in table}) == 100 + 3 * 7


def test_a_loan_that_is_confirmed_without_its_state_counts_for_nothing():
    node = Node(QWEN)
    sequence = node.submit(node.text(100), borrow_min_tokens=0)
    node.run_until(lambda: sequence.state.name == "BORROWING")
    node.lifecycle.end_borrow(sequence.request.id, confirmed=80)
    assert sequence.computed == 0
