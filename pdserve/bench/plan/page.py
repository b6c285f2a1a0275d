"""The HTML report of `pdctl plan`."""

from collections.abc import Callable
from xml.etree.ElementTree import Element

from pdserve.bench.goodput import ATTAINMENT
from pdserve.bench.plan.layout import Kind
from pdserve.bench.plan.report import answers, notes, premises, table_rows, table_title
from pdserve.bench.plan.search import Plan
from pdserve.bench.plan.study import Measure
from pdserve.bench.report.markup import document, facts, settings_list, table, tag
from pdserve.bench.report.plots import Axis, Series, bars, gallery, plot
from pdserve.bench.report.wording import figure, percent
from pdserve.common.settings import Role

_COLOURS = {Kind.MIXED: "green", Kind.SPLIT: "blue", Kind.PLANNER: "purple"}
_ROLE_COLOURS = {Role.MIXED: "green", Role.DECODE: "blue", Role.PREFILL: "orange"}


def as_html(plan: Plan, settings: dict[str, object]) -> str:
    comparison = [] if plan.study.arithmetic.obstacle else _comparison(plan)
    return document(
        "pdctl plan",
        tag("p", "Every figure here is simulated. pdctl bench measures a live cluster.", class_="note"),
        tag("div", *map(_with_code, answers(plan)), class_="card headline"),
        facts(premises(plan)),
        *comparison,
        tag("h2", "Settings"),
        settings_list(settings),
    )


def _with_code(sentence: str) -> Element:
    """A paragraph in which the text between backticks is set as code."""
    parts = [tag("code", part) if number % 2 else part for number, part in enumerate(sentence.split("`"))]
    return tag("p", *parts)


def _comparison(plan: Plan) -> list[Element]:
    def by_layout(title: str, value: Callable[[Measure], float], format_value: Callable[[float], str]) -> Element:
        rows = []
        for row in plan.rows:
            if row.goodput:
                length = value(row.goodput)
                label = format_value(length)
            else:
                length = 0.0
                label = "ruled out" if row.ruled_out else "misses the SLO"
            rows.append((row.layout.name, _COLOURS[row.layout.kind], length, label))
        return bars(title, rows)

    max_goodput = max(row.goodput_per_s for row in plan.rows)
    winners = [number for number, row in enumerate(plan.rows) if row.goodput_per_s == max_goodput > 0]
    best_by_kind: dict[Kind, Measure] = {}
    for row in sorted(plan.rows, key=lambda row: -row.goodput_per_s):
        if row.goodput:
            best_by_kind.setdefault(row.layout.kind, row.goodput)
    figures = [
        by_layout("Goodput, requests/s", lambda measure: measure.offered_per_s, figure),
        by_layout("Longest tenth of prompts within the SLO", lambda measure: measure.longest_tenth_attainment, percent),
    ]
    decisions = []
    if best_by_kind:
        figures.append(_first_tokens(plan, list(best_by_kind.values())))
    if planner := best_by_kind.get(Kind.PLANNER):
        figures.append(_roles(plan, planner))
        if planner.decisions:
            reasons = facts((f"{at_s:,.0f} s", reason) for at_s, reason in planner.decisions)
            decisions = [tag("h2", "The planner's decisions at its goodput"), reasons]
    return [
        tag("h2", table_title(plan)),
        gallery(*figures),
        table(table_rows(plan), marked=winners),
        tag("p", " ".join(notes(plan)), class_="note"),
        *decisions,
    ]


def _first_tokens(plan: Plan, measures: list[Measure]) -> Element:
    target_ms = 1000 * plan.study.slo.ttft_s
    series = []
    for measure in measures:
        # The few late requests may be very late, and would squeeze the others against the axis.
        points = [(ms, rank) for rank, ms in enumerate(measure.ttft_percentiles_ms, 1) if ms <= 2 * target_ms]
        series.append(Series(measure.layout.name, _COLOURS[measure.layout.kind], points))
    share = Axis("% of requests", 100 * ATTAINMENT, top=100)
    return plot("Time to first token at each one's goodput", Axis("ms", target_ms), share, series)


def _roles(plan: Plan, planner: Measure) -> Element:
    last_s = max(plan.study.warmup_s + planner.duration_s, planner.roles[-1][0])
    ends_s = [at_s for at_s, _ in planner.roles[1:]] + [last_s]
    series = []
    roles = list(_ROLE_COLOURS)
    # Each area covers the lower part of the one before, which stacks them.
    for number, role in enumerate(roles):
        points = [
            (at_s, sum(counts[below] for below in roles[number:]))
            for (start_s, counts), end_s in zip(planner.roles, ends_s, strict=True)
            for at_s in (start_s, end_s)
        ]
        series.append(Series(role.value, _ROLE_COLOURS[role], points, "area"))
    return plot("The planner's roles at its goodput", Axis("s"), Axis("simulated nodes", whole=True), series)
