"""Engines with a fake device, whose KV can be checked exactly.

A slot's KV is the prefix that it was computed from, and the next token is a hash of every slot that attention
reads. So any wrong, stale or missing slot changes the text, or trips an assertion first. The blocks of a window's page
and of a state hold that prefix too, each with its place among them.
"""

import zlib
from array import array
from collections import defaultdict, deque

from pdserve.common.cache_shape import FULL_CACHE, MARGIN_TOKENS
from pdserve.common.prompt import Prompt
from pdserve.common.sampling import Rules
from pdserve.common.steptime import StepTime
from pdserve.engine import messages
from pdserve.engine.cache.manager import CacheManager
from pdserve.engine.cache.prefix_cache import PrefixCache
from pdserve.engine.scheduler.drafting import DraftingScheduler
from pdserve.engine.scheduler.lifecycle import SequenceLifecycle
from pdserve.engine.scheduler.scheduler import Scheduler
from pdserve.engine.scheduler.sequence import State
from pdserve.engine.speculation.base import Guess, Speculation
from pdserve.engine.step import StepOutput

B = 4
STOP = 0


def successor(tokens):
    return zlib.crc32(bytes(tokens)) % 23


def expected_answer(prompt, max_len):
    tokens = list(prompt)
    while len(tokens) < max_len and (len(tokens) == len(prompt) or tokens[-1] != STOP):
        tokens.append(successor(tokens))
    return tokens


def foresee(tokens, count):
    """The true continuation, but for one token in five."""
    tokens = list(tokens)
    for _ in range(count):
        tokens.append((successor(tokens) + (zlib.adler32(bytes(tokens)) % 5 == 0)) % 23)
    return tokens[len(tokens) - count :]


class Foresight(Speculation, tag="foresight", frozen=True):
    @property
    def tokens(self):
        return self.num_speculative_tokens

    def drafter(self):
        return self

    def guess(self, tokens, count):
        return Guess(foresee(tokens, count), [0] * count)


class Node:
    """An engine with a fake device: steps and swaps take effect only when the test says that they finish."""

    def __init__(
        self,
        blocks=16,
        host_slots=0,
        budget=8,
        max_seqs=4,
        caching=True,
        depth=2,
        speculation=None,
        shape=FULL_CACHE,
        margin=MARGIN_TOKENS,
    ):
        self.shape = shape
        self.cache = PrefixCache(blocks, host_slots if caching else 0, enabled=caching)
        self.lookahead = int(bool(speculation and speculation.in_model))
        self.lifecycle = SequenceLifecycle(
            CacheManager(self.cache, B, shape=shape, lookahead=self.lookahead, margin=margin), max_seqs
        )
        sizes = self.lifecycle, budget, max_seqs
        self.scheduler = DraftingScheduler(*sizes, speculation) if speculation else Scheduler(*sizes)
        self.pool, self.host = [[None] * B for _ in range(blocks)], {}
        self.cache.pool.on_free = lambda block: self.pool.__setitem__(block, [None] * B)
        self.depth, self.budget, self.samples = depth, budget, []
        self.scored = defaultdict(set)
        self.tables = defaultdict(
            lambda: ([], [])
        )  # by id, as a backend that copies only what was added would have them

    def schedule(self):
        self.scheduler.admit()
        step = self.scheduler.schedule() if len(self.scheduler.in_flight) < self.depth else None
        for item in step or ():
            for table, blocks in zip(self.tables[item.table_id], (item.blocks, item.window_blocks), strict=True):
                table += blocks[len(table) :]
                assert item.table_id and table == blocks
        assert not step or sum(len(item.tokens) for item in step) == self.scheduler.work[-1].tokens <= self.budget
        return step

    def finish_step(self, duration_s=None):
        outcome = StepOutput([])
        for item in self.scheduler.in_flight[0]:
            self._compute(item, outcome)
        self.samples = outcome.tokens
        self.scheduler.finish(outcome, duration_s)

    def _compute(self, item, outcome):
        """With a lookahead, a slot also has the token after it, as a prediction layer's KV does."""
        sequence, reach = self.lifecycle.sequences[item.sequence], 1 + self.lookahead
        request = sequence.request
        first = self.samples[item.feed] if item.feed >= 0 else item.tokens[0]
        tokens = (*sequence.tokens[: item.start], first, *item.tokens[1:])
        for position in range(item.start):
            for block, place in self._blocks_at(item, position):
                assert self.pool[block][position % B] == (place, tokens[: position + reach])
        if self.shape.state_blocks:
            self._advance_state(item, tokens)
        samples = [successor(tokens[:position]) for position in item.sampled]
        if item.sampling and sequence.drops_sample:
            samples[0] = 22 - samples[0]  # It was drawn without its mask.
        for index in range(sequence.checkable + 1, len(samples)):
            samples[index] = (*item.tokens, 22)[index + 1]  # So were these, and they agree with the drafts.
        following = [*tokens[: item.end - item.drafts], *(samples or [item.following])]
        for position in range(item.start, item.end):
            self._write(item, position, (*tokens[: position + 1], following[position + 1])[: position + reach])
        for position in range(item.end, item.end + item.propose - 1):
            assert position < request.max_len
            self._write(item, position, "a draft's")
        if item.propose:
            outcome.drafts[item.sequence] = foresee(following[: item.sampled[item.accepted(samples)] + 1], item.propose)
        if item.seal:
            for block, _ in self._blocks_at(item, item.end):
                self.pool[block][item.end % B :] = [None] * (B - item.end % B)
        for position, token in zip(item.sampled, samples, strict=True):
            outcome.logprobs[len(outcome.tokens)] = item.sequence, position
            outcome.tokens.append(token)
        if item.scoring:
            assert item.scoring.tokens == request.prompt.tokens[item.start + 1 : min(item.end + 1, request.prompt_len)]
            self.scored[item.sequence] |= set(range(item.start + 1, item.start + 1 + len(item.scoring.tokens)))

    def _write(self, item, position, kv):
        for block, place in self._blocks_at(item, position):
            self.pool[block][position % B] = place, kv

    def _blocks_at(self, item, position):
        """Lists the blocks in which the item reads or writes this position, each with its place in its page."""
        page = position // B
        found = [(item.blocks[page], "full")] if self.shape.has_full else []
        if position > item.start - self.shape.window:
            width = self.shape.window_blocks
            found += [(item.window_blocks[page * width + place], place) for place in range(width)]
        return found

    def _advance_state(self, item, tokens):
        def state(position):
            return [[(place, tokens[:position])] * B for place in range(self.shape.state_blocks)]

        assert [self.pool[block] for block in array("i", item.state_in)] == (state(item.start) if item.start else [])
        for position, packed in zip(range(item.end - item.drafts, item.end + 1), item.states_out, strict=True):
            for block, content in zip(array("i", packed), state(position), strict=True):
                self.pool[block] = content

    def pause(self, choose):
        """As when a mask is late, or those for some drafts: of one that samples in the only step in flight."""
        if len(self.scheduler.in_flight) == 1:
            sequences = [self.lifecycle.sequences[i.sequence] for i in self.scheduler.in_flight[0] if i.sampling]
            sequences = [sequence for sequence in sequences if sequence.request.rules]
            if candidates := [s for s in sequences if not s.drops_sample and s.state is State.RUNNING]:
                if (sequence := choose(candidates)).checkable and choose([False, True]):
                    sequence.checkable -= 1
                else:
                    sequence.pause()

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

    def generate(self, sequence_id, prompt, max_tokens, salt=b"", **fields):
        request = messages.Submit(
            sequence_id,
            messages.Purpose.GENERATE,
            Prompt(prompt, salt),
            len(prompt),
            len(prompt) + max_tokens,
            **fields,
        )
        self.lifecycle.submit(request)


