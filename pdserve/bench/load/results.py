"""What a run, or a search for goodput, came to."""

from collections.abc import Sequence
from dataclasses import dataclass

from pdserve.bench.goodput import Slo
from pdserve.bench.load.attainment import Attainment, judge
from pdserve.bench.load.outcome import Outcome
from pdserve.bench.load.summary import Summary, summarize
from pdserve.bench.load.target import Target


@dataclass(frozen=True)
class Report:
    endpoint: str
    model: str | None
    seed: int
    requests: int
    interrupted: bool
    summary: Summary
    outcomes: Sequence[Outcome]
    slo: Slo | None
    attained: Attainment | None
    simulated: bool = False

    @staticmethod
    def of(
        target: Target,
        seed: int,
        requests: int,
        outcomes: Sequence[Outcome],
        slo: Slo | None,
        *,
        interrupted: bool = False,
    ) -> "Report":
        summary = summarize(outcomes)
        attained = judge(outcomes, slo) if slo else None
        return Report(
            target.endpoint,
            target.model,
            seed,
            requests,
            interrupted,
            summary,
            outcomes,
            slo,
            attained,
            target.simulated,
        )


@dataclass(frozen=True)
class Trial:
    request_rate: float  # as asked for
    offered_per_s: float  # as it fell in the counted time
    attained: bool
    on_time: bool  # whether the generator kept up
    report: Report
    fell_behind: bool = False  # enough requests were in time, but the others waited too long

    @property
    def passed(self) -> bool:
        return self.attained and self.on_time

    @property
    def stopped_early(self) -> bool:
        return len(self.report.outcomes) < self.report.requests

    @property
    def shares(self) -> Attainment:
        assert self.report.attained is not None
        return self.report.attained

    @property
    def verdict(self) -> str:
        if not self.on_time:
            return "generator too slow"
        if self.fell_behind:
            return "fell behind"
        return "met" if self.attained else "missed, stopped early" if self.stopped_early else "missed"


@dataclass(frozen=True)
class Search:
    endpoint: str
    model: str | None
    seed: int
    slo: Slo
    interrupted: bool
    trials: list[Trial]
    simulated: bool = False

    @property
    def by_rate(self) -> list[Trial]:
        return sorted(self.trials, key=lambda trial: trial.request_rate)

    @property
    def best(self) -> Trial | None:
        return next((trial for trial in reversed(self.by_rate) if trial.passed), None)

    @property
    def is_lower_bound(self) -> bool:
        """Whether the search ended for another reason than the server's missing the SLO."""
        limit = next((trial for trial in self.by_rate if not trial.passed), None)
        return self.interrupted or limit is None or not limit.on_time
