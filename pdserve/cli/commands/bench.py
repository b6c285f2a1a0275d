"""`pdctl bench`: checks the flags, runs the load generator in `pdserve.bench.load`, and sets the exit status."""

import math
import secrets
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from pdserve.cli.flags import refuse_if_given, require_finite, require_positive
from pdserve.cli.terminal import path_text
from pdserve.common.errors import UserError

_NUM_PROMPTS = 32
_INPUT_LEN = 256
_OUTPUT_LEN = 64
_WARMUP_S = 20.0
_TRIAL_S = 120.0


class Endpoint(StrEnum):
    COMPLETIONS = "/v1/completions"
    CHAT = "/v1/chat/completions"


def bench(
    url: Annotated[
        str, Option("--url", "--base-url", envvar="PDCTL_URL", help="The server, with or without /v1.")
    ] = "http://127.0.0.1:8000",
    api_key: Annotated[str | None, Option(envvar="PDCTL_API_KEY", help="Sent as a bearer token.")] = None,
    model: Annotated[str | None, Option(help="The model to ask for.", show_default="the first listed")] = None,
    endpoint: Annotated[
        Endpoint, Option(metavar="PATH", help="/v1/completions or /v1/chat/completions.")
    ] = Endpoint.COMPLETIONS,
    num_prompts: Annotated[
        int | None, Option(min=1, metavar="N", help="Requests to send.", show_default=str(_NUM_PROMPTS))
    ] = None,
    input_len: Annotated[
        int | None,
        Option(
            "--input-len",
            "--random-input-len",
            min=1,
            metavar="N",
            help="Tokens per prompt.",
            show_default=str(_INPUT_LEN),
        ),
    ] = None,
    output_len: Annotated[
        int | None,
        Option(
            "--output-len",
            "--random-output-len",
            min=1,
            metavar="N",
            help="Tokens per answer.",
            show_default=str(_OUTPUT_LEN),
        ),
    ] = None,
    request_rate: Annotated[
        float | None,
        Option(
            help="Mean requests a second: at Poisson times, or from copies of the trace. A search starts from it.",
            show_default="all at once, or the trace's own",
        ),
    ] = None,
    trace: Annotated[Path | None, Option(help="Replay this Azure CSV or Mooncake JSONL file instead.")] = None,
    max_input_len: Annotated[
        int | None, Option(min=1, metavar="N", help="Leave out the trace's prompts of more tokens.")
    ] = None,
    duration: Annotated[
        float | None,
        Option(help="Seconds of the trace to replay, or of each trial.", show_default=f"all, or {_TRIAL_S:g}"),
    ] = None,
    speed: Annotated[float | None, Option(help="Replay the trace this many times as fast.", show_default="1")] = None,
    max_concurrency: Annotated[int | None, Option(min=1, metavar="N", help="The most requests in flight.")] = None,
    seed: Annotated[
        int | None, Option(min=0, metavar="N", help="Fixes prompts and times.", show_default="new each run")
    ] = None,
    vocab_size: Annotated[int, Option(min=1, metavar="N", help="Token ids are drawn below this.")] = 32_000,
    text_prompts: Annotated[bool, Option("--text-prompts", help="Send words instead of token ids.")] = False,
    timeout: Annotated[float, Option(help="Seconds of silence after which a request fails.")] = 600,
    slo_ttft_ms: Annotated[float | None, Option(metavar="MS", help="The target for the first token.")] = None,
    slo_itl_ms: Annotated[
        float | None, Option(metavar="MS", help="The target for each request's 99th-percentile inter-token latency.")
    ] = None,
    find_goodput: Annotated[
        bool, Option("--find-goodput", help="Search for the highest rate at which 90% of requests meet the targets.")
    ] = False,
    warmup: Annotated[
        float | None,
        Option(min=0, metavar="S", help="Seconds of each trial that do not count.", show_default=f"{_WARMUP_S:g}"),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write a report with plots to this file.")] = None,
) -> None:
    """Measure the latency, throughput and goodput of any OpenAI-compatible server."""
    # Imported here so that the other commands do not wait for aiohttp and NumPy.
    from pdserve.bench.goodput import Slo
    from pdserve.bench.load import search
    from pdserve.bench.load.overlay import length_s
    from pdserve.bench.load.requests import Load, from_trace, poisson_arrivals
    from pdserve.bench.load.results import Report, Search
    from pdserve.bench.load.run import run
    from pdserve.bench.load.target import Target
    from pdserve.bench.load.workload import Poisson, Traced, read_up_to
    from pdserve.bench.report import markup
    from pdserve.bench.report import text as report
    from pdserve.bench.report.page import as_html

    slo_flags = {"slo_ttft_ms": slo_ttft_ms, "slo_itl_ms": slo_itl_ms}
    require_positive(request_rate=request_rate, duration=duration, speed=speed, timeout=timeout, **slo_flags)
    require_finite(timeout=timeout, warmup=warmup, **slo_flags)
    slo = Slo.from_ms(slo_ttft_ms, slo_itl_ms) if slo_ttft_ms or slo_itl_ms else None
    if find_goodput:
        if slo is None:
            raise UserError("--find-goodput needs --slo-ttft-ms, --slo-itl-ms or both")
        require_finite(request_rate=request_rate, duration=duration)
        reason = "cannot be used with --find-goodput, which sets the load"
        refuse_if_given(reason, num_prompts=num_prompts, speed=speed, max_concurrency=max_concurrency)
    else:
        refuse_if_given("needs --find-goodput", warmup=warmup)
    if html:
        markup.check_destination(html, trace)
    if seed is None:
        seed = secrets.randbits(32)  # With a fixed seed, a second run's prompts would hit the prefix cache.

    settings: dict[str, object]
    workload: Traced | Poisson
    if trace is None:
        refuse_if_given("needs --trace", speed=speed, max_input_len=max_input_len)
        if not find_goodput:
            refuse_if_given("needs --trace or --find-goodput", duration=duration)
        workload = Poisson(input_len=input_len or _INPUT_LEN, output_len=output_len or _OUTPUT_LEN, seed=seed)
        settings = {"input_len": workload.input_len, "output_len": workload.output_len}
    else:
        reason = "cannot be used with --trace, which gives the times and lengths"
        refuse_if_given(reason, num_prompts=num_prompts, input_len=input_len, output_len=output_len)
        if request_rate:
            refuse_if_given("and --request-rate both set a trace's rate; give one", speed=speed)
        require_finite(request_rate=request_rate)
        workload = Traced(read_up_to(trace, max_input_len))
        settings = {
            "trace": path_text(trace),
            "duration_s": duration,
            "speed": speed or 1.0,
            "max_input_len": max_input_len,
        }

    chat = endpoint is Endpoint.CHAT
    settings |= {
        "request_rate": request_rate,
        "max_concurrency": max_concurrency,
        "vocab_size": vocab_size,
        "text_prompts": text_prompts or chat,
    }
    target = Target(url=url, model=model, api_key=api_key, chat=chat, text_prompts=text_prompts, timeout_s=timeout)
    result: Report | Search
    if find_goodput and slo:
        config = search.TrialConfig(
            target=target,
            workload=workload,
            slo=slo,
            warmup_s=_WARMUP_S if warmup is None else warmup,
            duration_s=duration or _TRIAL_S,
            vocab_size=vocab_size,
            seed=seed,
        )
        settings |= {"warmup_s": config.warmup_s, "duration_s": config.duration_s, **slo_flags}
        result = search.find_goodput(config, guess=request_rate)
        succeeded = result.best is not None
    else:
        if isinstance(workload, Poisson):
            arrivals = poisson_arrivals(
                count=num_prompts or _NUM_PROMPTS,
                input_len=workload.input_len,
                output_len=workload.output_len,
                seed=seed,
                rate=request_rate or math.inf,
            )
            load = Load(arrivals, vocab_size, seed)
        elif request_rate:
            arrivals = workload.arrivals(request_rate, duration or length_s(workload.trace))
            load = Load(arrivals, vocab_size, seed)
        else:
            load = from_trace(workload.trace, vocab_size=vocab_size, seed=seed, duration_s=duration, speed=speed or 1.0)
        if not load:
            raise UserError("no request of the trace falls in that time; raise --request-rate or --duration")
        result = run(target, load, max_concurrency, slo)
        succeeded = result.summary.failed == 0

    print(report.as_json(result, settings) if as_json else report.as_text(result))
    if html:
        markup.save(html, as_html(result, settings))
    if result.interrupted:
        raise typer.Exit(130)
    if not succeeded:
        raise typer.Exit(1)
