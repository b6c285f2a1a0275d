"""Chooses which simulations to run. No choice depends on which of them ends first, so a plan repeats exactly."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pdserve.bench.goodput import highest
from pdserve.bench.plan.layout import Kind, Layout, alternatives
from pdserve.bench.plan.study import Measure, Study
from pdserve.bench.plan.workers import Pending, Workers, workers
from pdserve.bench.report.wording import figure, percent
from pdserve.common.settings import Role
from pdserve.common.wording import counted

# Searches start from the guess that nodes reach this share of what they could compute, within an SLO.
_USUAL_SHARE = 0.85
# A search's first step, as a factor: from that guess, and from the goodput of all mixed, which is a closer one.
_WIDE_SPREAD = 1.17
_NARROW_SPREAD = 1.08


@dataclass(frozen=True)
class Row:
    layout: Layout
    goodput: Measure | None = None
    ruled_out: str | None = None

    @property
    def goodput_per_s(self) -> float:
        return self.goodput.offered_per_s if self.goodput else 0.0


@dataclass(frozen=True)
class Plan:
    study: Study
    # The smallest layout that serves the load. In a tie it is all mixed, which is the simplest to run.
    fewest: Measure | None
    fewest_mixed: Measure | None
    rows: list[Row]  # Every layout of one number of nodes, with all mixed first.

    @property
    def nodes(self) -> int:
        return self.rows[0].layout.nodes


def max_nodes(study: Study) -> int:
    """The size at which the search gives up. Bursts can need many times the nodes that the mean load does."""
    return max(64, 16 * _likely_nodes(study))


def make_plan(study: Study, nodes: int | None) -> Plan:
    """Compares layouts on `nodes` nodes, or else on as many as the load needs."""
    obstacle = study.arithmetic.obstacle
    if obstacle:
        layouts = [Layout(Kind.MIXED, nodes or 2), *alternatives(nodes or 2)]
        return Plan(study, fewest=None, fewest_mixed=None, rows=[Row(layout, ruled_out=obstacle) for layout in layouts])
    with workers() as pool:
        baseline = _start_baseline(study, pool, nodes) if nodes else None
        guess = _likely_nodes(study)
        largest = max_nodes(study)
        fewest_mixed = _fewest(study, pool, _all_mixed, guess, sizes=range(1, largest + 1))
        if fewest_mixed:
            # Other layouts are of interest only if they need fewer nodes.
            largest = fewest_mixed.layout.nodes - 1
            guess = largest
        fewest = _fewest(study, pool, alternatives, guess, sizes=range(2, largest + 1)) or fewest_mixed
        nodes = nodes or max(2, fewest.layout.nodes if fewest else guess)
        baseline = baseline or _start_baseline(study, pool, nodes)
        return Plan(study, fewest, fewest_mixed, rows=_compare(study, pool, nodes, baseline))


def _all_mixed(nodes: int) -> list[Layout]:
    return [Layout(Kind.MIXED, nodes)]


def _likely_nodes(study: Study) -> int:
    return math.ceil(study.rate_per_s / study.arithmetic.node_per_s / _USUAL_SHARE)


def _fewest(
    study: Study, pool: Workers, layouts_of: Callable[[int], list[Layout]], guess: int, sizes: range
) -> Measure | None:
    """The best of the smallest layouts that serve the load: exactly up to 50 nodes, and to within 2% beyond."""
    best: dict[int, Measure | None] = {}

    def start(layout: Layout) -> Pending:
        def describe(measure: Measure | None) -> str:
            verdict = f"meets the SLO ({percent(measure.attainment)})" if measure else "misses the SLO"
            return f"{counted(layout.nodes, 'node')}, {layout.name}: {verdict} at {figure(study.rate_per_s)} requests/s"

        return pool.start(partial(study.serve, layout), describe)

    def passes(load_per_node: float) -> bool:
        """The search looks for the highest value that passes, so it is given the inverse of the number of nodes."""
        nodes = min(max(round(1 / load_per_node), sizes[0]), sizes[-1])
        if nodes not in best:
            pending = [start(layout) for layout in layouts_of(nodes) if _rate_limit(study, layout) >= study.rate_per_s]
            measures = [future.result() for future in pending]
            passed = [measure for measure in measures if measure]
            best[nodes] = max(passed, key=lambda measure: measure.attainment, default=None)
        return best[nodes] is not None

    if sizes:
        highest(passes, 1 / guess, spread=_NARROW_SPREAD, floor=1 / sizes[-1], ceiling=1 / sizes[0])
    return next((best[nodes] for nodes in sorted(best) if best[nodes]), None)


def _start_baseline(study: Study, pool: Workers, nodes: int) -> Pending:
    """Starts the search for the goodput of all mixed, with which the other layouts are compared."""
    guess = _USUAL_SHARE * nodes * study.arithmetic.node_per_s
    return _start_goodput(study, pool, Layout(Kind.MIXED, nodes), guess, _WIDE_SPREAD)


def _compare(study: Study, pool: Workers, nodes: int, baseline: Pending) -> list[Row]:
    mixed = Row(Layout(Kind.MIXED, nodes), baseline.result())
    guess = mixed.goodput.rate_per_s if mixed.goodput else nodes * study.arithmetic.node_per_s / 2
    layouts = alternatives(nodes)
    # The planner and the split with the most decode nodes are always simulated, so that the report shows how much a
    # split loses.
    always_simulated = layouts[:2]
    pending = {}
    for layout in layouts:
        limit = _rate_limit(study, layout)
        if layout in always_simulated or limit >= mixed.goodput_per_s:
            pending[layout] = _start_goodput(study, pool, layout, min(guess, 0.8 * limit), _NARROW_SPREAD)
    rows = [mixed]
    for layout in layouts:
        if layout in pending:
            rows.append(Row(layout, pending[layout].result()))
        else:
            reason = f"too few decode nodes for more than {figure(_rate_limit(study, layout))} requests/s"
            rows.append(Row(layout, ruled_out=reason))
    return rows


def _start_goodput(study: Study, pool: Workers, layout: Layout, guess: float, spread: float) -> Pending:
    def describe(measure: Measure | None) -> str:
        name = f"{counted(layout.nodes, 'node')}, {layout.name}"
        if measure is None:
            return f"{name}: misses the SLO at any rate"
        return f"{name}: a goodput of {figure(measure.offered_per_s)} requests/s"

    return pool.start(partial(study.goodput, layout, guess, spread), describe)


def _rate_limit(study: Study, layout: Layout) -> float:
    """The rate that a split's decode nodes cannot exceed.

    Its prefill nodes set no such limit, since decode nodes take over what they cannot do in time.
    """
    if layout.kind is not Kind.SPLIT:
        return math.inf
    return study.arithmetic.decode_limit_per_s(layout.simulated_counts[Role.DECODE]) * layout.scale
