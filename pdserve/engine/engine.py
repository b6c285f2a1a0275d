"""The engine's loop: take commands, schedule, launch, and settle each step as it finishes."""

import time
from concurrent.futures import Future
from typing import NoReturn

from pdserve.common.arithmetic import ceil_div
from pdserve.common.sampling import Sampling
from pdserve.engine import messages as m
from pdserve.engine.backends.base import Backend
from pdserve.engine.cache.transfers import Transfers
from pdserve.engine.logits.processors import LogitsProcessors
from pdserve.engine.mailbox import Mailbox
from pdserve.engine.scheduler.scheduler import Scheduler
from pdserve.engine.speculation.base import Speculation
from pdserve.engine.step import ScheduledSequence, Shape, Step, StepOutput
from pdserve.engine.timing import drafting_steps, first_model, make_step, time_step
from pdserve.engine.vitals import GRACE_S, IDLE_TICK_S, Vitals

# A step counts as hung after the grace plus so many times its predicted duration: a long step is no hang.
_PATIENCE = 8
_LOAD_INTERVAL_S = 0.02


class Engine:
    def __init__(
        self,
        backend: Backend,
        scheduler: Scheduler,
        transfers: Transfers,
        guides: LogitsProcessors,
        mailbox: Mailbox,
        vitals: Vitals,
        attention_share: float,
    ) -> None:
        self._backend = backend
        self._scheduler = scheduler
        self._lifecycle = scheduler.lifecycle
        self._transfers = transfers
        self._mailbox = mailbox
        self._vitals = vitals
        self._guides = guides
        self._attention_share = attention_share
        self._unsampled: Step | None = None  # the latest step, while its edits wait for the tokens of the one before
        self._step_began = 0.0
        self._load = m.Load()
        self._load_sent = 0.0

    def calibrate(self, speculation: Speculation | None) -> None:
        """Times a few steps. It also runs, before any request, all that compiles on first use."""
        backend = self._backend
        capacity = self._backend.capacity
        size = self._lifecycle.block_size
        backend.launch([ScheduledSequence(0, 0, [0, 0], [0, 1][: ceil_div(2, size)], seal=size > 2)]).result()
        backend.launch([ScheduledSequence(0, 0, [0], [0], Sampling(1.0))]).result()
        for step in drafting_steps(backend, size, speculation) if speculation else ():
            backend.launch(step).result()
        tokens, sequences = (1024, 32) if backend.depth > 1 else (64, 4)  # A CPU is spared the larger steps.
        tokens = min(tokens, capacity.max_step_tokens, capacity.max_model_len)
        sequences = min(sequences, capacity.max_step_tokens, self._scheduler.max_items)
        longest = min(capacity.max_model_len, capacity.num_blocks * size) if backend.depth > 1 else 0
        self._scheduler.step_time = first_model(self._time, tokens, sequences, self._attention_share, longest)
        self._expect_progress()

    def run(self) -> NoReturn:
        scheduler = self._scheduler
        timeout_s = 0.0
        while True:
            for command in self._mailbox.wait(timeout_s):
                self._obey(command)
            if self._unsampled and len(scheduler.in_flight) == 1:
                self._send_events()
                self._sample(self._unsampled)
            self._guides.drop_ended()
            scheduler.now = time.monotonic()
            scheduler.admit()
            has_room = len(scheduler.in_flight) < self._backend.depth and not self._unsampled
            step = scheduler.schedule() if has_room else None
            # Tokens and loans go out first, since launching a step can take longer than a step.
            had_events = self._send_events()
            if step:
                self._launch(step)
            elif not scheduler.in_flight:
                self._expect_progress()
            load_is_current = self._send_load(yielding=had_events and not scheduler.in_flight)
            timeout_s = 0 if step else IDLE_TICK_S if load_is_current else _LOAD_INTERVAL_S

    def _obey(self, command: m.Command) -> None:
        match command:
            case m.Submit():
                self._lifecycle.submit(command)
                self._guides.open(command)
            case m.Cancel():
                self._transfers.abandon_reads(command.id)
                self._lifecycle.cancel(command.id)
            case m.Read():
                self._transfers.read(command)
            case m.EndBorrow():
                self._transfers.abandon_reads(command.id)
                self._lifecycle.end_borrow(command.id, command.confirmed, command.cached)
            case m.Release():
                self._lifecycle.release(command.id, command.tokens)
            case m.Confirm():
                self._lifecycle.confirm(command.id)
            case m.Connect():
                self._transfers.connect(command)
            case m.Time():
                duration_s = self._time(command.shape, command.repeats)
                limits = self._backend.capacity.max_step_tokens, self._backend.depth
                self._lifecycle.events.append(m.Timed(command.id, duration_s, *limits))
            case m.SetRole():
                self._scheduler.role = command.role

    def _time(self, shape: Shape, repeats: int = 2) -> float:
        return time_step(self._backend, make_step(self._backend, self._lifecycle.block_size, shape), repeats)

    def _launch(self, step: Step) -> None:
        if len(self._scheduler.in_flight) == 1:
            self._step_began = time.monotonic()
        self._expect_progress()
        self._backend.forward(step)
        if len(self._scheduler.in_flight) > 1 and self._guides.concern(step):
            self._unsampled = step
        else:
            self._sample(step)

    def _sample(self, step: Step) -> None:
        self._unsampled = None
        self._mailbox.when_done(self._backend.sample(self._guides.edits(step)), self._settle)

    def _settle(self, result: Future[StepOutput]) -> None:
        now = time.monotonic()
        outcome = result.result()
        for item in self._scheduler.in_flight[0] if outcome.prompt_logprobs else ():
            if scored := outcome.prompt_logprobs.get(item.sequence):
                self._lifecycle.events.append(m.Scored(item.sequence, item.start + 1, scored))
        planned_s = self._scheduler.step_time.predict_s(self._scheduler.work[0])
        earlier_events = len(self._lifecycle.events)
        self._scheduler.finish(outcome, now - self._step_began)
        for event in self._lifecycle.events[earlier_events:]:
            if isinstance(event, m.Sampled):
                event.planned_s = planned_s
        self._step_began = now
        self._expect_progress()

    def _expect_progress(self) -> None:
        self._vitals.set_in_flight([item.sequence for step in self._scheduler.in_flight for item in step])
        predicted_s = sum(map(self._scheduler.step_time.predict_s, self._scheduler.work))
        self._vitals.expect_progress_within(GRACE_S + _PATIENCE * predicted_s)

    def _send_events(self) -> bool:
        self._transfers.catch_up()
        events = self._lifecycle.events
        self._lifecycle.events = []
        if events:
            self._mailbox.send(events)
        return bool(events)

    def _send_load(self, *, yielding: bool) -> bool:
        """Sends what has changed, at a bounded rate. Returns whether the front is now up to date.

        While `yielding`, it leaves the front to pass on the token or loan that it was just given.
        """
        now = time.monotonic()
        if yielding or now - self._load_sent < _LOAD_INTERVAL_S:
            return False
        load = self._scheduler.load()
        load.kv_bytes_received = self._transfers.bytes_received
        changes = self._lifecycle.cache.take_changes()
        if changes or load != self._load:
            self._load = load
            self._load_sent = now
            self._mailbox.send([load, changes] if changes else [load])
        return True
