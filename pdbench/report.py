"""Writes a run's results as plain text or as versioned JSON."""

from dataclasses import asdict, astuple, dataclass
from math import isnan

import msgspec

from pdbench.summary import LATE_S, Summary

JSON_VERSION = 1


@dataclass(frozen=True)
class Report:
    endpoint: str
    model: str | None
    seed: int
    requests: int
    interrupted: bool
    summary: Summary


def as_json(report: Report, settings: dict[str, object]) -> str:
    fields = asdict(report)
    figures = fields.pop("summary")
    # msgspec writes NaN and infinity as null; the standard library's output for them is not JSON.
    encoded = msgspec.json.encode({"version": JSON_VERSION, **fields, "settings": settings, **figures})
    return msgspec.json.format(encoded).decode()


def as_text(report: Report) -> str:
    summary = report.summary
    lines = [
        f"Requests  {summary.completed:,} completed, {summary.failed:,} failed in {summary.duration_s:,.2f} s"
        f" ({summary.requests_per_s:,.2f}/s)",
        f"Input     {summary.input_tokens:,} tokens ({summary.input_tokens_per_s:,.1f}/s)",
        f"Output    {summary.output_tokens:,} tokens ({summary.output_tokens_per_s:,.1f}/s)",
        "",
        "ms  " + "".join(f"{heading:>12}" for heading in ("mean", "p50", "p90", "p99", "max")),
    ]
    for name, figures in (("TTFT", summary.ttft_ms), ("TPOT", summary.tpot_ms), ("Gap", summary.gap_ms)):
        lines.append(f"{name:4}" + "".join(f"{'-':>12}" if isnan(ms) else f"{ms:12,.2f}" for ms in astuple(figures)))
    if summary.errors:
        lines += ["", "Errors", *(f"{count:>8,}  {cause}" for cause, count in summary.errors.items())]
    if caveats := _caveats(report):
        lines += ["", *caveats]
    return "\n".join(lines)


def _caveats(report: Report) -> list[str]:
    summary = report.summary
    caveats = []
    if report.interrupted:
        ended = summary.completed + summary.failed
        caveats.append(f"Interrupted: the figures cover the {ended:,} of {report.requests:,} requests that had ended.")
    if summary.sent_late:
        caveats.append(
            f"The load generator fell behind: {summary.sent_late:,} of the requests left over {LATE_S * 1000:g} ms"
            f" late, the worst by {summary.max_late_ms:,.0f} ms."
        )
    if summary.ended_early:
        caveats.append(f"{summary.ended_early:,} of the answers ended early; the server may not honour ignore_eos.")
    if summary.without_usage:
        caveats.append(f"{summary.without_usage:,} of the answers had no usage, so each chunk counts as one token.")
    return caveats
