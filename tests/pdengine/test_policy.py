"""The scheduler, admission, cache and loans, driven at random against a model whose KV can be checked exactly.

A slot's KV is the prefix that it was computed from, and the next token is a hash of every slot that attention
reads. So any wrong, stale or missing slot changes the text, or trips an assertion first.
"""

import random
import zlib
from collections import defaultdict, deque

import pytest

from pdcluster.settings import Role
from pdengine import messages as m
from pdengine.policy.cache import Cache
from pdengine.policy.lifecycle import Lifecycle
from pdengine.policy.scheduler import Scheduler
from pdengine.policy.sequence import State

B = 4
STOP = 0


def successor(tokens):
    return zlib.crc32(bytes(tokens)) % 23


def expected_answer(prompt, max_len):
    tokens = list(prompt)
    while len(tokens) < max_len and (len(tokens) == len(prompt) or tokens[-1] != STOP):
        tokens.append(successor(tokens))
    return tokens


class Node:
    """An engine with a fake device: steps and swaps take effect only when the test says that they finish."""

    def __init__(self, blocks=16, host_slots=0, budget=8, max_seqs=4, caching=True, depth=2):
        self.cache = Cache(blocks, host_slots if caching else 0, enabled=caching)
        self.lifecycle = Lifecycle(self.cache, B, max_seqs)
        self.scheduler = Scheduler(self.lifecycle, budget, max_seqs)
        self.pool, self.host = [[None] * B for _ in range(blocks)], {}
        self.cache.pool.on_free = lambda block: self.pool.__setitem__(block, [None] * B)
        self.depth, self.budget, self.samples = depth, budget, []
        self.scored = defaultdict(set)

    def schedule(self):
        self.scheduler.admit()
        step = self.scheduler.schedule() if len(self.scheduler.in_flight) < self.depth else None
        assert not step or sum(len(item.tokens) for item in step) <= self.budget
        return step

    def finish_step(self):
        samples = []
        for item in self.scheduler.in_flight[0]:
            slots = [slot for block in item.blocks for slot in self.pool[block]]
            prefix = slots[item.start - 1] if item.start else ()
            order = self.lifecycle.sequences[item.sequence].order
            assert slots[: item.start] == [prefix[: n + 1] for n in range(item.start)]
            for position, token in enumerate(item.tokens, item.start):
                prefix += (self.samples[item.feed] if item.feed >= 0 else token,)
                self.pool[item.blocks[position // B]][position % B] = prefix
            if item.seal:
                self.pool[item.blocks[-1]][item.end % B :] = [None] * (B - item.end % B)
            if item.sampling:
                samples.append(successor(prefix))
            if item.scoring:
                assert item.scoring.tokens == order.tokens[item.start + 1 : min(item.end + 1, order.prompt_len)]
                self.scored[item.sequence] |= set(range(item.start + 1, item.start + 1 + len(item.scoring.tokens)))
        self.samples = samples
        self.scheduler.settle(samples)

    def pause(self, choose):
        """As when a mask is late: one that samples in the only step in flight."""
        if len(self.scheduler.in_flight) == 1:
            sequences = [self.lifecycle.sequences[i.sequence] for i in self.scheduler.in_flight[0] if i.sampling]
            if candidates := [s for s in sequences if not s.drops_sample and s.state is State.RUNNING]:
                choose(candidates).pause()

    def unpause(self):
        for sequence in self.lifecycle.sequences.values():
            sequence.unpause()

    def finish_swap(self, succeeded=True):
        swap = self.cache.swaps.pop(0)
        for block, slot in zip(swap.blocks, swap.slots, strict=True):
            if swap.to_host:
                self.host[slot] = list(self.pool[block]) if succeeded else None
            else:
                self.pool[block] = list(self.host[slot]) if succeeded else [None] * B
        self.lifecycle.swapped(swap, succeeded)

    def run(self):
        """To a standstill. Returns the steps."""
        steps = []
        while (step := self.schedule()) or self.scheduler.in_flight or self.cache.swaps:
            if step:
                steps.append(step)
            elif self.cache.swaps:
                self.finish_swap()
            else:
                self.finish_step()
        return steps

    def generate(self, sequence_id, prompt, max_tokens, **fields):
        order = m.Submit(sequence_id, m.Purpose.GENERATE, prompt, len(prompt), len(prompt) + max_tokens, **fields)
        self.lifecycle.submit(order)


class TwoNodes:
    """Two nodes that lend to each other. The test plays their fronts, with every message delayed at random."""

    def __init__(self, **sizes):
        self.nodes = [Node(**sizes), Node(**sizes)]
        self.tokens, self.expected, self.home, self.share = {}, {}, {}, set()
        self.next_block = {}  # by borrowing sequence; its loan has the negated id
        self.reads = deque()
        self.to_score = {}

    def submit(self, side, tokens, max_tokens, how, prompt_logprobs):
        number = len(self.home) + 1
        self.home[number], self.tokens[number] = side, list(tokens)
        self.expected[number] = expected_answer(tokens, len(tokens) + max_tokens)
        self.to_score[number] = set() if prompt_logprobs is None else set(range(1, len(tokens)))
        if how in ("share", "held"):
            self.share.add(number)
        self.nodes[side].generate(
            number,
            tokens,
            max_tokens,
            stop_token_ids=frozenset([STOP]),
            borrow_min_tokens=None if how in ("local", "suspect") else 0,
            held=how == "held",
            suspect=how == "suspect",
            prompt_logprobs=prompt_logprobs,
        )

    def work(self, side, actions, swaps_work=True):
        node = self.nodes[side]
        for action in actions:
            if action == "s":
                node.schedule()
            elif action == "f" and node.scheduler.in_flight:
                node.finish_step()
            elif action == "w" and node.cache.swaps:
                node.finish_swap(swaps_work)
            elif action == "u":
                node.unpause()
            elif action == "e":
                while node.lifecycle.events:
                    self._handle(side, node.lifecycle.events.pop(0))

    def finish_read(self):
        number, source, target, last = self.reads.popleft()
        borrower, lender = self.nodes[self.home[number]], self.nodes[1 - self.home[number]]
        for there, here in zip(source, target, strict=True):
            borrower.pool[here] = list(lender.pool[there])
        borrower.lifecycle.end_read(number)
        if last:
            lender.lifecycle.confirm(-number)

    def interrupt(self, number, fault):
        borrower, lender = self.nodes[self.home[number]].lifecycle, self.nodes[1 - self.home[number]].lifecycle
        if fault == "cancel":
            self.expected.pop(number, None)
            borrower.cancel(number)
        elif fault == "give up":
            borrower.end_borrow(number, 0)
        elif -number not in lender.sequences or lender.sequences[-number].state is not State.LENT:
            return
        lender.cancel(-number)

    def check_that_a_suspect_is_in_flight_alone(self):
        for node in self.nodes:
            items = [item for step in node.scheduler.in_flight for item in step]
            if any(node.lifecycle.sequences[item.sequence].tokens_to_run_alone for item in items):
                assert len(items) == 1

    def finish(self):
        """Left alone, everything finishes with the right text, and every block is released."""
        for _ in range(5000):
            if not any(node.lifecycle.sequences or node.lifecycle.events or node.cache.swaps for node in self.nodes):
                break
            self.work(0, "usfwe")
            self.work(1, "usfwe")
            if self.reads:
                self.finish_read()
        assert [(node.lifecycle.sequences, node.cache.num_in_use) for node in self.nodes] == [({}, 0)] * 2
        assert {number: self.tokens[number] for number in self.expected} == self.expected
        assert all(self.nodes[self.home[n]].scored[n] == self.to_score[n] for n in self.expected)

    def _handle(self, side, event):
        here, there, number = self.nodes[side].lifecycle, self.nodes[1 - side].lifecycle, abs(event.id)
        match event:
            case m.Sampled():
                assert event.position == len(self.tokens[number])
                self.tokens[number].append(event.token)
            case m.Held():  # Its old node has made a few more tokens meanwhile.
                made = self.expected.get(number, [])[len(self.tokens[number]) : -1][:5]
                self.tokens[number] += made
                here.release(number, made)
            case m.WantsLoan() if number in here.sequences and here.sequences[number].state is State.BORROWING:
                purpose = m.Purpose.SHARE if number in self.share else m.Purpose.PREFILL
                self.next_block[number] = event.start // B
                there.submit(m.Submit(-number, purpose, self.tokens[number][: event.end], lend_from=event.start))
            case m.Lendable():
                target = there.begin_read(m.Read(number, b"", b"", event.blocks, self.next_block[number], 0))
                self.next_block[number] += len(event.blocks)
                if target is not None:
                    self.reads.append((number, event.blocks, target, event.last))
            case m.Confirmed():
                there.end_borrow(number, event.end)
            case m.Refused():
                there.end_borrow(number, 0)


@pytest.mark.parametrize("batch", range(8))
def test_any_order_of_events_ends_with_the_right_text_and_no_block_in_use(batch):
    # Long uniform walks, since full pools and reads that outlast their loan are rare in short ones.
    for seed in range(50 * batch, 50 * batch + 50):
        print("seed", seed)
        rng = random.Random(seed)
        world = TwoNodes(
            blocks=rng.randint(9, 20),
            host_slots=rng.choice([0, 3, 30]),
            budget=rng.randint(1, 12),
            max_seqs=rng.randint(1, 5),
            caching=rng.random() < 0.8,
            depth=rng.randint(1, 2),
        )
        prefixes = [rng.choices(range(1, 9), k=16) for _ in range(5)]
        for _ in range(600):
            side, action = rng.randint(0, 1), rng.random()
            if action < 0.05:
                tokens = rng.choice(prefixes)[: rng.randint(0, 16)] + rng.choices([1, 2], k=rng.randint(1, 8))
                how = rng.choice(["local", "prefill", "prefill", "prefill", "share", "held", "suspect"])
                world.submit(side, tokens, rng.randint(1, 12), how, rng.choice([None, None, None, 0]))
            elif action < 0.06:
                world.nodes[side].scheduler.role = rng.choice(list(Role))
            elif action < 0.1 and (live := list(world.nodes[side].lifecycle.sequences)):
                world.interrupt(abs(rng.choice(live[:4])), rng.choice(["cancel", "revoke", "give up"]))
            elif action < 0.2 and world.reads:
                world.finish_read()
            elif 0.2 <= action < 0.3:
                world.nodes[side].pause(rng.choice)
            else:
                world.work(side, rng.choices("ssffwweeu", k=4), swaps_work=rng.random() < 0.8)
            world.check_that_a_suspect_is_in_flight_alone()
        world.finish()


def lengths(steps):
    return [[len(item.tokens) for item in step] for step in steps]


def test_a_long_prompt_is_cut_into_chunks_behind_the_decodes():
    node = Node(depth=1)
    node.generate(1, [1, 2], 5)
    node.generate(2, [3] * 20, 1)
    assert lengths(node.run()) == [[2, 6], [1, 7], [1, 7], [1], [1]]


def test_a_decode_node_gives_prefill_a_smaller_share():
    node = Node(depth=1)
    node.scheduler.role = Role.DECODE
    node.generate(1, [1], 4)
    node.generate(2, [3] * 8, 1)
    assert lengths(node.run()) == [[1, 2]] * 4


def test_a_cached_prefix_is_not_computed_again_unless_caching_is_off():
    for caching, computed in ((True, 13 + 1), (False, 13 + 13)):
        node = Node(caching=caching)
        for number in (1, 2):
            node.generate(number, [5] * 13, 1)
            node.run()
        assert node.scheduler.prompt_tokens_computed == computed


def test_only_sequences_with_the_same_salt_share_blocks_and_each_is_told_its_hit():
    node = Node(blocks=32)
    for number, salt in enumerate([b"", b"a", b"b", b"a", b""]):
        node.generate(number, [5] * 13, 1, salt=salt)
        node.run()
    assert [event for event in node.lifecycle.events if isinstance(event, m.Cached)] == [
        m.Cached(3, 12),
        m.Cached(4, 12),
    ]


def test_the_youngest_is_preempted_and_both_end_with_the_right_text():
    node, prompts = Node(blocks=6), {1: [1, 1, 1], 2: [2, 2, 2]}
    for number, prompt in prompts.items():
        node.generate(number, prompt, 20)
    steps = node.run()
    assert node.scheduler.preemptions == 1 and steps[-1][0].sequence == 2
    assert not any(isinstance(event, m.Cached) for event in node.lifecycle.events)
    for number, tokens in prompts.items():
        for event in node.lifecycle.events:
            if isinstance(event, m.Sampled) and event.id == number:
                assert event.token == successor(tokens)
                tokens.append(event.token)
        assert len(tokens) == 23


def test_a_lender_refuses_rather_than_wait_for_blocks_that_its_borrows_hold():
    node = Node(blocks=6)
    node.generate(1, [1] * 16, 1, borrow_min_tokens=0)
    node.run()
    node.lifecycle.submit(m.Submit(2, m.Purpose.PREFILL, [2] * 12))
    node.run()
    assert node.lifecycle.events[-1] == m.Refused(2, "its blocks are held by its own borrowing")


def test_a_resumed_stream_goes_before_requests_that_have_not_begun():
    node = Node(max_seqs=1)
    node.generate(1, [1], 3)
    node.lifecycle.submit(m.Submit(2, m.Purpose.GENERATE, [2, 5], prompt_len=1, max_len=4))
    assert node.run()[0][0].sequence == 2


def test_a_full_decode_batch_leaves_a_place_for_a_loan():
    node = Node(max_seqs=2, depth=1)
    for number in (1, 2):
        node.generate(number, [number], 9)
    node.lifecycle.submit(m.Submit(3, m.Purpose.PREFILL, [3] * 4))
    assert [item.sequence for item in node.run()[0]] == [1, 3]


def test_cache_events_cover_both_tiers():
    node = Node(blocks=4, host_slots=3)
    node.generate(1, [1] * 13, 1)
    node.run()
    first = node.cache.take_changes()
    node.generate(2, [2] * 13, 1)
    node.run()
    assert len(first.cached) == 3 and not node.cache.take_changes().evicted
    node.generate(3, [3] * 13, 1)
    node.run()
    assert sorted(node.cache.take_changes().evicted) == sorted(first.cached)
