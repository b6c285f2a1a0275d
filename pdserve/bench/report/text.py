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
_MIN_RELIABLE_REQUESTS = 200  # With fewer requests, an attainment of 90% is uncertain by over 4 points.
_MAX_RATE_DEVIATION = 0.2  # A trial whose actual rate is further than this from its mean rate gets a caveat.


def as_json(result: Report | Search, settings: dict[str, object]) -> str:
    fields: dict[str, object] = {
        "version": JSON_VERSION,
        "endpoint": result.endpoint,
        "model": result.model,
        "seed": result.seed,
        "interrupted": result.interrupted,
        "simulated": result.simulated,
        "settings": settings,
    }
    if isinstance(result, Report):
        fields |= _report_fields(result)
    else:
        fields["goodput_per_s"] = result.best.offered_per_s if result.best else 0.0
        fields["is_lower_bound"] = result.is_lower_bound
        fields["trials"] = [_trial_fields(trial) for trial in result.trials]
    return json_text(fields)


def _trial_fields(trial: Trial) -> dict[str, object]:
    return {
        "request_rate": trial.request_rate,
        "offered_per_s": trial.offered_per_s,
        "passed": trial.passed,
        "stopped_early": trial.stopped_early,
        **_report_fields(trial.report),
    }


def _report_fields(report: Report) -> dict[str, object]:
    return {"requests": report.requests, **asdict(report.summary), "slo": report.attainment}


def as_text(result: Report | Search) -> str:
    text = _run_text(result) if isinstance(result, Report) else _search_text(result)
    return f"{SIMULATED}\n\n{text}" if result.simulated else text


def _search_text(search: Search) -> str:
    lines = [conclusion(search), *search_caveats(search), "", *text_table(trial_rows(search))]
    if featured := featured_trial(search):
        lines += ["", f"At {figure(featured.offered_per_s)} requests/s:", "", _run_text(featured.report)]
    return "\n".join(lines)


def conclusion(search: Search) -> str:
    goal = f"{ATTAINMENT:.0%} of requests had {describe_slo(search.slo)}"
    if search.best is None:
        interruption = " The search was interrupted." if search.interrupted else ""
        return f"Goodput: none found. In no trial {goal}.{interruption}"
    rate = f"{figure(search.best.offered_per_s)} requests/s"
    if not search.is_lower_bound:
        return f"Goodput: {rate}, the highest rate at which {goal}."
    cause = "The search was interrupted" if search.interrupted else "The load generator could go no faster"
    return f"Goodput: at least {rate}, at which {goal}. {cause}."


def search_caveats(search: Search) -> list[str]:
    best = search.best
    if best is None:
        return []
    notes = []
    if best.report.requests < _MIN_RELIABLE_REQUESTS:
        notes.append(f"It rests on only {counted(best.report.requests, 'request')}; a longer --duration gives more.")
    if abs(best.offered_per_s / best.request_rate - 1) > _MAX_RATE_DEVIATION:
        notes.append(
            f"That trial caught an unusual part of the load, whose mean was {figure(best.request_rate)} requests/s."
        )
    return notes


def featured_trial(search: Search) -> Trial | None:
    """Returns the trial to show in full: the one at the goodput, or else the lightest, to show why even it missed."""
    return search.best or next(iter(search.by_rate), None)


def describe_trial(trial: Trial) -> str:
    share = percent(trial.attainment.attainment)
    requests = counted(len(trial.report.outcomes), "request")
    return f"{figure(trial.offered_per_s)} requests/s, {share} of {requests} within the SLO: {trial.verdict}"


def trial_rows(search: Search) -> list[list[str]]:
    rows = [["Result", "Requests/s", "Ended", "Failed", "Within SLO", "TTFT met", "Gap met", "Longest tenth"]]
    for trial in search.by_rate:
        attainment = trial.attainment
        row = [
            trial.verdict,
            figure(trial.offered_per_s),
            f"{len(trial.report.outcomes):,}",
            f"{trial.report.summary.failed:,}",
            percent(attainment.attainment),
            percent(attainment.ttft_attainment),
            percent(attainment.itl_attainment),
            percent(attainment.longest_tenth_attainment),
        ]
        rows.append(row)
    return rows


def totals(report: Report) -> list[tuple[str, str]]:
    summary = report.summary
    ended = f"{summary.completed:,} completed, {summary.failed:,} failed in {summary.duration_s:,.2f} s"
    rows = [
        ("Requests", f"{ended} ({summary.requests_per_s:,.2f}/s)"),
        ("Input", f"{summary.input_tokens:,} tokens ({summary.input_tokens_per_s:,.1f}/s)"),
        ("Output", f"{summary.output_tokens:,} tokens ({summary.output_tokens_per_s:,.1f}/s)"),
    ]
    shares = report.attainment
    if report.slo and shares:
        by_target = f"TTFT {percent(shares.ttft_attainment)}, gap {percent(shares.itl_attainment)}"
        longest = f"the longest tenth of prompts ({shares.longest_tenth_from:,} tokens and up)"
        rows += [
            ("SLO", f"{percent(shares.attainment)} of requests had {describe_slo(report.slo)} ({by_target})"),
            ("", f"{percent(shares.longest_tenth_attainment)} of {longest}"),
        ]
    return rows


def latency_rows(summary: Summary) -> list[list[str]]:
    rows = [["ms", "mean", "p50", "p90", "p99", "max"]]
    for name, distribution in (("TTFT", summary.ttft_ms), ("TPOT", summary.tpot_ms), ("Gap", summary.gap_ms)):
        cells = ["-" if isnan(ms) else f"{ms:,.2f}" for ms in astuple(distribution)]
        rows.append([name, *cells])
    return rows


def _run_text(report: Report) -> str:
    summary = report.summary
    lines = [f"{name:10}{text}" for name, text in totals(report)]
    lines.append("")
    for name, *cells in latency_rows(summary):
        lines.append(f"{name:4}" + "".join(f"{cell:>12}" for cell in cells))
    if summary.errors:
        lines += ["", "Errors"]
        lines += [f"{count:>8,}  {cause}" for cause, count in summary.errors.items()]
    if notes := caveats(report):
        lines += ["", *notes]
    return "\n".join(lines)


def caveats(report: Report) -> list[str]:
    summary = report.summary
    notes = []
    if report.interrupted:
        ended = summary.completed + summary.failed
        notes.append(f"Interrupted: the figures cover the {ended:,} of {report.requests:,} requests that had ended.")
    if summary.sent_late:
        notes.append(
            f"The load generator fell behind: {summary.sent_late:,} of the requests left over {LATE_S * 1000:g} ms"
            f" late, the worst by {summary.max_late_ms:,.0f} ms."
        )
    if summary.ended_early:
        notes.append(f"{summary.ended_early:,} of the answers ended early; the server may not honour ignore_eos.")
    if summary.without_usage:
        notes.append(f"{summary.without_usage:,} of the answers had no usage, so each chunk counts as one token.")
    return notes
