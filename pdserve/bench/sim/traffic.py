"""Takes each simulated request through placement, loans and migration, and counts its long gaps between tokens."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from math import inf, isfinite

from pdserve.bench.goodput import allowed_long_gaps
from pdserve.bench.load.traces import TOKENS_PER_HASH, Arrival
from pdserve.bench.sim.clock import Clock
from pdserve.bench.sim.coasting import FILLER_TOKEN
from pdserve.bench.sim.host import CONFIRMATION_S, LOAN_REQUEST_S, REQUEST_S
from pdserve.bench.sim.node import SimNode
from pdserve.bench.sim.scenario import Result, Scenario, Served
from pdserve.common.prompt import Prompt
from pdserve.engine import messages
from pdserve.router.nodes.index import NodeIndex
from pdserve.router.nodes.placement import FINISH_IN_PLACE_TOKENS, Job, Placement, Placer
from pdserve.router.nodes.view import NodeView
from pdserve.router.observability.live.latency import Latencies


@dataclass(slots=True, eq=False)
class _Stream:
    served: Served
    group: int | None  # It is None if the request does not count.
    prompt: list[int]
    length: int  # The prompt and the tokens that the client has.
    step: int = 0  # The number of the node's step that made the client's last token.
    token_s: float = 0.0  # When that token reached the client.
    attempt: int = 0  # The id of the attempt that serves it.
    successor: int = 0  # During a migration, the id of the attempt that will take over.


@dataclass(slots=True)
class _Attempt:
    """A stream's sequence on one node."""

    stream: _Stream
    node: SimNode
    placement: Placement
    tokens: list[int]
    deadline_s: float | None


@dataclass(slots=True)
class _Loan:
    lender: SimNode
    borrower: SimNode
    borrower_id: int  # The id of the borrower's sequence.
    start: int  # The borrower has the KV below this position.


