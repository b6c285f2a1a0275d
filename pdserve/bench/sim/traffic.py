"""The way of a simulated request: placement, loans, migration, and the count of its long gaps."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from math import inf, isfinite

from pdserve.bench.goodput import allowed_long_gaps
from pdserve.bench.load.traces import TOKENS_PER_HASH, Arrival
from pdserve.bench.sim.clock import Clock
from pdserve.bench.sim.host import CONFIRMATION_S, LOAN_REQUEST_S, REQUEST_S
from pdserve.bench.sim.node import SimNode
from pdserve.bench.sim.scenario import Result, Scenario, Served
from pdserve.engine import messages as m
from pdserve.engine.scheduler.coasting import FILLER_TOKEN
from pdserve.router.nodes.index import NodeIndex
from pdserve.router.nodes.placement import FINISH_IN_PLACE_TOKENS, Job, Placement, Placer
from pdserve.router.nodes.view import NodeView
from pdserve.router.observability.live.latency import Latencies


@dataclass(slots=True, eq=False)
class _Stream:
    served: Served
    group: int | None  # None if it does not count
    prompt: list[int]
    length: int  # as far as the client has it
    step: int = 0  # the node's step that gave the last of those tokens
    token_s: float = 0.0  # and when they arrived
    attempt: int = 0
    successor: int = 0


@dataclass(slots=True)
class _Attempt:
    stream: _Stream
    node: SimNode
    placement: Placement
    tokens: list[int]
    deadline_s: float | None


@dataclass(slots=True)
class _Loan:
    lender: SimNode
    borrower: SimNode
    borrower_id: int


class Traffic:
    def __init__(
        self, scenario: Scenario, clock: Clock, result: Result, on_end: Callable[[int | None, bool], None]
    ) -> None:
        self.nodes: dict[NodeView, SimNode] = {}
        self.roster = NodeIndex([])
        self.latencies = Latencies()
        self.host_slowdown = 1.0
        self._scenario = scenario
        self._clock = clock
        self._result = result
        self._on_end = on_end
        self._gap_s = scenario.slo.itl_s
        gap_target_s = self._gap_s if scenario.size_chunks and isfinite(self._gap_s) else 0.0
        ttft_target_s = scenario.slo.ttft_s if scenario.feedback and isfinite(scenario.slo.ttft_s) else 0.0
        rng = random.Random(scenario.seed)
        self._placer = Placer(scenario.remote_prefill_min_tokens, rng, gap_target_s, ttft_target_s)
        self._numbers = count(1)
        self._token_ids: dict[int, int] = {}
        self._attempts: dict[int, _Attempt] = {}
        self._loans: dict[int, _Loan] = {}

    def arrive(self, arrival: Arrival, served: Served, group: int | None) -> bool:
        """Returns whether any node takes the request."""
        stream = _Stream(served, group, self._prompt(arrival), arrival.input_len)
        job = Job(stream.prompt, arrival.input_len + arrival.output_len)
        if placement := self._placer.place(job, self.roster, self._clock.now):
            stream.attempt = self._start(stream, stream.prompt, placement, held=False)
        else:
            self._on_end(group, False)
        return placement is not None

    def migrate_from(self, nodes: set[SimNode]) -> None:
        for number, attempt in list(self._attempts.items()):
            stream = attempt.stream
            served = attempt.stream.served
            if attempt.node in nodes and not stream.successor and stream.length > served.input_len:
                self._count_coasted(stream, attempt.node, self._length_now(number))
                max_len = served.input_len + served.output_len
                job = Job(stream.prompt + [FILLER_TOKEN] * (stream.length - served.input_len), max_len)
                if max_len - stream.length > FINISH_IN_PLACE_TOKENS and (
                    placement := self._placer.place_move(job, attempt.node.view, self.roster, self._clock.now)
                ):
                    stream.successor = self._start(stream, list(job.tokens), placement, held=True)

    def on_event(self, node: SimNode, event: m.Event) -> None:
        """Nothing here may give a node a command at once, since that node may be the caller."""
        if isinstance(event, m.Sampled):
            self._take_token(node, event)
        elif isinstance(event, m.WantsLoan):
            self._after(LOAN_REQUEST_S, self._lend, node, event)
        elif isinstance(event, m.Lendable):
            self._transfer(event)
        elif isinstance(event, m.Refused):
            self._after(LOAN_REQUEST_S, self._end_loan, event.id, 0)
        elif isinstance(event, m.Held):
            self._after(REQUEST_S, self._hand_over, event.id)

    def _after(self, message_s: float, action: Callable[..., None], *arguments: object) -> None:
        self._clock.at(self._clock.now + message_s * self.host_slowdown, action, *arguments)

    def _prompt(self, arrival: Arrival) -> list[int]:
        """Equal hash ids give equal tokens, and no other tokens are shared."""
        prompt: list[int] = []
        for hash_id in arrival.hash_ids:
            prompt += [self._token_ids.setdefault(hash_id, next(self._numbers))] * TOKENS_PER_HASH
        del prompt[arrival.input_len :]
        return prompt + [next(self._numbers)] * (arrival.input_len - len(prompt))

    def _start(self, stream: _Stream, tokens: list[int], placement: Placement, *, held: bool) -> int:
        number = next(self._numbers)
        node = self.nodes[placement.decoder]
        served = stream.served
        deadline_s = None if placement.due_in_s is None else self._clock.now + placement.due_in_s
        self._attempts[number] = _Attempt(stream, node, placement, tokens, deadline_s)
        order = m.Submit(number, m.Purpose.GENERATE, tokens, served.input_len, served.input_len + served.output_len)
        order.borrow_min_tokens = placement.borrow_min_tokens if placement.prefiller or placement.holder else None
        order.held = held
        order.gap_target_s = placement.gap_target_s
        order.deadline_s = deadline_s
        order.loan_s = placement.loan_s
        order.overrun_s = node.view.overruns.usual_worst_s if self._scenario.feedback else 0.0
        node.catch_up()
        node.lifecycle.submit(order)
        node.run()
        return number

    def _lend(self, borrower: SimNode, wanted: m.WantsLoan) -> None:
        if asked := self._loans.get(wanted.id):  # A prefiller fetches a prefix for the loan that it computes.
            attempt = self._attempts.get(asked.borrower_id)
            computes = False
        else:
            attempt = self._attempts.get(wanted.id)
            computes = bool(attempt and attempt.placement.prefiller)
        if attempt is None:
            return
        placement = attempt.placement
        number = next(self._numbers)
        view = placement.prefiller if computes else placement.holder
        assert view is not None
        lender = self.nodes[view]
        self._loans[number] = _Loan(lender, borrower, wanted.id)
        purpose = m.Purpose.PREFILL if computes else m.Purpose.SHARE
        tokens = attempt.tokens[: wanted.end]
        order = m.Submit(number, purpose, tokens, len(tokens), lend_from=wanted.start)
        order.borrow_min_tokens = 0 if computes and placement.holder else None
        order.gap_target_s = placement.gap_target_s
        order.deadline_s = attempt.deadline_s if computes else None
        self._result.prompt_tokens_lent += computes * (wanted.end - wanted.start)
        lender.catch_up()
        lender.lifecycle.submit(order)
        lender.run()

    def _transfer(self, chunk: m.Lendable) -> None:
        loan = self._loans[chunk.id]
        lender = loan.lender
        borrower = loan.borrower
        now = self._clock.now
        size_bytes = len(chunk.blocks) * lender.view.member.kv_block_bytes
        duration_s = size_bytes / self._scenario.link_bytes_per_s
        borrower.bytes_received += size_bytes
        lender.sending_until = max(now, lender.sending_until) + duration_s
        borrower.receiving_until = max(now, borrower.receiving_until) + duration_s
        if chunk.last:
            read_at = max(lender.sending_until, borrower.receiving_until)
            self._clock.at(read_at + CONFIRMATION_S * self.host_slowdown, self._end_loan, chunk.id, chunk.end)

    def _end_loan(self, number: int, confirmed: int) -> None:
        loan = self._loans.pop(number)
        self._cancel(loan.lender, number)
        loan.borrower.catch_up()
        loan.borrower.lifecycle.end_borrow(loan.borrower_id, confirmed)
        loan.borrower.run()

    def _hand_over(self, number: int) -> None:
        if (successor := self._attempts.get(number)) is None:
            return
        stream = successor.stream
        source = self._attempts[stream.attempt].node
        self._count_coasted(stream, source, self._length_now(stream.attempt))
        self._end_attempt(stream.attempt)
        stream.attempt = number
        stream.successor = 0
        self._result.migrations += 1
        successor.node.catch_up()
        successor.node.lifecycle.release(number, [FILLER_TOKEN] * (stream.length - len(successor.tokens)))
        successor.node.run()

    def _length_now(self, number: int) -> int:
        """Counts the tokens of coasted steps that have finished."""
        stream = self._attempts[number].stream
        node = self._attempts[number].node
        node.catch_up()
        node.run(changed=False)
        # A token that is on its way comes as an event, and may be the first after a preemption.
        items = (item for step in node.scheduler.in_flight for item in step if item.sequence == number)
        coming = (item.end for item in items if item.sampling)
        scheduled = next(coming, node.scheduler.length(node.lifecycle.sequences[number]))
        return max(stream.length, min(scheduled, stream.length + node.settled - 1 - stream.step))

    def _end_attempt(self, number: int) -> None:
        self._cancel(self._attempts.pop(number).node, number)

    @staticmethod
    def _cancel(node: SimNode, number: int) -> None:
        node.catch_up()
        if sequence := node.lifecycle.sequences.get(number):
            node.scheduler.wake(sequence)
            node.lifecycle.cancel(number)
        node.run()

    def _count_coasted(self, stream: _Stream, node: SimNode, length: int) -> None:
        """A sequence coasts from the step after its last item on, with a token in every step."""
        if (steps := length - stream.length) > 0:
            stream.served.long_gaps += node.long_gaps(stream.step, stream.step + steps)
            stream.length, stream.step = length, stream.step + steps
            stream.token_s = node.deliveries[stream.step]

    def _take_token(self, node: SimNode, token: m.Sampled) -> None:
        stream = self._attempts[token.id].stream
        served = stream.served
        now = node.deliveries[node.settled - 1]
        if token.position == served.input_len:
            served.first_s = now
            self.latencies.first_token(now, served.ttft_s)
        else:
            self._count_coasted(stream, node, token.position)
            served.long_gaps += now - stream.token_s > self._gap_s
        stream.length = token.position + 1
        stream.step = node.settled - 1
        stream.token_s = now
        if token.last:
            del self._attempts[token.id]
            if stream.successor:
                self._after(0, self._cancel, self._attempts.pop(stream.successor).node, stream.successor)
            served.last_s = now
            served.met = self._scenario.slo.is_met(served.ttft_s, served.output_len - 1, served.long_gaps)
            # The lengths of gaps are not kept, so one that is over the target or under it stands for them.
            has_kept_pace = served.long_gaps <= allowed_long_gaps(served.output_len - 1)
            self.latencies.ended(now, served.ttft_s, [0.0 if has_kept_pace else inf], failed=False)
            self._on_end(stream.group, served.met)
