"""The engine's loop: take commands, schedule a step, launch it, and settle each step when it finishes."""

import time
from concurrent.futures import Future

from pdserve.engine import messages
from pdserve.engine.backends.base import Backend
from pdserve.engine.cache.transfers import Transfers
from pdserve.engine.logits.processors import LogitsProcessors
from pdserve.engine.mailbox import Mailbox
from pdserve.engine.scheduler.scheduler import Scheduler
from pdserve.engine.step import Step, StepOutput
from pdserve.engine.timing import StepTimer
from pdserve.engine.vitals import GRACE_S, IDLE_TICK_S, Vitals

# A step counts as hung after the grace period plus this many times its predicted duration.
_HANG_FACTOR = 8
_LOAD_INTERVAL_S = 0.02


class Engine:
    """Runs wherever `tick` is called: in a node's engine process, or in the caller's own."""

    def __init__(
        self,
        *,
        backend: Backend,
        scheduler: Scheduler,
        transfers: Transfers,
        processors: LogitsProcessors,
        timer: StepTimer,
        mailbox: Mailbox,
        vitals: Vitals,
    ) -> None:
        self.backend = backend
        self.scheduler = scheduler
        self._lifecycle = scheduler.lifecycle
        self._transfers = transfers
        self._processors = processors
        self._timer = timer
        self._mailbox = mailbox
        self._vitals = vitals
        # The newest step, while its logits processors wait for the tokens of the step before it.
        self._unsampled: Step | None = None
        self._step_began_at = 0.0
        self._load = messages.Load()
        self._load_sent_at = 0.0
        self._expect_progress()

    def tick(self, timeout_s: float = 0.0) -> float:
        """Does one turn of the loop, after waiting up to `timeout_s` for something to do.

        Returns how long the next turn may wait.
        """
        scheduler = self.scheduler
        for command in self._mailbox.wait(timeout_s):
            self._handle(command)
        if self._unsampled and len(scheduler.in_flight) == 1:
            self._send_events()
            self._sample(self._unsampled)
        self._processors.drop_ended()
        scheduler.now = time.monotonic()
        scheduler.admit()
        can_launch = len(scheduler.in_flight) < self.backend.depth and not self._unsampled
        step = scheduler.schedule() if can_launch else None
        # Tokens and loans go out first, since launching a step can take longer than running one.
        sent_events = self._send_events()
        if step:
            self._launch(step)
        elif not scheduler.in_flight:
            self._expect_progress()
        # An idle engine holds its load back, so that the client first passes on the token or loan that it just got.
        is_load_deferred = sent_events and not scheduler.in_flight
        is_load_current = not is_load_deferred and self._send_load()
        if step:
            return 0.0
        return IDLE_TICK_S if is_load_current else _LOAD_INTERVAL_S

    def _handle(self, command: messages.Command) -> None:
        match command:
            case messages.Submit():
                self._lifecycle.submit(command)
                self._processors.open(command)
            case messages.Cancel():
                self._transfers.abandon_reads(command.id)
                self._lifecycle.cancel(command.id)
            case messages.Read():
                self._transfers.read(command)
            case messages.EndBorrow():
                self._transfers.abandon_reads(command.id)
                self._lifecycle.end_borrow(command.id, command.confirmed, command.cached)
            case messages.Media() if self.scheduler.media:
                self.scheduler.media.receive(command)
            case messages.Release():
                self._lifecycle.release(command.id, command.tokens)
            case messages.Confirm():
                self._lifecycle.confirm(command.id)
            case messages.Connect():
                self._transfers.connect(command)
            case messages.Time():
                timed = messages.Timed(
                    command.id,
                    duration_s=self._timer.time_shape(command.shape, command.repeats),
                    max_step_tokens=self.backend.capacity.max_step_tokens,
                    steps_in_flight=self.backend.depth,
                )
                self._lifecycle.events.append(timed)
            case messages.SetRole():
                self.scheduler.role = command.role

    def _launch(self, step: Step) -> None:
        follows_another = len(self.scheduler.in_flight) > 1
        if not follows_another:
            self._step_began_at = time.monotonic()
        self._expect_progress()
        self.backend.forward(step)
        if follows_another and self._processors.applies_to(step):
            self._unsampled = step
        else:
            self._sample(step)

    def _sample(self, step: Step) -> None:
        self._unsampled = None
        result = self.backend.sample(self._processors.edits(step))
        self._mailbox.when_done(result, self._settle)

    def _settle(self, result: Future[StepOutput]) -> None:
        now = time.monotonic()
        output = result.result()
        events = self._lifecycle.events
        if output.prompt_logprobs:
            for item in self.scheduler.in_flight[0]:
                if logprobs := output.prompt_logprobs.get(item.sequence):
                    events.append(messages.Scored(item.sequence, item.start + 1, logprobs))
        planned_s = self.scheduler.step_time.predict_s(self.scheduler.work[0])
        num_earlier_events = len(events)
        self.scheduler.finish(output, now - self._step_began_at)
        for event in events[num_earlier_events:]:
            if isinstance(event, messages.Sampled):
                event.planned_s = planned_s
        self._step_began_at = now
        self._expect_progress()

    def _expect_progress(self) -> None:
        scheduler = self.scheduler
        self._vitals.set_in_flight([item.sequence for step in scheduler.in_flight for item in step])
        predicted_s = sum(map(scheduler.step_time.predict_s, scheduler.work))
        self._vitals.expect_progress_within(GRACE_S + _HANG_FACTOR * predicted_s)

    def _send_events(self) -> bool:
        """Sends the pending events to the client. Returns whether there were any."""
        self._transfers.catch_up()
        events = self._lifecycle.events
        if not events:
            return False
        self._lifecycle.events = []
        self._mailbox.send(events)
        return True

    def _send_load(self) -> bool:
        """Sends the load and the cache's changes, at a bounded rate. Returns whether the client is now up to date."""
        now = time.monotonic()
        if now - self._load_sent_at < _LOAD_INTERVAL_S:
            return False
        load = self.scheduler.load()
        load.kv_bytes_received = self._transfers.bytes_received
        changes = self._lifecycle.cache.prefix_cache.take_changes()
        if changes or load != self._load:
            self._load = load
            self._load_sent_at = now
            self._mailbox.send([load, changes] if changes else [load])
        return True
