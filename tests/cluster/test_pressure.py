"""Too little memory, too many requests, and consumers that stop reading."""

import json
import random
import socket
from urllib.parse import urlsplit

from tests.support.client import wait_until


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


def test_an_evicted_prefix_comes_back_from_the_host_tier(cluster, oracle, prompt):
    node = cluster.node("mixed", "--num-gpu-blocks-override=24", "--swap-space=0.01")
    router, tokens = cluster.serve(node), prompt(200)
    for other in (tokens, prompt(380), prompt(380)):
        router.ask(other, 1).result()
    with router.measuring() as work:
        assert oracle.agrees(tokens, router.ask(tokens).result())
    assert work[node.id] == (200 % 16, 0)


def test_overload_gets_429_and_what_was_accepted_finishes(cluster, oracle, prompt):
    node = cluster.node("mixed", "--max-num-seqs=2", sabotage="slow")
    router = cluster.serve(node, flags=["--max-waiting=4"])
    answers = [router.ask(prompt(100), 20) for _ in range(12)]
    refused = [answer for answer in answers if answer.join().status == 429]
    accepted = [answer for answer in answers if answer not in refused]
    assert len(accepted) >= 4 and len(refused) >= 4
    assert all(answer.headers["Retry-After"] == "1" for answer in refused)
    assert all(oracle.agrees(answer.prompt, answer.result()) for answer in accepted)
    router.settled()
    assert router.ask(prompt(5)).result()


def test_a_client_that_stops_reading_is_paused_and_others_go_on(cluster, oracle, prompt):
    # A long name in every chunk fills the socket's buffers after a few dozen tokens.
    router = cluster.serve(cluster.node("mixed"), flags=["--served-model-name=" + "x" * 100_000])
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
    assert len(answer) == 1400 and oracle.agrees(tokens, answer)


def test_a_frozen_router_holds_up_no_other_and_resumes_when_it_wakes(cluster, oracle, prompt):
    node = cluster.node("mixed", sabotage="slow")
    sleeper, other = cluster.serve(node), cluster.serve(node)
    answer = sleeper.ask(prompt(20), 4000).started()
    with sleeper.process.frozen():
        tokens = prompt(20)
        assert oracle.agrees(tokens, other.ask(tokens, 50).result())
        other.settled()  # The node gives up on the router, and frees its blocks.
    wait_until(lambda: sleeper.count("resumed"))
    answer.started(len(answer.tokens) + 20).disconnect()
    assert oracle.agrees(answer.prompt, answer.tokens)


def test_two_routers_see_each_other_s_load_and_cache(cluster, prompt):
    nodes = [cluster.node("mixed", sabotage="slow") for _ in range(2)]
    one, two, tokens = cluster.serve(*nodes), cluster.serve(*nodes), prompt(161)
    one.ask(tokens).result()
    with two.measuring() as work:
        two.ask(tokens).result()
    assert sorted(work.values()) == [(0, 0), (1, 0)]

    one.ask(prompt(5), 4000).started()
    wait_until(lambda: sum(node["running"] for node in two.nodes().values()) == 1)
    two.ask(prompt(5), 4000).started()
    wait_until(lambda: [node["running"] for node in one.nodes().values()] == [1, 1], 10)
