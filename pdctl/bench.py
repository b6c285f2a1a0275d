"""`pdctl bench`: the flags of the load generator, and its exit status."""

import math
import secrets
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from pdcluster.errors import UserError

_NUM_PROMPTS, _INPUT_LEN, _OUTPUT_LEN = 32, 256, 64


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
        float | None, Option(help="Mean requests a second, at Poisson times.", show_default="all at once")
    ] = None,
    trace: Annotated[Path | None, Option(help="Replay this Azure CSV or Mooncake JSONL file instead.")] = None,
    duration: Annotated[float | None, Option(help="Seconds of the trace to replay.", show_default="all")] = None,
    speed: Annotated[float | None, Option(help="Replay the trace this many times as fast.", show_default="1")] = None,
    max_concurrency: Annotated[int | None, Option(min=1, metavar="N", help="The most requests in flight.")] = None,
    seed: Annotated[
        int | None, Option(min=0, metavar="N", help="Fixes prompts and times.", show_default="new each run")
    ] = None,
    vocab_size: Annotated[int, Option(min=1, metavar="N", help="Token ids are drawn below this.")] = 32_000,
    text_prompts: Annotated[bool, Option("--text-prompts", help="Send words instead of token ids.")] = False,
    timeout: Annotated[float, Option(help="Seconds of silence after which a request fails.")] = 600,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Measure the latency and throughput of any OpenAI-compatible server."""
    # Imported here so that the other commands do not wait for aiohttp and NumPy.
    from pdbench import report
    from pdbench.load import Load, from_trace, poisson_arrivals
    from pdbench.run import run
    from pdbench.target import Target
    from pdbench.traces import read_trace

    _require_positive(request_rate=request_rate, duration=duration, speed=speed, timeout=timeout)
    if math.isinf(timeout):
        raise UserError("--timeout must be a finite number of seconds")
    if seed is None:
        seed = secrets.randbits(32)  # Repeated prompts would be served from the prefix cache.
    settings: dict[str, object]
    if trace is None:
        _refuse("needs --trace", duration=duration, speed=speed)
        count, input_len, output_len = num_prompts or _NUM_PROMPTS, input_len or _INPUT_LEN, output_len or _OUTPUT_LEN
        arrivals = poisson_arrivals(count, input_len, output_len, seed=seed, rate=request_rate or math.inf)
        load = Load(arrivals, vocab_size, seed)
        settings = {"input_len": input_len, "output_len": output_len, "request_rate": request_rate}
    else:
        _refuse(
            "cannot be used with --trace, which gives the times and lengths",
            num_prompts=num_prompts,
            input_len=input_len,
            output_len=output_len,
            request_rate=request_rate,
        )
        load = from_trace(read_trace(trace), vocab_size=vocab_size, seed=seed, duration_s=duration, speed=speed or 1.0)
        settings = {"trace": str(trace), "duration_s": duration, "speed": speed or 1.0}

    chat = endpoint is Endpoint.CHAT
    settings |= {"max_concurrency": max_concurrency, "vocab_size": vocab_size, "text_prompts": text_prompts or chat}
    result = run(Target(url, model, api_key, chat, text_prompts, timeout), load, max_concurrency)
    print(report.as_json(result, settings) if as_json else report.as_text(result))
    if result.interrupted:
        raise typer.Exit(130)
    if result.summary.failed:
        raise typer.Exit(1)


def _require_positive(**flags: float | None) -> None:
    for name, value in flags.items():
        if value is not None and not value > 0:
            raise UserError(f"--{name.replace('_', '-')} must be above 0, not {value:g}")


def _refuse(reason: str, **flags: float | None) -> None:
    for name, value in flags.items():
        if value is not None:
            raise UserError(f"--{name.replace('_', '-')} {reason}")
