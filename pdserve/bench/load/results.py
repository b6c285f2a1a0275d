"""The results of one run, and of a search for goodput."""

from collections.abc import Sequence
from dataclasses import dataclass

from pdserve.bench.goodput import Slo
from pdserve.bench.load.attainment import Attainment, judge
from pdserve.bench.load.outcome import Outcome
from pdserve.bench.load.summary import Summary, summarize
from pdserve.bench.load.target import Target


@dataclass(frozen=True)
class Report:
    """The result of one run."""

    endpoint: str
    model: str | None
    seed: int
    requests: int  # How many were planned. A run that stopped early has fewer outcomes.
    interrupted: bool
    summary: Summary
    outcomes: Sequence[Outcome]
    slo: Slo | None
    attainment: Attainment | None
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
        return Report(
            endpoint=target.endpoint,
            model=target.model,
            seed=seed,
            requests=requests,
            interrupted=interrupted,
            summary=summarize(outcomes),
            outcomes=outcomes,
            slo=slo,
            attainment=judge(outcomes, slo) if slo else None,
            simulated=target.simulated,
        )


@dataclass(frozen=True)
class Trial:
    """One run of a search, at one request rate."""

    request_rate: float  # The mean rate that the search asked for.
    offered_per_s: float  # The rate at which requests were actually due in the measured window.
    met_slo: bool
    generator_kept_up: bool
    report: Report
    server_fell_behind: bool = False  # Enough requests met the SLO, but the others waited too long.

    @property
    def passed(self) -> bool:
        return self.met_slo and self.generator_kept_up

    @property
    def stopped_early(self) -> bool:
        return len(self.report.outcomes) < self.report.requests

    @property
    def attainment(self) -> Attainment:
        assert self.report.attainment is not None
        return self.report.attainment

    @property
    def verdict(self) -> str:
        if not self.generator_kept_up:
            return "generator too slow"
        if self.server_fell_behind:
            return "fell behind"
        if self.met_slo:
            return "met"
        return "missed, stopped early" if self.stopped_early else "missed"


@dataclass(frozen=True)
class Search:
    """The result of a search for goodput."""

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
        """The trial with the highest rate that passed."""
        return next((trial for trial in reversed(self.by_rate) if trial.passed), None)

    @property
    def is_lower_bound(self) -> bool:
        """Whether the goodput may be higher than `best`, because the server never missed the SLO just above it."""
        first_failed = next((trial for trial in self.by_rate if not trial.passed), None)
        return self.interrupted or first_failed is None or not first_failed.generator_kept_up
