"""The HTML report of `pdctl bench`."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from xml.etree.ElementTree import Element

from pdserve.bench.goodput import ATTAINMENT, Slo
from pdserve.bench.load.attainment import meets, p99_gap_s, ttft_s
from pdserve.bench.load.outcome import Outcome
from pdserve.bench.load.results import Report, Search
from pdserve.bench.report.markup import document, facts, settings_list, table, tag
from pdserve.bench.report.plots import Axis, Series, gallery, plot
from pdserve.bench.report.text import (
    SIMULATED,
    caveats,
    conclusion,
    latency_rows,
    search_caveats,
    telling_trial,
    totals,
    trial_rows,
)
from pdserve.bench.report.wording import figure

_RATE_BINS = 60


def as_html(result: Report | Search, settings: dict[str, object]) -> str:
    return document(
        f"pdctl bench: {result.model}",
        tag("p", f"Measured at {result.endpoint}", class_="note"),
        *([tag("p", SIMULATED, class_="card doubt")] if result.simulated else []),
        *(_run(result) if isinstance(result, Report) else _search(result)),
        tag("h2", "Settings"),
        settings_list(settings | {"seed": result.seed}),
    )


def _search(search: Search) -> list[Element]:
    trials = search.by_rate
    rate = Axis("requests/s")

    def shares(name: str, colour: str, field: str) -> Series:
        points = [(trial.offered_per_s, 100 * getattr(trial.shares, field)) for trial in trials]
        return Series(name, colour, points, "joined dots")

    def first_tokens(name: str, colour: str) -> Series:
        points = [(trial.offered_per_s, getattr(trial.report.summary.ttft_ms, name)) for trial in trials]
        return Series(name, colour, [point for point in points if not math.isnan(point[1])], "joined dots")

    attained = [
        shares("longest tenth of prompts", "orange", "longest_tenth_attainment"),
        shares("all requests", "blue", "attainment"),
    ]
    ttfts = [first_tokens("p50", "green"), first_tokens("p90", "blue")]
    parts = [
        tag("div", *(tag("p", line) for line in [conclusion(search), *search_caveats(search)]), class_="card headline"),
        gallery(
            plot("Requests within the SLO, by rate", rate, Axis("%", 100 * ATTAINMENT, top=100), attained),
            plot("Time to first token, by rate", rate, Axis("ms", 1000 * search.slo.ttft_s), ttfts),
        ),
        table(trial_rows(search), marked=[number for number, trial in enumerate(trials) if trial is search.best]),
    ]
    if shown := telling_trial(search):
        parts += [tag("h2", f"At {figure(shown.offered_per_s)} requests/s"), *_run(shown.report)]
    return parts


def _run(report: Report) -> list[Element]:
    parts = [facts(totals(report)), *(tag("p", doubt, class_="card doubt") for doubt in caveats(report))]
    if errors := report.summary.errors:
        parts += [tag("p", f"{count:,} failed: {cause}", class_="card doubt") for cause, count in errors.items()]
    if done := [outcome for outcome in report.outcomes if outcome.error is None]:
        parts += [table(latency_rows(report.summary)), gallery(*_plots(done, report.slo))]
    return parts


def _plots(done: list[Outcome], slo: Slo | None) -> list[Element]:
    targets = slo or Slo()
    ttft = Axis("ms", 1000 * targets.ttft_s)
    gap = Axis("ms", 1000 * targets.itl_s)
    share = Axis("% of completed requests", 100 * ATTAINMENT if slo else math.inf, top=100)
    groups: dict[bool, list[Outcome]] = {True: [], False: []}
    for outcome in done:
        groups[meets(outcome, targets)].append(outcome)

    def scatter(x: Callable[[Outcome], float], y_s: Callable[[Outcome], float]) -> list[Series]:
        return [
            Series(name, colour, [(x(outcome), 1000 * y_s(outcome)) for outcome in groups[met]], "dots")
            for met, name, colour in ((True, "within the SLO", "blue"), (False, "missed it", "red"))
        ]

    def sent_s(outcome: Outcome) -> float:
        return outcome.sent_s or 0.0

    when = Axis("sent at, s")
    length = Axis("prompt tokens", whole=True)
    return [
        plot("Time to first token, cumulative", ttft, share, [_cumulative(map(ttft_s, done))]),
        plot("Each request's p99 gap, cumulative", gap, share, [_cumulative(map(p99_gap_s, done))]),
        plot("Time to first token, over the run", when, ttft, scatter(sent_s, ttft_s)),
        plot("Each request's p99 gap, over the run", when, gap, scatter(sent_s, p99_gap_s)),
        plot("Time to first token, by length", length, ttft, scatter(lambda outcome: outcome.input_tokens, ttft_s)),
        plot("Output of these requests", Axis("s"), Axis("tokens/s"), [_output_rate(done)]),
    ]


def _cumulative(samples_s: Iterable[float]) -> Series:
    ordered = sorted(samples_s)
    return Series("requests", "blue", [(1000 * at, 100 * rank / len(ordered)) for rank, at in enumerate(ordered, 1)])


def _output_rate(done: list[Outcome]) -> Series:
    bin_s = max(outcome.ended_s for outcome in done) / _RATE_BINS
    tokens = [0.0] * _RATE_BINS
    for outcome in done:
        for number, chunks in Counter(min(int(at_s / bin_s), _RATE_BINS - 1) for at_s in outcome.chunks_s).items():
            tokens[number] += chunks * outcome.output_tokens / len(outcome.chunks_s)
    return Series("output", "blue", [((number + 0.5) * bin_s, count / bin_s) for number, count in enumerate(tokens)])
