"""Puts a plan into words, a table and versioned JSON."""

import math

from pdserve.bench.goodput import ATTAINMENT
from pdserve.bench.load.overlay import length_s
from pdserve.bench.load.workload import Traced
from pdserve.bench.plan.layout import MAX_SIMULATED_NODES, Kind, Layout
from pdserve.bench.plan.search import Plan, Row, max_nodes
from pdserve.bench.plan.study import Measure
from pdserve.bench.report.wording import describe_slo, figure, json_text, percent, printable, text_table
from pdserve.common.settings import Role
from pdserve.common.wording import counted

JSON_VERSION = 1
# Disaggregation helps if it has this many times the goodput of all mixed. A search resolves 2%, and another sample of
# the same traffic moves the result by as much.
_MIN_GAIN = 1.05
_FIGURE_NAMES = (
    "attainment",
    "longest_tenth_attainment",
    "ttft_p50_ms",
    "ttft_p90_ms",
    "tpot_p50_ms",
    "requests",
    "duration_s",
)


def as_text(plan: Plan) -> str:
    parts = ["\n".join(f"{name:10}{printable(text)}" for name, text in premises(plan)), "\n".join(answers(plan))]
    if not plan.study.arithmetic.obstacle:
        parts += ["\n".join([table_title(plan), *text_table(table_rows(plan))]), "\n".join(notes(plan))]
    return "\n\n".join(filter(None, parts))


def as_json(plan: Plan, settings: dict[str, object]) -> str:
    def layout_fields(layout: Layout) -> dict[str, object]:
        size = {"nodes": layout.nodes, "gpus": layout.nodes * plan.study.profile.gpus_per_node}
        counts = {role.value: count for role, count in layout.counts.items()}
        return {"name": layout.name, "kind": layout.kind, **size, **counts}

    def serving_fields(measure: Measure | None) -> dict[str, object] | None:
        return layout_fields(measure.layout) | _figures(measure) if measure else None

    def row_fields(row: Row) -> dict[str, object]:
        goodput = None if row.ruled_out else round(row.goodput_per_s, 4)
        fields = {"goodput_per_s": goodput, "ruled_out": row.ruled_out}
        return layout_fields(row.layout) | fields | _figures(row.goodput)

    return json_text(
        {
            "layouts": [row_fields(row) for row in plan.rows],
            "fewest": serving_fields(plan.fewest),
            "fewest_mixed": serving_fields(plan.fewest_mixed),
            "disaggregation_helps": _helps(plan),
            "summary": answers(plan) + notes(plan),
            "simulated": True,
            "settings": settings,
            "version": JSON_VERSION,
        }
    )


def _figures(measure: Measure | None) -> dict[str, object]:
    if measure is None:
        return dict.fromkeys(_FIGURE_NAMES)
    return {name: round(getattr(measure, name), 4) for name in _FIGURE_NAMES}


def premises(plan: Plan) -> list[tuple[str, str]]:
    """What was simulated, as labelled lines."""
    study = plan.study
    workload = plan.study.workload
    source = f"from a trace of {len(workload.trace):,}" if isinstance(workload, Traced) else "at Poisson times"
    lengths = f"{study.arithmetic.mean_input_len:,.0f} tokens in and {study.arithmetic.mean_output_len:,.0f} out"
    return [
        ("Simulated", study.profile.description),
        ("Node", f"{counted(study.profile.gpus_per_node, 'GPU')}, and a link of {study.link_bytes_per_s / 1e9:g} GB/s"),
        ("Load", f"{figure(study.rate_per_s)} requests/s {source}, with a mean of {lengths}"),
        ("SLO", f"{ATTAINMENT:.0%} of requests have {describe_slo(study.slo)}"),
    ]


def answers(plan: Plan) -> list[str]:
    """The conclusions, as sentences."""
    if obstacle := plan.study.arithmetic.obstacle:
        return [f"No number of GPUs meets this SLO: {obstacle}."]
    if plan.fewest is None:
        return [f"No layout of up to {max_nodes(plan.study):,} nodes meets this SLO under this load.", *_verdict(plan)]
    layout = plan.fewest.layout
    slo = plan.study.slo
    roles = "with roles left to the planner" if layout.kind is Kind.PLANNER else layout.name
    fewest = f"Fewest GPUs that meet the SLO: {_gpus(plan, layout):,} ({counted(layout.nodes, 'node')}, {roles})."
    if layout.kind is not Kind.MIXED:
        mixed = plan.fewest_mixed
        fewest += f" All mixed needs {_gpus(plan, mixed.layout):,}." if mixed else " All mixed meets it at no size."
    counts = " ".join(f"{role}={layout.counts[role]}" for role in Role)
    if layout.kind is not Kind.PLANNER:
        counts += " --pin"
    targets = f"--slo-ttft-ms {1000 * slo.ttft_s:g} --slo-itl-ms {1000 * slo.itl_s:g}"
    return [fewest, *_verdict(plan), f"To deploy it, start with `{targets}` and run `pdctl scale {counts}`."]


