"""The HTML report of `pdctl bench`."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from xml.etree.ElementTree import Element

from pdserve.bench.goodput import ATTAINMENT, Slo
from pdserve.bench.load.attainment import meets, p99_itl_s, ttft_s
from pdserve.bench.load.outcome import Outcome
from pdserve.bench.load.results import Report, Search, Trial
from pdserve.bench.report.markup import document, facts, settings_list, table, tag
from pdserve.bench.report.plots import Axis, Series, gallery, plot
from pdserve.bench.report.text import (
    SIMULATED,
    caveats,
    conclusion,
    featured_trial,
    latency_rows,
    search_caveats,
    totals,
    trial_rows,
)
from pdserve.bench.report.wording import figure

_RATE_BINS = 60


def as_html(result: Report | Search, settings: dict[str, object]) -> str:
    parts = [tag("p", f"Measured at {result.endpoint}", class_="note")]
    if result.simulated:
        parts.append(_warning(SIMULATED))
    if isinstance(result, Report):
        parts += _run_sections(result)
    else:
        parts += _search_sections(result)
    parts.append(tag("h2", "Settings"))
    parts.append(settings_list(settings | {"seed": result.seed}))
    return document(f"pdctl bench: {result.model}", *parts)


def _warning(text: str) -> Element:
    return tag("p", text, class_="card doubt")


def _search_sections(search: Search) -> list[Element]:
    trials = search.by_rate

    def by_rate(name: str, colour: str, value_of: Callable[[Trial], float]) -> Series:
        points = [(trial.offered_per_s, value_of(trial)) for trial in trials if not math.isnan(value_of(trial))]
        return Series(name, colour, points, shape="joined dots")

    attainment_series = [
        by_rate("longest tenth of prompts", "orange", lambda trial: 100 * trial.attainment.longest_tenth_attainment),
        by_rate("all requests", "blue", lambda trial: 100 * trial.attainment.attainment),
    ]
    ttft_series = [
        by_rate("p50", "green", lambda trial: trial.report.summary.ttft_ms.p50),
        by_rate("p90", "blue", lambda trial: trial.report.summary.ttft_ms.p90),
    ]
    rate_axis = Axis("requests/s")
    attainment_axis = Axis("%", target=100 * ATTAINMENT, top=100)
    ttft_axis = Axis("ms", target=1000 * search.slo.ttft_s)
    headline = [tag("p", line) for line in [conclusion(search), *search_caveats(search)]]
    best_rows = [number for number, trial in enumerate(trials) if trial is search.best]
    parts = [
        tag("div", *headline, class_="card headline"),
        gallery(
            plot("Requests within the SLO, by rate", rate_axis, attainment_axis, attainment_series),
            plot("Time to first token, by rate", rate_axis, ttft_axis, ttft_series),
        ),
        table(trial_rows(search), marked=best_rows),
    ]
    if featured := featured_trial(search):
        parts.append(tag("h2", f"At {figure(featured.offered_per_s)} requests/s"))
        parts += _run_sections(featured.report)
    return parts


def _run_sections(report: Report) -> list[Element]:
    parts = [facts(totals(report))]
    parts += [_warning(caveat) for caveat in caveats(report)]
    parts += [_warning(f"{count:,} failed: {cause}") for cause, count in report.summary.errors.items()]
    completed = [outcome for outcome in report.outcomes if outcome.error is None]
    if completed:
        parts.append(table(latency_rows(report.summary)))
        parts.append(_run_plots(completed, report.slo))
    return parts


def _run_plots(completed: list[Outcome], slo: Slo | None) -> Element:
    targets = slo or Slo()
    met = [outcome for outcome in completed if meets(outcome, targets)]
    missed = [outcome for outcome in completed if not meets(outcome, targets)]

    def scatter(x_of: Callable[[Outcome], float], latency_s_of: Callable[[Outcome], float]) -> list[Series]:
        def points(outcomes: list[Outcome]) -> list[tuple[float, float]]:
            return [(x_of(outcome), 1000 * latency_s_of(outcome)) for outcome in outcomes]

        return [
            Series("within the SLO", "blue", points(met), shape="dots"),
            Series("missed it", "red", points(missed), shape="dots"),
        ]

    def sent_s(outcome: Outcome) -> float:
        return outcome.sent_s or 0.0

    def prompt_tokens(outcome: Outcome) -> float:
        return outcome.input_tokens

    ttft_axis = Axis("ms", target=1000 * targets.ttft_s)
    itl_axis = Axis("ms", target=1000 * targets.itl_s)
    share_axis = Axis("% of completed requests", target=100 * ATTAINMENT if slo else math.inf, top=100)
    time_axis = Axis("sent at, s")
    length_axis = Axis("prompt tokens", whole=True)
    return gallery(
        plot("Time to first token, cumulative", ttft_axis, share_axis, [_cdf(map(ttft_s, completed))]),
        plot("Each request's p99 gap, cumulative", itl_axis, share_axis, [_cdf(map(p99_itl_s, completed))]),
        plot("Time to first token, over the run", time_axis, ttft_axis, scatter(sent_s, ttft_s)),
        plot("Each request's p99 gap, over the run", time_axis, itl_axis, scatter(sent_s, p99_itl_s)),
        plot("Time to first token, by length", length_axis, ttft_axis, scatter(prompt_tokens, ttft_s)),
        plot("Output of these requests", Axis("s"), Axis("tokens/s"), [_output_rate(completed)]),
    )


def _cdf(latencies_s: Iterable[float]) -> Series:
    ordered_s = sorted(latencies_s)
    points = [(1000 * latency_s, 100 * rank / len(ordered_s)) for rank, latency_s in enumerate(ordered_s, 1)]
    return Series("requests", "blue", points)


def _output_rate(completed: list[Outcome]) -> Series:
    """Returns the output tokens a second over the run. A request's tokens are spread evenly over its chunks."""
    bin_s = max(outcome.ended_s for outcome in completed) / _RATE_BINS
    tokens_in_bin = [0.0] * _RATE_BINS
    for outcome in completed:
        chunks_in_bin = Counter(min(int(at_s / bin_s), _RATE_BINS - 1) for at_s in outcome.chunks_s)
        for index, num_chunks in chunks_in_bin.items():
            tokens_in_bin[index] += num_chunks * outcome.output_tokens / len(outcome.chunks_s)
    points = [((index + 0.5) * bin_s, tokens / bin_s) for index, tokens in enumerate(tokens_in_bin)]
    return Series("output", "blue", points)
