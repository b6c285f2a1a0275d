"""Records where one sequence's time went: in a log line, the metrics and a span. None of them has any of its text."""

import asyncio
import logging
import time
from array import array
from collections.abc import Callable

from pdserve.common.runtime.tracing import Span
from pdserve.common.wire import node_pb2 as pb
from pdserve.router.observability.metrics import Metrics
from pdserve.router.streams.generation import ClusterError, GenerationRequest, RulesError

log = logging.getLogger("pdserve.router.requests")

_MAX_WRITE_DELAY_S = 0.01
_MAX_LOGGED_NODES = 8


class RequestRecord:
    def __init__(self, request: GenerationRequest, metrics: Metrics) -> None:
        self.span = Span("llm_request", request.origin.traceparent)
        self._request = request
        self._metrics = metrics
        self._model_name = request.origin.model_name
        self._token_counts = metrics.tokens.by_model[self._model_name]
        self._arrived_at = time.monotonic()
        self._placed_at = self._arrived_at
        # These two stay 0 until there is a token.
        self._first_token_at = 0.0
        self._last_token_at = 0.0
        self._queue_s: float | None = None
        self._transfer_s = 0.0
        self._itls_s = array("f")
        self._num_tokens = 0
        self._is_paused = False
        self._node_ids: list[str] = []

    @property
    def age_s(self) -> float:
        return time.monotonic() - self._arrived_at

    def note_placement(self, node_id: str) -> None:
        self._node_ids.append(node_id)
        self._placed_at = time.monotonic()

    def note_notice(self, notice: pb.Notice) -> None:
        if self._first_token_at:
            return
        if notice.kind == pb.Notice.PREFILLING:
            self._queue_s = self._placed_at - self._arrived_at + notice.duration_s
        elif notice.kind == pb.Notice.BORROWED:
            self._transfer_s = notice.duration_s

    def note_pause(self) -> None:
        """The wait for a slow reader or a key's refill is not the cluster's latency, and must not move the planner."""
        self._is_paused = True

    def note_token(self) -> None:
        now = time.monotonic()
        if self._is_paused:
            self._is_paused = False
            self._token_counts.without_itl += 1
        elif self._first_token_at:
            itl_s = now - self._last_token_at
            self._token_counts.add_itl(itl_s)
            self._itls_s.append(itl_s)
        else:
            self._token_counts.without_itl += 1
            self._first_token_at = now
            ttft_s = now - self._arrived_at
            self._metrics.ttft.labels(self._model_name).observe(ttft_s)
            self._metrics.latencies.first_token(now, ttft_s)
            self._count_prompt()
        self._last_token_at = now
        self._num_tokens += 1

    def write(self, ending: str | ClusterError) -> None:
        """Ends the record. `ending` is "stop", "length", "abort", or the error that failed the request."""
        metrics = self._metrics
        now = time.monotonic()
        waited_s = (self._first_token_at or now) - self._arrived_at
        outcome = ending if isinstance(ending, str) else ending.cause
        if isinstance(ending, RulesError):
            # The client gets a 400. One client's bad grammar must not set off the cluster's alerts.
            metrics.finished.labels(self._model_name, "abort").inc()
        elif isinstance(ending, ClusterError):
            metrics.failed.labels(outcome).inc()
            metrics.latencies.ended(now, waited_s, self._itls_s, failed=True)
        else:
            metrics.finished.labels(self._model_name, outcome).inc()
            metrics.latencies.ended(now, waited_s, self._itls_s, failed=False)
        phases_s = self._split_into_phases(waited_s)
        if outcome in ("stop", "length"):
            self._observe_success(phases_s, now)
        self._log_and_trace(outcome, phases_s)

    def _split_into_phases(self, waited_s: float) -> dict[str, float]:
        queue_s = waited_s if self._queue_s is None else self._queue_s
        return {
            "queue": queue_s,
            "prefill": max(0.0, waited_s - queue_s - self._transfer_s),
            "transfer": self._transfer_s,
            "decode": self._last_token_at - self._first_token_at,
        }

    def _observe_success(self, phases_s: dict[str, float], now: float) -> None:
        metrics = self._metrics
        if not self._num_tokens:  # The request asked only for the prompt's logprobs.
            self._count_prompt()
        metrics.e2e_latency.labels(self._model_name).observe((self._last_token_at or now) - self._arrived_at)
        for phase, duration_s in phases_s.items():
            metrics.phases[phase].labels(self._model_name).observe(duration_s)
        if self._num_tokens > 1:
            metrics.tpot.labels(self._model_name).observe(phases_s["decode"] / (self._num_tokens - 1))

    def _log_and_trace(self, outcome: str, phases_s: dict[str, float]) -> None:
        facts: dict[str, str | int | float] = {
            "request": self._request.origin.request_id,
            "outcome": outcome,
            "prompt_tokens": len(self._request.prompt),
            "output_tokens": self._num_tokens,
            **{f"{phase}_ms": round(duration_s * 1000, 1) for phase, duration_s in phases_s.items()},
            "nodes": ",".join(self._node_ids[-_MAX_LOGGED_NODES:]) or "none",
        }
        if http_request_id := self._request.origin.http_request_id:
            facts["x_request_id"] = http_request_id
        log.info("%s", " ".join(f"{name}={value}" for name, value in facts.items()))
        self.span.annotate({f"pdserve.{name}": value for name, value in facts.items()})
        self.span.end()

    def _count_prompt(self) -> None:
        self._metrics.prompt_tokens.labels(self._model_name).inc(len(self._request.prompt))


class DelayedWrite:
    """Puts off writing a finished request's record, so that its last token goes out first.

    `write` is called once: when the response closes its stream and calls `flush`, or after 10 ms at the latest.
    """

    def __init__(self, write: Callable[[], None]) -> None:
        self._write: Callable[[], None] | None = write
        self._timer = asyncio.get_running_loop().call_later(_MAX_WRITE_DELAY_S, self.flush)

    def flush(self) -> None:
        write = self._write
        if write is not None:
            self._write = None
            self._timer.cancel()
            write()