class Traffic:
    def __init__(
        self, scenario: Scenario, clock: Clock, result: Result, on_end: Callable[[int | None, bool], None]
    ) -> None:
        self.nodes: dict[NodeView, SimNode] = {}
        self.node_index = NodeIndex([])
        self.latencies = Latencies()
        self.host_slowdown = 1.0
        self._scenario = scenario
        self._clock = clock
        self._result = result
        self._on_end = on_end
        self._itl_target_s = scenario.slo.itl_s
        # Placement takes a target of 0 for none.
        itl_target_s = self._itl_target_s if scenario.size_chunks and isfinite(self._itl_target_s) else 0.0
        ttft_target_s = scenario.slo.ttft_s if scenario.feedback and isfinite(scenario.slo.ttft_s) else 0.0
        rng = random.Random(scenario.seed)
        self._placer = Placer(scenario.remote_prefill_min_tokens, rng, itl_target_s, ttft_target_s)
        self._ids = count(1)  # One supply for attempts, loans and tokens.
        self._token_ids: dict[int, int] = {}
        self._attempts: dict[int, _Attempt] = {}
        self._loans: dict[int, _Loan] = {}

    def arrive(self, arrival: Arrival, served: Served, group: int | None) -> bool:
        """Returns whether any node takes the request."""
        stream = _Stream(served, group, prompt=self._prompt(arrival), length=arrival.input_len)
        job = Job(Prompt(stream.prompt), max_len=arrival.input_len + arrival.output_len)
        placement = self._placer.place(job, self.node_index, self._clock.now)
        if placement:
            stream.attempt = self._start(stream, stream.prompt, placement, held=False)
        else:
            self._on_end(group, False)
        return placement is not None

    def migrate_from(self, nodes: set[SimNode]) -> None:
        """Starts to migrate the streams on these nodes that have had their first token."""
        for number, attempt in list(self._attempts.items()):
            stream = attempt.stream
            served = stream.served
            if attempt.node not in nodes or stream.successor or stream.length <= served.input_len:
                continue
            self._count_coasted(stream, attempt.node, self._length_now(number))
            max_len = served.input_len + served.output_len
            if max_len - stream.length <= FINISH_IN_PLACE_TOKENS:
                continue
            tokens = stream.prompt + [FILLER_TOKEN] * (stream.length - served.input_len)
            placement = self._placer.place_move(
                Job(Prompt(tokens), max_len), attempt.node.view, self.node_index, self._clock.now
            )
            if placement:
                stream.successor = self._start(stream, tokens, placement, held=True)

    def on_event(self, node: SimNode, event: messages.Event) -> None:
        """Commands to nodes must go through the clock, because the node that is calling is in the middle of a turn."""
        if isinstance(event, messages.Sampled):
            self._take_token(node, event)
        elif isinstance(event, messages.WantsLoan):
            self._after(LOAN_REQUEST_S, self._lend, node, event)
        elif isinstance(event, messages.Lendable):
            self._transfer(event)
        elif isinstance(event, messages.Refused):
            self._after(LOAN_REQUEST_S, self._end_loan, event.id, 0)
        elif isinstance(event, messages.Held):
            self._after(REQUEST_S, self._hand_over, event.id)

    def _after(self, message_s: float, action: Callable[..., None], *arguments: object) -> None:
        """Calls `action` once a message that takes `message_s` on an idle host has arrived."""
        self._clock.at(self._clock.now + message_s * self.host_slowdown, action, *arguments)

    def _prompt(self, arrival: Arrival) -> list[int]:
        """Makes a prompt that shares tokens with others only where their hash ids are equal."""
        prompt: list[int] = []
        for hash_id in arrival.hash_ids:
            prompt += [self._token_ids.setdefault(hash_id, next(self._ids))] * TOKENS_PER_HASH
        del prompt[arrival.input_len :]
        return prompt + [next(self._ids)] * (arrival.input_len - len(prompt))

    def _start(self, stream: _Stream, tokens: list[int], placement: Placement, *, held: bool) -> int:
        """Submits a new attempt to its decoder, and returns its id. A held one waits until it is handed the stream."""
        number = next(self._ids)
        node = self.nodes[placement.decoder]
        served = stream.served
        deadline_s = None if placement.due_in_s is None else self._clock.now + placement.due_in_s
        self._attempts[number] = _Attempt(stream, node, placement, tokens, deadline_s)
        command = messages.Submit(
            number,
            messages.Purpose.GENERATE,
            Prompt(tokens),
            prompt_len=served.input_len,
            max_len=served.input_len + served.output_len,
        )
        command.borrow_min_tokens = placement.borrow_min_tokens if placement.prefiller or placement.holder else None
        command.held = held
        command.shared_tokens = placement.shared_tokens
        command.itl_target_s = placement.itl_target_s
        command.deadline_s = deadline_s
        command.loan_s = placement.loan_s
        command.overrun_s = node.view.overruns.usual_worst_s if self._scenario.feedback else 0.0
        node.catch_up()
        node.lifecycle.submit(command)
        node.run()
        return number

    def _lend(self, borrower: SimNode, wanted: messages.WantsLoan) -> None:
        outer_loan = self._loans.get(wanted.id)
        if outer_loan:
            # The borrower is a prefiller, which fetches a cached prefix for the loan that it computes.
            attempt = self._attempts.get(outer_loan.borrower_id)
            computes = False
        else:
            attempt = self._attempts.get(wanted.id)
            computes = bool(attempt and attempt.placement.prefiller)
        if attempt is None:
            return
        placement = attempt.placement
        number = next(self._ids)
        view = placement.prefiller if computes else placement.holder
        assert view is not None
        lender = self.nodes[view]
        self._loans[number] = _Loan(lender=lender, borrower=borrower, borrower_id=wanted.id, start=wanted.start)
        purpose = messages.Purpose.PREFILL if computes else messages.Purpose.SHARE
        tokens = attempt.tokens[: wanted.end]
        command = messages.Submit(number, purpose, Prompt(tokens), prompt_len=len(tokens), lend_from=wanted.start)
        command.borrow_min_tokens = 0 if computes and placement.holder else None
        command.shared_tokens = placement.shared_tokens
        command.itl_target_s = placement.itl_target_s
        command.deadline_s = attempt.deadline_s if computes else None
        if computes:
            self._result.prompt_tokens_lent += wanted.end - wanted.start
        lender.catch_up()
        lender.lifecycle.submit(command)
        lender.run()

    def _transfer(self, chunk: messages.Lendable) -> None:
        """Queues the chunk on both nodes' links. The loan ends when both have passed its last chunk."""
        loan = self._loans[chunk.id]
        lender = loan.lender
        borrower = loan.borrower
        now = self._clock.now
        size_bytes = (len(chunk.blocks) + len(chunk.recent_blocks)) * lender.view.member.kv_block_bytes
        duration_s = size_bytes / self._scenario.link_bytes_per_s
        borrower.bytes_received += size_bytes
        lender.sending_until = max(now, lender.sending_until) + duration_s
        borrower.receiving_until = max(now, borrower.receiving_until) + duration_s
        if chunk.last:
            borrower.tokens_borrowed += max(0, chunk.end - loan.start)
            read_at = max(lender.sending_until, borrower.receiving_until)
            self._clock.at(read_at + CONFIRMATION_S * self.host_slowdown, self._end_loan, chunk.id, chunk.end)

    def _end_loan(self, number: int, confirmed: int) -> None:
        loan = self._loans.pop(number)
        self._cancel(loan.lender, number)
        loan.borrower.catch_up()
        lifecycle = loan.borrower.lifecycle
        if confirmed > loan.start and not lifecycle.cache.shape.resumes_anywhere:
            # An engine goes on from a lender's window or state only if it has read that.
            read = messages.Read(loan.borrower_id, b"", b"", blocks=[], first=0, reply_to=0, recent_end=confirmed)
            if lifecycle.begin_read(read) is not None:
                lifecycle.end_read(loan.borrower_id)
        lifecycle.end_borrow(loan.borrower_id, confirmed)
        loan.borrower.run()

    def _hand_over(self, number: int) -> None:
        """Ends a migration, by moving the stream to the held attempt `number`."""
        successor = self._attempts.get(number)
        if successor is None:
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
        """The stream's present length, with the tokens of finished steps that it coasted through without events."""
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
        """Brings a stream up to `length`. While it coasted it got one token in every step, but no events."""
        steps = length - stream.length
        if steps > 0:
            stream.served.long_gaps += node.long_gaps(stream.step, stream.step + steps)
            stream.length = length
            stream.step += steps
            stream.token_s = node.deliveries[stream.step]

    def _take_token(self, node: SimNode, token: messages.Sampled) -> None:
        stream = self._attempts[token.id].stream
        served = stream.served
        now = node.deliveries[node.settled - 1]
        if token.position == served.input_len:
            served.first_s = now
            self.latencies.first_token(now, served.ttft_s)
        else:
            self._count_coasted(stream, node, token.position)
            if now - stream.token_s > self._itl_target_s:
                served.long_gaps += 1
        stream.length = token.position + 1
        stream.step = node.settled - 1
        stream.token_s = now
        if token.last:
            del self._attempts[token.id]
            if stream.successor:
                self._after(0, self._cancel, self._attempts.pop(stream.successor).node, stream.successor)
            served.last_s = now
            served.met = self._scenario.slo.is_met(served.ttft_s, served.output_len - 1, served.long_gaps)
            # The simulator keeps no ITLs, so it reports a single one that is over the target or under it.
            has_kept_pace = served.long_gaps <= allowed_long_gaps(served.output_len - 1)
            self.latencies.ended(now, served.ttft_s, [0.0 if has_kept_pace else inf], failed=False)
            self._on_end(stream.group, served.met)
