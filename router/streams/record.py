"""Accounts for one sequence's time: its log line, its metrics and its span. None of them has any of its text."""

import logging
import time
from array import array

from pdserve.common.runtime.tracing import Span
from pdserve.common.wire import node_pb2 as pb
from pdserve.router.observability.metrics import Metrics
from pdserve.router.streams.generation import ClusterError, GenerationRequest, RulesError

log = logging.getLogger("pdserve.router.requests")


class Record:
    def __init__(self, request: GenerationRequest, metrics: Metrics) -> None:
        self.span = Span("llm_request", request.origin.traceparent)
        self._request = request
        self._metrics = metrics
        self._model = request.origin.model_name
        self._counts = metrics.tokens.by_model[self._model]
        self._began = self._placed = time.monotonic()
        self._first = self._last = 0.0
        self._queue_s: float | None = None
        self._transfer_s = 0.0
        self._gaps_s = array("f")
        self._tokens = 0
        self._is_paused = False
        self._nodes: list[str] = []

    @property
    def age_s(self) -> float:
        return time.monotonic() - self._began

    def placed(self, node_id: str) -> None:
        self._nodes.append(node_id)
        self._placed = time.monotonic()

    def noticed(self, notice: pb.Notice) -> None:
        if self._first:
            return
        if notice.kind == pb.Notice.PREFILLING:
            self._queue_s = self._placed - self._began + notice.duration_s
        elif notice.kind == pb.Notice.BORROWED:
            self._transfer_s = notice.duration_s

    def paused(self) -> None:
        """The wait for a slow reader or a key's refill is not the cluster's latency, and must not move the planner."""
        self._is_paused = True

    def token(self) -> None:
        now = time.monotonic()
        if self._is_paused:
            self._is_paused = False
            self._counts.without_gap += 1
        elif self._first:
            self._counts.add_after(gap_s := now - self._last)
            self._gaps_s.append(gap_s)
        else:
            self._counts.without_gap += 1
            self._first = now
            self._metrics.first_token.labels(self._model).observe(now - self._began)
            self._metrics.latencies.first_token(now, now - self._began)
            self._count_prompt()
        self._last = now
        self._tokens += 1

    def end(self, ending: str | ClusterError) -> None:
        metrics = self._metrics
        now = time.monotonic()
        waited_s = (self._first or now) - self._began
        queue_s = waited_s if self._queue_s is None else self._queue_s
        phases = {
            "queue": queue_s,
            "prefill": max(0.0, waited_s - queue_s - self._transfer_s),
            "transfer": self._transfer_s,
            "decode": self._last - self._first,
        }
        outcome = ending if isinstance(ending, str) else ending.cause
        if isinstance(ending, RulesError):  # A 400: one client's bad grammar must not set off the cluster's alerts.
            metrics.finished.labels(self._model, "abort").inc()
        elif isinstance(ending, ClusterError):
            metrics.failed.labels(outcome).inc()
            metrics.latencies.ended(now, waited_s, self._gaps_s, failed=True)
        else:
            metrics.finished.labels(self._model, outcome).inc()
            metrics.latencies.ended(now, waited_s, self._gaps_s, failed=False)
        if outcome in ("stop", "length"):
            if not self._tokens:  # It asked only for the prompt's scores.
                self._count_prompt()
            metrics.whole.labels(self._model).observe((self._last or now) - self._began)
            for name, duration_s in phases.items():
                metrics.phases[name].labels(self._model).observe(duration_s)
            if self._tokens > 1:
                metrics.per_token.labels(self._model).observe(phases["decode"] / (self._tokens - 1))

        facts: dict[str, str | int | float] = {
            "request": self._request.origin.request_id,
            "outcome": outcome,
            "prompt_tokens": len(self._request.prompt),
            "output_tokens": self._tokens,
            **{f"{name}_ms": round(duration_s * 1000, 1) for name, duration_s in phases.items()},
            "nodes": ",".join(self._nodes[-8:]) or "none",
        }
        log.info("%s", " ".join(f"{name}={value}" for name, value in facts.items()))
        self.span.annotate({f"pdserve.{name}": value for name, value in facts.items()})
        self.span.end()

    def _count_prompt(self) -> None:
        self._metrics.prompt_tokens.labels(self._model).inc(len(self._request.prompt))
