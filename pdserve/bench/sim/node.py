"""A simulated node: the engine's loop around the product's scheduler, with step times from a profile."""

import random
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable

from pdserve.bench.sim.blocks import Blocks
from pdserve.bench.sim.clock import Clock
from pdserve.bench.sim.coasting import FILLER_TOKEN, CoastingScheduler
from pdserve.bench.sim.host import TURNAROUND_S
from pdserve.bench.sim.scenario import Scenario
from pdserve.common.registry.records import Assignment, Fingerprint, Member, NodeState
from pdserve.common.settings import Role
from pdserve.common.steptime import StepTime, Work
from pdserve.common.wire import node_pb2 as pb
from pdserve.engine import messages
from pdserve.engine.step import Shape, work_of_shape
from pdserve.engine.timing import ATTENTION_HANDICAP, first_model
from pdserve.router.nodes.view import NodeView

_REPORT_INTERVAL_S = 0.03
# Noise and delays repeat after these numbers of steps. Both are prime, so the two never fall into step.
_NOISE_PERIOD = 4099
_DELAY_PERIOD = 4093
_MIN_CRUISE_STEPS = 4
_MAX_CRUISE_STEPS = 48
_LOAD_FIELDS = messages.Load.__struct_fields__


class SimNode:
    """Whoever gives the scheduler a command calls `catch_up` before it and `run` after it.

    While all of its sequences coast, the node *cruises*: it works out the ends of many steps at once, and tells the
    scheduler of them afterwards.
    """

    def __init__(
        self,
        name: str,
        role: Role,
        scenario: Scenario,
        clock: Clock,
        on_event: Callable[["SimNode", messages.Event], None],
        blocks: Blocks,
    ) -> None:
        profile = scenario.profile
        self._profile = profile
        self._clock = clock
        self._on_event = on_event
        self._itl_target_s = scenario.slo.itl_s
        num_blocks = profile.kv_tokens // blocks.size
        max_tokens = scenario.max_step_tokens or profile.max_step_tokens
        self.lifecycle = blocks.lifecycle(num_blocks, profile.max_num_seqs)
        self.scheduler = CoastingScheduler(self.lifecycle, max_tokens, profile.max_num_seqs)
        self.scheduler.role = role
        self.scheduler.step_time = _calibrated(scenario, max_tokens)
        self._turnaround_s = TURNAROUND_S if profile.steps_in_flight == 1 else 0.0
        fingerprint = Fingerprint(weights="sim", config="", kv_dtype="", block_size=blocks.size)
        block_bytes = blocks.size * profile.kv_token_bytes
        member = Member(
            id=name,
            address="",
            host="",
            pod=None,
            pid=0,
            backend="sim",
            gpus=[],
            model="",
            served_model_name="",
            revision="",
            tokenizer="",
            fingerprint=fingerprint,
            max_model_len=profile.longest_sequence(blocks.size),
            kv_blocks=num_blocks,
            kv_block_bytes=block_bytes,
            cache_shape=blocks.shape,
        )
        self.view = NodeView(member, Assignment(role))
        self.sending_until = 0.0
        self.receiving_until = 0.0
        self.bytes_received = 0
        self.tokens_borrowed = 0
        self._link_bytes_per_s = scenario.link_bytes_per_s

        rng = random.Random(f"{scenario.seed} {name}")
        self._noise = [max(0.1, rng.gauss(1, scenario.noise)) for _ in range(_NOISE_PERIOD)]
        self._delays_s = [scenario.host.delay_s * rng.expovariate(1) for _ in range(_DELAY_PERIOD)]
        self.host_slowdown = 1.0
        self.step_ends = array("d")  # When each step that was launched ends.
        self.deliveries = array("d")  # When each step's tokens reach their clients.
        self.settled = 0  # The scheduler has settled this many steps.
        self._long_steps: list[int] = []  # The steps whose tokens came later than the ITL target allows.
        self._cruise: list[float] = []  # The ends of the steps that the scheduler has yet to hear of.
        self._alarm = 0  # Alarms are numbered, and only the latest one takes effect.
        self._alarm_set = False
        self._report_due = False
        self._reported_at = 0.0
        self._reports = 0
        self._report()

    def long_gaps(self, after: int, until: int) -> int:
        """Counts the ITLs above the target between the deliveries of two steps."""
        return bisect_right(self._long_steps, until) - bisect_right(self._long_steps, after)

    def catch_up(self) -> None:
        """Ends a cruise, in the state that single steps would have reached by now."""
        if cruise := self._cruise:
            settled = bisect_left([*self.step_ends[self.settled :], *cruise], self._clock.now)
            self._end_cruise(settled)
            self.scheduler.schedule()
            self._note_step(cruise[settled], self._plan_s())
            self._alarm += 1
            self._alarm_set = False

    def run(self, *, changed: bool = True) -> None:
        scheduler = self.scheduler
        clock = self._clock
        ends = self.step_ends
        scheduler.now = clock.now
        scheduler.admit()
        while len(scheduler.in_flight) < self._profile.steps_in_flight and scheduler.schedule() is not None:
            follows = bool(ends) and ends[-1] >= clock.now
            start = ends[-1] if follows else clock.now
            end = start + self._step_s(scheduler.work[-1]) * self._noise[len(ends) % _NOISE_PERIOD]
            self._note_step(end, self._plan_s() if follows and scheduler.num_decodes else None)
        if scheduler.in_flight and not self._alarm_set:
            self._alarm_set = True
            clock.at(ends[self.settled], self._finish_step, self._alarm)
        if changed and not self._report_due:
            self._report_due = True
            clock.at(max(clock.now, self._reported_at + _REPORT_INTERVAL_S), self._report)
        self.lifecycle.grants.clear()
        self._pass_on_events()

    def _pass_on_events(self) -> None:
        if events := self.lifecycle.events:
            self.lifecycle.events = []
            for event in events:
                self._on_event(self, event)

    def _finish_step(self, alarm: int) -> None:
        if alarm != self._alarm:
            return
        scheduler = self.scheduler
        ends = self.step_ends
        index = self.settled
        step = scheduler.in_flight[0]
        self.settled = index + 1
        self._alarm_set = False
        if step:
            duration_s = self._step_s(scheduler.work[0]) * self._noise[index % _NOISE_PERIOD]
            scheduler.settle([FILLER_TOKEN] * len(step), duration_s)
            self.run()
            return
        scheduler.settle([])
        is_full = len(ends) - index == self._profile.steps_in_flight
        if is_full and (steps := scheduler.unchanged_steps()) >= _MIN_CRUISE_STEPS:
            self._start_cruise(min(steps, _MAX_CRUISE_STEPS))
        else:
            self.run(changed=False)

    def _start_cruise(self, steps: int) -> None:
        work = self.scheduler.next_work()
        ends = self.step_ends
        noise = self._noise
        step_s = self._step_s(work)
        growth_s = self.scheduler.key_growth * self._profile.key_s
        end = ends[-1]
        for number in range(len(ends), len(ends) + steps):
            end += step_s * noise[number % _NOISE_PERIOD]
            step_s += growth_s
            self._cruise.append(end)
        self._alarm += 1
        self._clock.at(self._cruise[steps - 1 - len(self.scheduler.in_flight)], self._finish_cruise, self._alarm)

    def _finish_cruise(self, alarm: int) -> None:
        if alarm == self._alarm:
            self._end_cruise(len(self._cruise))
            if (steps := self.scheduler.unchanged_steps()) >= _MIN_CRUISE_STEPS:
                self._start_cruise(min(steps, _MAX_CRUISE_STEPS))
            else:
                self.run(changed=False)

    def _end_cruise(self, steps: int) -> None:
        if steps:
            work = self.scheduler.next_work()
            model = self.scheduler.step_time
            planned_s = model.predict_s(work)
            growth_s = self.scheduler.key_growth * model.key_s
            self.scheduler.advance(steps)
            for index, end in enumerate(self._cruise[:steps]):
                self._note_step(end, planned_s + index * growth_s)
        self.settled += steps
        self._cruise = []

    def _step_s(self, work: Work) -> float:
        return self._profile.step_s(work) + self._turnaround_s

    def _plan_s(self) -> float:
        """Returns the time that the scheduler predicts for its latest step."""
        return self.scheduler.step_time.predict_s(self.scheduler.work[-1])

    def _note_step(self, end: float, planned_s: float | None) -> None:
        """`planned_s` is None if no stream has a token in both this step and the one before."""
        number = len(self.step_ends)
        delivery = end + self._delays_s[number % _DELAY_PERIOD] * self.host_slowdown
        if number:
            itl_s = delivery - self.deliveries[-1]
            if itl_s < 0:
                delivery = self.deliveries[-1]
                itl_s = 0.0
            elif itl_s > self._itl_target_s:
                self._long_steps.append(number)
            if planned_s is not None:
                self.view.overruns.add(itl_s - planned_s)
        self.step_ends.append(end)
        self.deliveries.append(delivery)

    def _report(self) -> None:
        load = self.scheduler.load()
        fields = {name: getattr(load, name) for name in _LOAD_FIELDS}
        report = pb.Report(state=NodeState.READY, role=self.scheduler.role, number=self._reports, **fields)
        report.startup_s = self._profile.startup_s
        if self.bytes_received:
            totals = report.transfers["sim"]
            totals.tokens = self.tokens_borrowed
            totals.size_bytes = self.bytes_received
            totals.duration_s = self.bytes_received / self._link_bytes_per_s
        if changes := self.lifecycle.cache.prefix_cache.take_changes():
            report.cached.extend(changes.cached)
            report.evicted.extend(changes.evicted)
        self.view.take_report(report, self._clock.now)
        self._report_due = False
        self._reported_at = self._clock.now
        self._reports += 1


def _calibrated(scenario: Scenario, max_tokens: int) -> StepTime:
    """Returns the step-time model that an engine would start with."""
    profile = scenario.profile

    def time_s(shape: Shape) -> float:
        return profile.step_s(work_of_shape(shape, profile.counter))

    share = scenario.assumed_attention_share
    if share is None:
        share = profile.pair_s * (profile.curve_tokens[-1] / profile.curve_s[-1]) / ATTENTION_HANDICAP
        share *= profile.cache_shape.blocks_per_page
    return first_model(
        time_s, tokens=min(1024, max_tokens), sequences=32, attention_share=share, counter=profile.counter
    )
