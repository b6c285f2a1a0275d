"""The OpenAPI document is true, and no request that schemathesis makes from it gets a 5xx."""

import asyncio
import os
import re
from collections import Counter, defaultdict

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from pdserve.router.api.parsing.schema import ChatRequest
from tests.router.api.scripted import MAX_MODEL_LEN
from tests.router.text.families import family_model, tokens_of
from tests.router.text.tiny_tokenizers import EOS

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "6"))  # for each route, of valid requests and of invalid ones
FUZZING = settings(
    max_examples=EXAMPLES,
    deadline=None,
    derandomize=True,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]
REQUIRED = {
    "prompt": "Hi",
    "input": "Hi",
    "messages": [{"role": "user", "content": "Hi"}],
    "tokens": [1],
    "max_tokens": 200,
}
ANSWER = '<think>a</think>b<tool_call>{"name": "f", "arguments": {}}</tool_call>'


async def test_the_document_has_the_public_routes_and_the_real_fields(http):
    document = await (await http.get("/openapi.json")).json()
    assert {"/v1/chat/completions", "/v1/completions", "/v1/models", "/tokenize", "/ping"} <= document["paths"].keys()
    fields = document["components"]["schemas"]["ChatRequest"]["properties"]
    assert tuple(fields) == ChatRequest.__struct_fields__
    assert fields["n"] == {
        "anyOf": [{"type": "integer", "minimum": 1, "maximum": 1024}, {"type": "null"}],
        "default": 1,
    }


async def test_the_page_loads_nothing_and_its_links_lead_somewhere(http):
    page = await (await http.get("/docs")).text()
    assert "top_logprobs" in page
    assert not re.search(r"https?://|<script|src=", page)
    assert set(re.findall(r'href="#([^"]+)"', page)) <= set(re.findall(r'id="([^"]+)"', page))


@pytest.mark.slow
@pytest.mark.timeout(3600 if "FUZZ_EXAMPLES" in os.environ else 300)
async def test_schemathesis_gets_no_server_error_and_only_described_answers(url, cluster, served, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    served.model, cluster.context_tokens = family_model("qwen"), 4 * MAX_MODEL_LEN
    cluster.scripts = [[[*tokens_of(served.model, ANSWER), EOS] * MAX_MODEL_LEN]]
    statuses = await asyncio.to_thread(fuzz, url)
    print(dict(statuses))
    for route in ("chat/completions", "completions", "responses", "messages", "messages/count_tokens"):
        assert {200, 400} <= set(statuses[f"POST /v1/{route}"])
    assert {200, 400} <= set(statuses["POST /tokenize"])


def refused_field(response):
    error = response.json()["error"]
    if "param" in error:
        return re.match(r"\w*", error["param"] or "")[0]
    # Anthropic's errors name the field only at the start of the message.
    return "model" if response.status_code == 404 else re.match(r"\w*", error["message"])[0]


def fuzz(url):
    statuses = defaultdict(Counter)

    def send(case):
        for _ in range(12):
            response = case.call()
            case.validate_response(response, checks=CHECKS)
            statuses[case.operation.label][response.status_code] += 1
            if response.status_code == 200 or not isinstance(case.body, dict):
                return
            # Random fields seldom agree with each other. With the refused one mended, the others get further.
            refused = refused_field(response)
            mended = {name: value for name, value in case.body.items() if name != refused}
            mended |= {refused: REQUIRED[refused]} if refused in REQUIRED else {}
            if mended == case.body:
                return
            case.body = mended

    for result in schemathesis.openapi.from_url(f"{url}/openapi.json").get_all_operations():
        operation = result.ok()
        for mode in GenerationMode if operation.body else [GenerationMode.POSITIVE]:
            FUZZING(given(case=operation.as_strategy(generation_mode=mode))(lambda case: send(case)))()
    return statuses
