"""What 0.1.0 stored opens whole. `tests.released.record` had that release write the samples."""

import contextlib
import json
import sys
import time

import msgspec
import pytest

from pdserve.common.profile import format_profile, read_profile
from pdserve.common.registry import records
from tests.kube.rendering import render
from tests.released.installed import SAMPLES, Pdctl
from tests.released.record import LIMITED_KEY, OPEN_KEY
from tests.support.client import wait_until
from tests.support.etcd import Etcd
from tests.support.redis import RedisServer
from tests.support.rules import write_byte_model

ETCD = json.loads((SAMPLES / "etcd.json").read_text())
REDIS = json.loads((SAMPLES / "redis.json").read_text())
ROUTES = json.loads((SAMPLES / "names.json").read_text())["routes"]
RECORD_TYPES = {
    "members": records.Member,
    "roles": records.Assignment,
    "wanted": records.Wanted,
    "events": records.History,
    "leader": records.Leader,
    "token": records.SharedToken,
}
LEASED = ("members", "roles", "leader")


def kind_of(key):
    return key.split("/")[3]


def holds(whole, part):
    """Whether `whole` has all that `part` has. A later release may add fields."""
    if isinstance(part, dict):
        return all(name in whole and holds(whole[name], value) for name, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_byte_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def pdctl(tmp_path_factory):
    return Pdctl([sys.executable, "-m", "pdserve.cli"], tmp_path_factory.mktemp("logs"))


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        server.client.mset(REDIS["strings"])
        yield server


@pytest.fixture(scope="module")
def router(pdctl, model, redis, tmp_path_factory):
    """A router and two mixed nodes, which start on the stores as the release's members left them."""
    with contextlib.ExitStack() as stack:
        etcd = stack.enter_context(Etcd(tmp_path_factory.mktemp("etcd")))
        for key, value in ETCD.items():
            if kind_of(key) not in LEASED:
                etcd.control("put", key, value)
        registry = f"--etcd={etcd.endpoint}"
        # The nodes are given the stored token, and the router has to read it.
        token = json.loads(ETCD["/pdserve/default/token"])["token"]
        node = ["node", "--backend=sim", f"--model={model}", "--served-model-name=tiny", "--role=mixed"]
        for _ in range(2):
            stack.enter_context(pdctl.running(*node, f"--cluster-token={token}", registry))
        keys = f"--api-keys-file={SAMPLES / 'keys.yaml'}"
        router = stack.enter_context(pdctl.running("router", "--port=0", f"--redis={redis.url}", keys, registry))
        router.wait_until_healthy()
        yield router


def test_every_kind_of_record_is_read_with_all_of_its_fields():
    assert set(map(kind_of, ETCD)) == set(RECORD_TYPES)
    for key, value in ETCD.items():
        record = msgspec.json.decode(value, type=RECORD_TYPES[kind_of(key)])
        assert holds(json.loads(msgspec.json.encode(record)), json.loads(value)), key


def test_nodes_take_the_stored_counts(pdctl, router):
    def roles():
        status = json.loads(pdctl.run("status", "--json", f"--url={router.url}"))
        return sorted(node["role"] for node in status["nodes"])

    wait_until(lambda: roles() == ["decode", "prefill"])


def test_stored_events_are_shown(pdctl, router):
    shown = pdctl.run("events", f"--url={router.url}")
    for event in json.loads(ETCD["/pdserve/default/events"])["events"]:
        assert event["message"] in shown


def test_stored_responses_are_returned_to_their_key_alone(router):
    for response in REDIS["responses"]:
        status, stored = router.call("GET", f"/v1/responses/{response['id']}", key=OPEN_KEY)
        assert status == 200
        assert holds(stored, response)
        assert router.call("GET", f"/v1/responses/{response['id']}", key=LIMITED_KEY)[0] == 404
    assert router.call("GET", f"/v1/responses/{REDIS['deleted']}", key=OPEN_KEY)[0] == 404


def test_a_stored_conversation_goes_on_with_all_of_its_turns(router):
    request = {"input": "Spell it.", "previous_response_id": REDIS["responses"][-1]["id"], "max_output_tokens": 16}
    status, response = router.call("POST", "/v1/responses", request, OPEN_KEY)
    assert status == 200
    assert response["usage"]["input_tokens"] == REDIS["third_turn_input_tokens"]


def test_a_limit_that_was_used_up_stays_so(router, redis):
    # A bucket is stored as the time at which it is full again, so the sample is moved to the present.
    elapsed_s = time.time() - REDIS["recorded_at"]
    for name, buckets in REDIS["hashes"].items():
        redis.client.hset(name, mapping={kind: float(full_at) + elapsed_s for kind, full_at in buckets.items()})
    status, answer = router.call("POST", "/v1/responses", {"input": "Hello."}, LIMITED_KEY)
    assert status == 429
    assert "search-team" in answer["error"]["message"]


@pytest.mark.parametrize("route", [*ROUTES, "GET /ping", "GET /docs", "GET /v1/models/tiny"])
def test_every_route_answers(router, route):
    method, path = route.split()
    if "{id}" in path:
        _, response = router.call("POST", "/v1/responses", {"input": "Hello.", "max_output_tokens": 16}, OPEN_KEY)
        path = path.replace("{id}", response["id"])
    bodies = {
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello."}], "max_tokens": 1},
        "/v1/completions": {"prompt": "Hello.", "max_tokens": 1},
        "/v1/responses": {"input": "Hello.", "max_output_tokens": 16},
        "/tokenize": {"prompt": "Hello."},
        "/detokenize": {"tokens": [72]},
    }
    assert router.call(method, path, bodies.get(path), OPEN_KEY)[0] == 200


def test_a_profile_is_read_with_all_of_its_fields():
    stored = SAMPLES / "profile.json"
    assert holds(json.loads(format_profile(read_profile(str(stored)))), json.loads(stored.read_text()))


def test_a_config_file_starts_a_server_with_its_settings(pdctl, model):
    with pdctl.running("serve", model, "--config", SAMPLES / "config.yaml") as server:
        server.wait_until_healthy()
        (served,) = server.call("GET", "/v1/models")[1]["data"]
        assert (served["id"], served["max_model_len"], served["simulated"]) == ("from-the-file", 200, True)
        assert b"vllm:spec_decode_num_drafts_total" in server.call("GET", "/metrics")[1]


@pytest.mark.parametrize("values", sorted((SAMPLES / "values").iterdir()), ids=lambda path: path.stem)
def test_a_values_file_renders(values):
    kinds = {kind for kind, _ in render(f"--values={values}")}
    assert {"Deployment", "StatefulSet", "Service"} <= kinds