class TwoNodes:
    """Two nodes that lend to each other. The test plays their fronts, with every message delayed at random."""

    def __init__(self, **sizes):
        self.nodes = [Node(**sizes), Node(**sizes)]
        self.tokens, self.expected, self.home, self.share = {}, {}, {}, set()
        self.next_block = {}  # by borrowing sequence; its loan has the negated id
        self.reads = deque()
        self.to_score = {}
        self.orders, self.evictions = {}, 0
        self.targets = dict  # gives the SLO's fields for each order

    def set_slo(self, rng):
        """Some orders are late from the start, some turn late in a queue, and two long answers fill a step."""
        for node in self.nodes:
            node.scheduler.step_time = StepTime(key_s=2e-4)
        self.targets = lambda: {"itl_target_s": 0.017, "deadline_s": rng.choice([None, -1, -1, 0.04, 0.08, 9])}

    def submit(self, side, tokens, max_tokens, how, prompt_logprobs, tenant=0, priority=0):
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
            rules=Rules(grammar="any") if number % 3 else None,
            held=how == "held",
            suspect=how == "suspect",
            prompt_logprobs=prompt_logprobs,
            tenant=tenant,
            priority=priority,
            **self.targets(),
        )
        self.orders[number] = self.nodes[side].lifecycle.sequences[number].request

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
            case messages.Sampled():
                assert event.position == len(self.tokens[number]) and event.logprobs == (number, event.position)
                self.tokens[number].append(event.token)
            case messages.Held():  # Its old node has made a few more tokens meanwhile.
                made = self.expected.get(number, [])[len(self.tokens[number]) : -1][:5]
                self.tokens[number] += made
                here.release(number, made)
            case messages.Evicted():  # As a front does, it ends the loan and submits the sequence under a new id.
                there.cancel(-number)
                self.evictions += 1
                if self.expected.pop(number, None):
                    request = self.orders[number]
                    answer_len = request.max_len - request.prompt_len
                    self.submit(
                        side, request.prompt.tokens, answer_len, "prefill", request.prompt_logprobs, request.tenant
                    )
            case messages.WantsLoan() if number in here.sequences and here.sequences[number].state is State.BORROWING:
                purpose = messages.Purpose.SHARE if number in self.share else messages.Purpose.PREFILL
                self.next_block[number] = event.start // B
                tokens = self.tokens[number][: event.end + here.cache.lookahead]
                fields = {"tenant": self.orders[number].tenant, **(self.targets() if number not in self.share else {})}
                there.submit(messages.Submit(-number, purpose, Prompt(tokens), lend_from=event.start, **fields))
            case messages.Lendable():
                target = there.begin_read(messages.Read(number, b"", b"", event.blocks, self.next_block[number], 0))
                self.next_block[number] += len(event.blocks)
                if target is not None:
                    self.reads.append((number, event.blocks, target, event.last and not event.recent_blocks))
                if target is not None and event.recent_blocks:
                    read = messages.Read(number, b"", b"", event.recent_blocks, 0, 0, recent_end=event.end)
                    self.reads.append((number, event.recent_blocks, there.begin_read(read), True))
            case messages.Confirmed():
                there.end_borrow(number, event.end)
            case messages.Refused():
                there.end_borrow(number, 0)
