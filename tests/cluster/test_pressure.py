"""Too little memory, too many requests, and consumers that stop reading."""

import json
import random
import socket
from urllib.parse import urlsplit

import pytest

from tests.support.client import wait_until
from tests.support.cluster import checked_cluster
from tests.support.simulated import SIM_FLAGS


@pytest.fixture(scope="module")
def narrow_router(tmp_path_factory, tiny_model):
    """Its one node runs two sequences, and four more may wait."""
    # A long name in every chunk fills a socket's buffers after a few dozen tokens.
    flags = ["--max-waiting=4", "--served-model-name=" + "x" * 100_000]
    with checked_cluster(tmp_path_factory.mktemp("narrow"), tiny_model, SIM_FLAGS) as cluster:
        yield cluster.serve(cluster.node("mixed", "--max-num-seqs=2"), flags=flags)


@pytest.fixture(scope="module")
def two_routers(tmp_path_factory, tiny_model):
    """They share two mixed nodes."""
    with checked_cluster(tmp_path_factory.mktemp("routers"), tiny_model, SIM_FLAGS) as cluster:
        nodes = [cluster.node("mixed") for _ in range(2)]
        yield cluster.serve(*nodes), cluster.serve(*nodes)


@pytest.mark.slow
def test_a_tiny_pool_preempts_and_swaps_roles_without_deadlock(cluster, oracle, prompt):
    nodes = [cluster.node(role, "--num-gpu-blocks-override=24") for role in ("prefill", "decode")]
    router, rng = cluster.serve(*nodes), random.Random(0)
    answers = []
    for wave in range(6):  # Each swap leaves the nodes borrowing from each other with full pools.
        answers += [router.ask(prompt(rng.randint(1, 250)), rng.randint(1, 130)) for _ in range(10)]
        router.set_role(nodes[wave % 2].id, "decode")
        router.set_role(nodes[1 - wave % 2].id, "prefill")
    assert all(oracle.agrees(answer.prompt, answer.result()) for answer in answers)
    router.settled()


def test_overload_gets_429_and_what_was_accepted_finishes(narrow_router, sim_oracle, prompt):
    router = narrow_router
    answers = [router.ask(prompt(100), 20) for _ in range(12)]
    refused = [answer for answer in answers if answer.join().status == 429]
    accepted = [answer for answer in answers if answer not in refused]
    assert len(accepted) >= 4 and len(refused) >= 4
    assert all(answer.headers["Retry-After"] == "1" for answer in refused)
    assert all(sim_oracle.agrees(answer.prompt, answer.result()) for answer in accepted)
    router.settled()
    assert router.ask(prompt(5)).result()


def test_a_client_that_stops_reading_is_paused_and_others_go_on(narrow_router, sim_oracle, prompt):
    router = narrow_router
    tokens, address = prompt(8), urlsplit(router.url)
    body = {"prompt": tokens, "max_tokens": 1400, "temperature": 0, "stream": True, "ignore_eos": True}
    encoded = json.dumps(body | {"return_token_ids": True}).encode()
    with socket.socket() as slow:
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        slow.connect((address.hostname, address.port))
        slow.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nConnection: close\r\n")
        slow.sendall(b"Content-Length: %d\r\n\r\n%s" % (len(encoded), encoded))
        wait_until(lambda: router.count("paused"))
        router.settled()
        assert router.ask(prompt(5), 50).result()
        chunks = [json.loads(line[6:]) for line in slow.makefile("rb") if line.startswith(b"data: {")]
    answer = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
    assert len(answer) == 1400 and sim_oracle.agrees(tokens, answer)


def test_two_routers_see_each_other_s_load_and_cache(two_routers, prompt):
    one, two = two_routers
    tokens = prompt(161)
    one.ask(tokens).result()
    with two.measuring() as work:
        two.ask(tokens).result()
    assert sorted(work.values()) == [(0, 0), (1, 0)]

    first = one.ask(prompt(5), 4000).started()
    wait_until(lambda: sum(node["running"] for node in two.nodes().values()) == 1)
    second = two.ask(prompt(5), 4000).started()
    wait_until(lambda: [node["running"] for node in one.nodes().values()] == [1, 1], 10)
    first.disconnect()
    second.disconnect()


def test_a_frozen_router_holds_up_no_other_and_resumes_when_it_wakes(two_routers, sim_oracle, prompt):
    sleeper, other = two_routers
    answer = sleeper.ask(prompt(20), 4000).started()
    with sleeper.process.frozen():
        tokens = prompt(20)
        assert sim_oracle.agrees(tokens, other.ask(tokens, 50).result())
        other.settled()  # The node gives up on the router, and frees its blocks.
    wait_until(lambda: sleeper.count("resumed"))
    answer.started(len(answer.tokens) + 20).disconnect()
    assert sim_oracle.agrees(answer.prompt, answer.tokens)
