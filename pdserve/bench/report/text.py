"""Puts the results of a run or of a search for goodput into words, tables and versioned JSON."""

from dataclasses import asdict, astuple
from math import isnan

from pdserve.bench.goodput import ATTAINMENT
from pdserve.bench.load.results import Report, Search, Trial
from pdserve.bench.load.summary import LATE_S, Summary
from pdserve.bench.report.wording import describe_slo, figure, json_text, percent, text_table
from pdserve.common.wording import counted

JSON_VERSION = 1
SIMULATED = "Simulated: the server has nodes that run no model, whose step times come from a profile."
_AMPLE_REQUESTS = 200  # With fewer, a share of 90% is uncertain by over 4 points.
_OFF_RATE = 0.2


def as_json(result: Report | Search, settings: dict[str, object]) -> str:
    fields = {name: getattr(result, name) for name in ("endpoint", "model", "seed", "interrupted", "simulated")}
    fields = {"version": JSON_VERSION, **fields, "settings": settings}
    if isinstance(result, Report):
        return json_text(fields | _figures(result))
    trial_fields = ("request_rate", "offered_per_s", "passed", "stopped_early")
    trials = [{name: getattr(trial, name) for name in trial_fields} | _figures(trial.report) for trial in result.trials]
    goodput = result.best.offered_per_s if result.best else 0.0
    return json_text(fields | {"goodput_per_s": goodput, "is_lower_bound": result.is_lower_bound, "trials": trials})


def _figures(report: Report) -> dict[str, object]:
    return {"requests": report.requests, **asdict(report.summary), "slo": report.attained}


def as_text(result: Report | Search) -> str:
    text = _run_text(result) if isinstance(result, Report) else _search_text(result)
    return f"{SIMULATED}\n\n{text}" if result.simulated else text


def _search_text(result: Search) -> str:
    parts = ["\n".join([conclusion(result), *search_caveats(result)]), "\n".join(text_table(trial_rows(result)))]
    if shown := telling_trial(result):
        parts += [f"At {figure(shown.offered_per_s)} requests/s:", _run_text(shown.report)]
    return "\n\n".join(parts)


def conclusion(search: Search) -> str:
    goal = f"{ATTAINMENT:.0%} of requests had {describe_slo(search.slo)}"
    if search.best is None:
        return f"Goodput: none found. In no trial {goal}." + (" The search was interrupted." * search.interrupted)
    rate = f"{figure(search.best.offered_per_s)} requests/s"
    if not search.is_lower_bound:
        return f"Goodput: {rate}, the highest rate at which {goal}."
    cause = "The search was interrupted" if search.interrupted else "The load generator could go no faster"
    return f"Goodput: at least {rate}, at which {goal}. {cause}."


def search_caveats(search: Search) -> list[str]:
    doubts = []
    if (best := search.best) and best.report.requests < _AMPLE_REQUESTS:
        doubts.append(f"It rests on only {counted(best.report.requests, 'request')}; a longer --duration gives more.")
    if best and abs(best.offered_per_s / best.request_rate - 1) > _OFF_RATE:
        doubts.append(
            f"That trial caught an unusual part of the load, whose mean was {figure(best.request_rate)} requests/s."
        )
    return doubts


def telling_trial(search: Search) -> Trial | None:
    """The one at the goodput, or else the lightest, which shows why even that missed."""
    return search.best or next(iter(search.by_rate), None)


def describe_trial(trial: Trial) -> str:
    share = f"{percent(trial.shares.attainment)} of {counted(len(trial.report.outcomes), 'request')} within the SLO"
    return f"{figure(trial.offered_per_s)} requests/s, {share}: {trial.verdict}"


def trial_rows(search: Search) -> list[list[str]]:
    rows = [["Result", "Requests/s", "Ended", "Failed", "Within SLO", "TTFT met", "Gap met", "Longest tenth"]]
    for trial in search.by_rate:
        shares = trial.shares
        report = trial.report
        met = shares.attainment, shares.ttft_attainment, shares.itl_attainment, shares.longest_tenth_attainment
        counts = f"{len(report.outcomes):,}", f"{report.summary.failed:,}"
        rows.append([trial.verdict, figure(trial.offered_per_s), *counts, *map(percent, met)])
    return rows


def totals(report: Report) -> list[tuple[str, str]]:
    summary = report.summary
    ended = f"{summary.completed:,} completed, {summary.failed:,} failed in {summary.duration_s:,.2f} s"
    rows = [
        ("Requests", f"{ended} ({summary.requests_per_s:,.2f}/s)"),
        ("Input", f"{summary.input_tokens:,} tokens ({summary.input_tokens_per_s:,.1f}/s)"),
        ("Output", f"{summary.output_tokens:,} tokens ({summary.output_tokens_per_s:,.1f}/s)"),
    ]
    if report.slo and (shares := report.attained):
        each = f"TTFT {percent(shares.ttft_attainment)}, gap {percent(shares.itl_attainment)}"
        longest = f"the longest tenth of prompts ({shares.longest_tenth_from:,} tokens and up)"
        rows += [
            ("SLO", f"{percent(shares.attainment)} of requests had {describe_slo(report.slo)} ({each})"),
            ("", f"{percent(shares.longest_tenth_attainment)} of {longest}"),
        ]
    return rows


def latency_rows(summary: Summary) -> list[list[str]]:
    rows = [["ms", "mean", "p50", "p90", "p99", "max"]]
    for name, figures in (("TTFT", summary.ttft_ms), ("TPOT", summary.tpot_ms), ("Gap", summary.gap_ms)):
        rows.append([name, *("-" if isnan(ms) else f"{ms:,.2f}" for ms in astuple(figures))])
    return rows


def _run_text(report: Report) -> str:
    summary = report.summary
    lines = [f"{name:10}{text}" for name, text in totals(report)]
    lines += ["", *(f"{name:4}" + "".join(f"{cell:>12}" for cell in cells) for name, *cells in latency_rows(summary))]
    if summary.errors:
        lines += ["", "Errors", *(f"{count:>8,}  {cause}" for cause, count in summary.errors.items())]
    if doubts := caveats(report):
        lines += ["", *doubts]
    return "\n".join(lines)


def caveats(report: Report) -> list[str]:
    summary = report.summary
    doubts = []
    if report.interrupted:
        ended = summary.completed + summary.failed
        doubts.append(f"Interrupted: the figures cover the {ended:,} of {report.requests:,} requests that had ended.")
    if summary.sent_late:
        doubts.append(
            f"The load generator fell behind: {summary.sent_late:,} of the requests left over {LATE_S * 1000:g} ms"
            f" late, the worst by {summary.max_late_ms:,.0f} ms."
        )
    if summary.ended_early:
        doubts.append(f"{summary.ended_early:,} of the answers ended early; the server may not honour ignore_eos.")
    if summary.without_usage:
        doubts.append(f"{summary.without_usage:,} of the answers had no usage, so each chunk counts as one token.")
    return doubts
