"""Chooses which simulations to run. No choice depends on which of them ends first, so a plan repeats exactly."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from pdserve.bench.goodput import highest
from pdserve.bench.plan.layout import Kind, Layout, alternatives
from pdserve.bench.plan.study import Measure, Study
from pdserve.bench.plan.workers import Pending, Workers, workers
from pdserve.bench.report.wording import figure, percent
from pdserve.common.settings import Role
from pdserve.common.wording import counted

_USUAL_SHARE = 0.85  # of what nodes could compute, the part that they can within an SLO; only a first guess


@dataclass(frozen=True)
class Row:
    layout: Layout
    goodput: Measure | None = None
    ruled_out: str | None = None

    @property
    def goodput_per_s(self) -> float:
        return self.goodput.rate_per_s if self.goodput else 0.0


@dataclass(frozen=True)
class Plan:
    study: Study
    fewest: Measure | None  # under the load. Of layouts that tie it is all mixed, which is the simplest to run.
    fewest_mixed: Measure | None
    rows: list[Row]  # every layout of one number of nodes, all mixed first

    @property
    def nodes(self) -> int:
        return self.rows[0].layout.nodes


def most_nodes(study: Study) -> int:
    """Where the search for a size gives up. Bursts can need many times the nodes that the mean load does."""
    return max(64, 16 * _likely_nodes(study))


def make_plan(study: Study, nodes: int | None) -> Plan:
    """Compares layouts on `nodes` nodes, or else on as many as the load needs."""
    if obstacle := study.arithmetic.obstacle:
        layouts = [Layout(Kind.MIXED, nodes or 2), *alternatives(nodes or 2)]
        return Plan(study, None, None, [Row(layout, ruled_out=obstacle) for layout in layouts])
    with workers() as pool:
        baseline = _start_baseline(study, pool, nodes) if nodes else None
        likely = _likely_nodes(study)
        most = most_nodes(study)
        mixed = _fewest(study, pool, lambda count: [Layout(Kind.MIXED, count)], likely, range(1, most + 1))
        if mixed:
            likely = most = mixed.layout.nodes - 1
        fewest = _fewest(study, pool, alternatives, likely, range(2, most + 1)) or mixed
        nodes = nodes or max(2, fewest.layout.nodes if fewest else likely)
        return Plan(study, fewest, mixed, _compare(study, pool, nodes, baseline or _start_baseline(study, pool, nodes)))


def _likely_nodes(study: Study) -> int:
    return math.ceil(study.rate_per_s / study.arithmetic.node_per_s / _USUAL_SHARE)


def _fewest(
    study: Study, pool: Workers, layouts_of: Callable[[int], list[Layout]], guess: int, sizes: range
) -> Measure | None:
    """The best of the smallest layouts that serve the load: exactly up to 50 nodes, and to within 2% beyond."""
    best: dict[int, Measure | None] = {}

    def start(layout: Layout) -> Pending:
        def tell(measure: Measure | None) -> str:
            verdict = f"meets the SLO ({percent(measure.attainment)})" if measure else "misses the SLO"
            return f"{counted(layout.nodes, 'node')}, {layout.name}: {verdict} at {figure(study.rate_per_s)} requests/s"

        return pool.start(tell, study.serve, layout)

    def passes(load_per_node: float) -> bool:
        nodes = min(max(round(1 / load_per_node), sizes[0]), sizes[-1])
        if nodes not in best:
            pending = [start(layout) for layout in layouts_of(nodes) if _limit(study, layout) >= study.rate_per_s]
            passed = [measure for each in pending if (measure := each.result())]
            best[nodes] = max(passed, key=lambda measure: measure.attainment, default=None)
        return best[nodes] is not None

    if sizes:
        highest(passes, 1 / guess, spread=1.08, floor=1 / sizes[-1], ceiling=1 / sizes[0])
    return next((best[nodes] for nodes in sorted(best) if best[nodes]), None)


def _start_baseline(study: Study, pool: Workers, nodes: int) -> Pending:
    guess = _USUAL_SHARE * nodes * study.arithmetic.node_per_s
    return _start_goodput(study, pool, Layout(Kind.MIXED, nodes), guess, 1.17)


def _compare(study: Study, pool: Workers, nodes: int, baseline: Pending) -> list[Row]:
    mixed = Row(Layout(Kind.MIXED, nodes), baseline.result())
    likely = mixed.goodput_per_s or nodes * study.arithmetic.node_per_s / 2
    layouts = alternatives(nodes)
    # The split with the most decode nodes is always simulated, so that there is one to show how much is lost.
    worth_it = [layout for layout in layouts if layout in layouts[:2] or _limit(study, layout) >= mixed.goodput_per_s]
    pending = {
        layout: _start_goodput(study, pool, layout, min(likely, 0.8 * _limit(study, layout)), 1.08)
        for layout in worth_it
    }
    return [mixed] + [
        Row(layout, pending[layout].result())
        if layout in pending
        else Row(layout, ruled_out=f"too few decode nodes for more than {figure(_limit(study, layout))} requests/s")
        for layout in layouts
    ]


def _start_goodput(study: Study, pool: Workers, layout: Layout, guess: float, spread: float) -> Pending:
    def tell(measure: Measure | None) -> str:
        goodput = f"a goodput of {figure(measure.rate_per_s)} requests/s" if measure else "misses the SLO at any rate"
        return f"{counted(layout.nodes, 'node')}, {layout.name}: {goodput}"

    return pool.start(tell, study.goodput, layout, guess, spread)


def _limit(study: Study, layout: Layout) -> float:
    """Prefill sets no such limit, since decode nodes take over what prefill nodes cannot do in time."""
    if layout.kind is not Kind.SPLIT:
        return math.inf
    return study.arithmetic.decode_limit_per_s(layout.simulated_counts[Role.DECODE]) * layout.scale
