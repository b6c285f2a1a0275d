"""`pdctl plan`: checks the flags, runs the capacity planner in `pdserve.bench.plan`, and sets the exit status."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from pdserve.cli.flags import refuse_if_given, require_finite, require_positive
from pdserve.cli.terminal import path_text
from pdserve.common.errors import UserError

_MIN_RATE = 0.001
_MAX_RATE = 1e7


def plan(
    trace: Annotated[Path | None, Option(metavar="FILE", help="The traffic, as Azure CSV or Mooncake JSONL.")] = None,
    request_rate: Annotated[
        float | None, Option(help="Mean requests a second to serve.", show_default="the trace's own")
    ] = None,
    input_len: Annotated[int | None, Option(min=1, metavar="N", help="Tokens per prompt, without a trace.")] = None,
    output_len: Annotated[int | None, Option(min=1, metavar="N", help="Tokens per answer, without a trace.")] = None,
    max_input_len: Annotated[
        int | None, Option(min=1, metavar="N", help="Leave out the trace's prompts of more tokens.")
    ] = None,
    nodes: Annotated[
        int | None,
        Option(min=1, max=999_999, metavar="N", help="Compare layouts of this many.", show_default="the fewest needed"),
    ] = None,
    slo_ttft_ms: Annotated[float, Option(metavar="MS", help="The target for the first token.")] = 1000,
    slo_itl_ms: Annotated[
        float, Option(metavar="MS", help="The target for each request's 99th-percentile inter-token latency.")
    ] = 30,
    profile: Annotated[
        str | None,
        Option(
            metavar="FILE", help="A node's speed: from `pdctl fit`, or a built-in name.", show_default="8B on an H100"
        ),
    ] = None,
    link_gb_per_s: Annotated[float, Option(help="Gigabytes a second at which a node sends or receives KV.")] = 50,
    remote_prefill_min_tokens: Annotated[
        int, Option(min=0, metavar="N", help="As the router's; 0 sends every prompt to a prefill node.")
    ] = 16,
    duration: Annotated[
        float | None, Option(help="Simulated seconds that count in each trial.", show_default="by the load")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write a report with plots to this file.")] = None,
) -> None:
    """Find by simulation the fewest GPUs that serve a load within an SLO, and whether disaggregation helps."""
    # Imported here so that the other commands do not wait for the simulator.
    from pdserve.bench.goodput import Slo
    from pdserve.bench.load.overlay import rate_per_s
    from pdserve.bench.load.traces import Arrival
    from pdserve.bench.load.workload import Poisson, Traced, read_up_to
    from pdserve.bench.plan import page, report
    from pdserve.bench.plan.arithmetic import work_out
    from pdserve.bench.plan.search import make_plan
    from pdserve.bench.plan.study import Study
    from pdserve.bench.report import markup
    from pdserve.common.profile import DEFAULT_PROFILE, read_profile

    limits = {"slo_ttft_ms": slo_ttft_ms, "slo_itl_ms": slo_itl_ms, "link_gb_per_s": link_gb_per_s}
    require_positive(request_rate=request_rate, duration=duration, **limits)
    require_finite(request_rate=request_rate, duration=duration, **limits)
    profile = profile or DEFAULT_PROFILE
    if html:
        markup.check_destination(html, trace, Path(profile))

    settings: dict[str, object]
    workload: Traced | Poisson
    if trace is not None:
        refuse_if_given(
            "cannot be used with --trace, which gives the lengths", input_len=input_len, output_len=output_len
        )
        requests = read_up_to(trace, max_input_len)
        workload = Traced(requests)
        trace_rate = rate_per_s(requests)
        rate = request_rate or trace_rate
        settings = {"trace": path_text(trace), "max_input_len": max_input_len}
    elif request_rate and input_len and output_len:
        refuse_if_given("needs --trace", max_input_len=max_input_len)
        requests = [Arrival(at_s=0, input_len=input_len, output_len=output_len)]
        workload = Poisson(input_len, output_len, seed=0)
        rate = request_rate
        settings = {"input_len": input_len, "output_len": output_len}
    else:
        raise UserError("describe the load with --trace FILE, or with --request-rate, --input-len and --output-len")
    if not _MIN_RATE <= rate <= _MAX_RATE:
        raise UserError(f"the load is {rate:g} requests a second; give a --request-rate from 0.001 to 10,000,000")
    settings |= {
        "request_rate": rate,
        "nodes": nodes,
        **limits,
        "profile": path_text(Path(profile)),
        "remote_prefill_min_tokens": remote_prefill_min_tokens,
        "duration_s": duration,
    }

    node_profile = read_profile(profile)
    slo = Slo.from_ms(slo_ttft_ms, slo_itl_ms)
    arithmetic = work_out(requests, node_profile, slo)
    study = Study(
        workload=workload,
        rate_per_s=rate,
        profile=node_profile,
        slo=slo,
        arithmetic=arithmetic,
        link_bytes_per_s=link_gb_per_s * 1e9,
        remote_prefill_min_tokens=remote_prefill_min_tokens,
        duration_s=duration,
    )
    if not arithmetic.obstacle:
        print("Simulating. This takes from seconds to a few minutes.", file=sys.stderr)
    result = make_plan(study, nodes)
    print(report.as_json(result, settings) if as_json else report.as_text(result))
    if html:
        markup.save(html, page.as_html(result, settings))
    if result.fewest is None:
        raise typer.Exit(1)