def best_alternative(plan: Plan) -> Row | None:
    """The best layout other than all mixed. A split wins a tie with the planner."""
    simulated = [row for row in plan.rows[1:] if row.goodput]
    return max(simulated, key=lambda row: (row.goodput_per_s, row.layout.kind is Kind.SPLIT), default=None)


def _gpus(plan: Plan, layout: Layout) -> int:
    return layout.nodes * plan.study.profile.gpus_per_node


def _helps(plan: Plan) -> bool:
    best = best_alternative(plan)
    return best is not None and best.goodput_per_s >= _MIN_GAIN * plan.rows[0].goodput_per_s


def _verdict(plan: Plan) -> list[str]:
    mixed = plan.rows[0]
    best = best_alternative(plan)
    on_nodes = f"on {counted(plan.nodes, 'node')}"
    if plan.nodes == 1:
        return ["One node cannot be disaggregated; --nodes 2 or more compares layouts."]
    if best is None:
        return [f"Disaggregation does not help {on_nodes}: no split meets the SLO."]
    name = "the planner" if best.layout.kind is Kind.PLANNER else best.layout.name
    if mixed.goodput is None:
        return [f"Disaggregation is needed {on_nodes}: all mixed misses the SLO at any rate, and {name} meets it."]
    ratio = f"{best.goodput_per_s / mixed.goodput_per_s:.2f} times the goodput of all mixed"
    if _helps(plan):
        return [f"Disaggregation helps {on_nodes}: {name} has {ratio}."]
    much = " much" if best.goodput_per_s > mixed.goodput_per_s else ""
    return [f"Disaggregation does not help{much} {on_nodes}: at best ({name}) it has {ratio}."]


def table_title(plan: Plan) -> str:
    size = f"{counted(plan.nodes, 'node')} ({counted(_gpus(plan, plan.rows[0].layout), 'GPU')})"
    return f"Simulated goodput on {size}, and the latencies at that rate"


def table_rows(plan: Plan) -> list[list[str]]:
    baseline = plan.rows[0].goodput_per_s
    rows = [["Layout", "Requests/s", "To all mixed", "Longest tenth", "TTFT p50 ms", "TTFT p90 ms", "TPOT p50 ms"]]
    for row in plan.rows:
        measure = row.goodput
        if measure:
            cells = [
                figure(row.goodput_per_s),
                f"{row.goodput_per_s / baseline:.2f}" if baseline else "-",
                percent(measure.longest_tenth_attainment),
                figure(measure.ttft_p50_ms),
                figure(measure.ttft_p90_ms),
                figure(measure.tpot_p50_ms),
            ]
        else:
            cells = ["ruled out" if row.ruled_out else "0", "", "", "", "", ""]
        rows.append([row.layout.name, *cells])
    return rows


def notes(plan: Plan) -> list[str]:
    if plan.study.arithmetic.obstacle:
        return []
    sentences = ["Longest tenth: the share of the longest tenth of prompts that meet the SLO."]
    if any(row.ruled_out for row in plan.rows):
        sentences.append("Ruled out: by arithmetic, its decode nodes could not reach the goodput of all mixed.")
    if unservable := plan.study.arithmetic.unservable:
        sentences.append(f"These miss the SLO in every layout: {unservable}.")
    if max(plan.nodes, plan.fewest.layout.nodes if plan.fewest else 0) > MAX_SIMULATED_NODES:
        limit = MAX_SIMULATED_NODES
        sentences.append(f"More than {limit} nodes are simulated as {limit}, under their share of the load.")
    workload = plan.study.workload
    fewest = plan.fewest
    if isinstance(workload, Traced) and fewest:
        expected_requests = fewest.duration_s * fewest.rate_per_s / fewest.layout.scale
        share = expected_requests / len(workload.trace)
        if share < 0.95 and fewest.duration_s < 0.95 * length_s(workload.trace):
            sentences.append(
                f"The fewest GPUs rest on {math.ceil(100 * share)}% of the trace; --duration takes in more."
            )
    return sentences
