"""What an operator can see: metrics, the line for each request, spans, events and a watched status."""

import http.server
import json
import os
import re
import signal
import threading
import urllib.request

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.client import wait_until
from tests.support.cluster import Process, pdctl, up
from tests.support.simulated import SIM_BLOCK_BYTES, SIM_FLAGS

TRACE = "0af7651916cd43dd8448eb211c80319c"


@pytest.fixture(scope="module")
def spans():
    """An OTLP collector."""
    received = []

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            received.extend(
                span for each in export.resource_spans for scope in each.scope_spans for span in scope.spans
            )
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port, received
        server.shutdown()


@pytest.fixture(scope="module")
def router(tmp_path_factory, tiny_model, spans):
    flags = [f"--model={tiny_model}", "--served-model-name=tiny", f"--otlp-traces-endpoint=http://127.0.0.1:{spans[0]}"]
    env = {"OTEL_BSP_SCHEDULE_DELAY": "100", "NO_PROXY": "127.0.0.1"}
    with up(tmp_path_factory.mktemp("observed"), *flags, *SIM_FLAGS, env=env) as endpoint:
        yield endpoint


def fetch(url, body=None, headers=()):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return opener.open(urllib.request.Request(url, body and json.dumps(body).encode(), dict(headers))).read().decode()


def total(router, name, **labels):
    samples = [
        sample for family in text_string_to_metric_families(fetch(f"{router.url}/metrics")) for sample in family.samples
    ]
    found = [sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()]
    assert found, name
    return sum(found)


def test_one_request_shows_in_the_metrics_the_log_and_one_trace(router, spans):
    body = {"prompt": "t77 " * 49, "max_tokens": 5, "ignore_eos": True}
    headers = {"traceparent": f"00-{TRACE}-b7ad6b7169203331-01", "Content-Type": "application/json"}
    headers["X-Request-Id"] = "007"
    request_id = json.loads(fetch(f"{router.url}/v1/completions", body, headers))["id"]
    router.settled()

    for name, value in {
        "vllm:prompt_tokens_total": 49,
        "vllm:generation_tokens_total": 5,
        "vllm:time_to_first_token_seconds_count": 1,
        "vllm:inter_token_latency_seconds_count": 4,
        "vllm:e2e_request_latency_seconds_count": 1,
        "vllm:num_requests_running": 0,
        "vllm:num_requests_waiting": 0,
        "vllm:kv_cache_usage_perc": 0,
        "pdserve:prompt_tokens_computed_total": 49,
    }.items():
        assert total(router, name, model_name="tiny") == value, name
    assert total(router, "vllm:request_success_total", finished_reason="length") == 1
    assert total(router, "pdserve:kv_transfer_bytes_total", path="shm") == 3 * SIM_BLOCK_BYTES

    (line,) = [line for line in router.process.log.splitlines() if request_id in line]
    times = [float(re.search(rf"{phase}_ms=(\S+)", line)[1]) for phase in ("queue", "prefill", "transfer", "decode")]
    assert sum(times) == pytest.approx(1000 * total(router, "vllm:e2e_request_latency_seconds_sum"), abs=20)
    assert "outcome=length prompt_tokens=49 output_tokens=5" in line and "t77" not in router.process.log
    assert line.endswith(" x_request_id=007")

    wait_until(lambda: len(spans[1]) == 4)
    chain = [
        next(span for span in spans[1] if span.name == name) for name in ("llm_request", "generate", "borrow", "lend")
    ]
    assert {span.trace_id.hex() for span in chain} == {TRACE}
    assert {pair.key: pair.value.string_value for pair in chain[0].attributes}["pdserve.x_request_id"] == "007"
    assert [span.parent_span_id.hex() for span in chain] == ["b7ad6b7169203331", *(s.span_id.hex() for s in chain[:-1])]


def test_a_prompt_that_is_only_scored_is_counted(router, prompt):
    router.ask(prompt(3), 1).result()
    before = total(router, "vllm:prompt_tokens_total")
    router.ask(prompt(20), 0, echo=True, logprobs=0).result()
    assert total(router, "vllm:prompt_tokens_total") == before + 20


def test_a_death_and_its_fallback_show_as_they_happen(router, tmp_path, prompt):
    watch = Process(tmp_path, ["status", "--watch", f"--url={router.url}"])
    follow = Process(tmp_path, ["events", "--follow", f"--url={router.url}"])
    try:
        watch.expect("decode +ready")
        lender, decoder = router.node("prefill"), router.node("decode")
        os.kill(lender["pid"], signal.SIGSTOP)
        answer = router.ask(prompt(50), 4000).started()
        os.kill(lender["pid"], signal.SIGCONT)
        follow.expect(f"fallback +{decoder['id']} computes KV itself after a failed loan from {lender['id']}")
        os.kill(decoder["pid"], signal.SIGKILL)
        follow.expect(f"death +{decoder['id']} is unreachable, with 1 stream to resume")
        watch.expect("decode +unreachable")
        answer.disconnect()
    finally:
        watch.kill()
        follow.kill()
    assert total(router, "pdserve:resumes_total") == 1
    assert follow.log.count("computes KV itself") == 1
    kinds = {json.loads(line)["kind"] for line in pdctl("events", "--json", f"--url={router.url}").stdout.splitlines()}
    assert kinds == {"node", "fallback", "death"}
