"""The planner at work on real processes: with the real SmolLM2, and on nodes whose steps are simulated."""

import contextlib
import json
import random
import threading
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.client import wait_until
from tests.support.cluster import pdctl, up

pytestmark = pytest.mark.slow

# The 70B's steps are long, so few streams keep a node busy and the test takes little CPU.
SIM = ["--backend=sim", "--sim-profile=assumed-70b", "--max-num-seqs=4", "--max-num-batched-tokens=2048"]
SIM_SLO = ["--slo-ttft-ms=200", "--slo-itl-ms=50"]


@contextlib.contextmanager
def load(router, clients, make_prompt, max_tokens):
    """Yields the answers so far. Those under way on leaving go on, and are the caller's to check."""
    answers, stop = [], threading.Event()

    def run():
        while not stop.is_set():
            answers.append(answer := router.ask(make_prompt(), max_tokens, temperature=0))
            while not (answer.wait(0.2) or stop.is_set()):
                pass

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(run) for _ in range(clients)]
        try:
            yield answers
        finally:
            stop.set()
    assert not [error for each in running if (error := each.exception())]


def fresh(length):
    return lambda: random.choices(range(4, 250), k=length)


def roles(router):
    return Counter(node["role"] for node in router.nodes().values() if node["state"] == "ready")


def wait_for(condition, what, timeout_s=120):
    return wait_until(lambda: condition() or time.sleep(0.3), timeout_s, what)


def decisions(router):
    return [event for event in router.admin.call("events")["events"] if event["kind"] == "plan"]


@pytest.mark.timeout(900)
def test_a_shift_from_long_prompts_to_long_answers_and_back_moves_a_node_each_way(tmp_path):
    flags = ["--backend=paddle", "--device=cpu", "--prefill=1", "--decode=2", "--min-prefill=1", "--max-num-seqs=4"]
    with up(tmp_path, *flags, "--slo-ttft-ms=1000", "--slo-itl-ms=500", timeout_s=600) as router:
        nodes, prompts, answers = set(router.nodes()), [], []
        for kept, clients, make_prompt, max_tokens, split in (
            (prompts, 6, fresh(256), 1, {"prefill": 2, "decode": 1}),
            (answers, 10, lambda: "Once upon a time", 20, {"prefill": 1, "decode": 2}),
            (prompts, 6, fresh(256), 1, {"prefill": 2, "decode": 1}),
        ):
            with load(router, clients, make_prompt, max_tokens) as made:
                wait_for(lambda split=split: roles(router) == split, split, 240)
            kept += made

        assert all(answer.result() for answer in prompts)
        assert len({tuple(answer.result()) for answer in answers}) == 1
        assert set(router.nodes()) == nodes and router.count("resumed") == 0
        # Not the rate of prompts, which is 0 if they had all arrived before the planner's first look.
        figures = [event["figures"] for event in decisions(router)[:3]]
        first, second, third = (
            each["decode_nodes"] / (each["prefill_nodes"] + each["backlog_s"] + 0.01) for each in figures
        )
        assert max(first, third) < second
        print(
            f"{len(prompts) + len(answers)} streams, {router.count('migrated')} migrated", *decisions(router), sep="\n"
        )


def test_autoscale_adds_nodes_under_load_and_removes_them_after_it(tmp_path, tiny_model):
    flags = [f"--model={tiny_model}", *SIM, *SIM_SLO, "--prefill=0", "--decode=0", "--mixed=1"]
    with up(tmp_path, *flags, sabotage="hasty") as router:

        def run(words):
            done = pdctl(*words.split(), f"--url={router.url}")
            return done.stdout + done.stderr

        assert "give --max" in run("autoscale on")
        assert "--min 4 is more than --max 3" in run("autoscale on --min=4 --max=3")
        assert run("autoscale on --max=3") == "Autoscale is on: the planner keeps 1 to 3 nodes.\n"
        with load(router, 1, fresh(10), 40) as trickle:
            with load(router, 12, fresh(10), 40) as burst:
                wait_for(lambda: roles(router).total() == 3, "three nodes")
            wait_for(lambda: len(router.nodes()) == 1, "one node")
        assert all(answer.result() for answer in trickle + burst) and router.count("resumed") == 0

        last = [event for event in map(json.loads, run("events --json").splitlines()) if event["kind"] == "plan"][-1]
        status = run("status")
        assert "(autoscale 1 to 3 nodes)" in status and last["message"] in status and "simulated" in status
        metrics = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{router.url}/metrics").read()
        assert f"pdserve:planner_decisions_total {len(decisions(router))}.0" in metrics.decode()
        assert f'figure="decode_nodes",pool="tp1"}} {last["figures"]["decode_nodes"]}' in metrics.decode()

        assert "would undo" in run("scale mixed=4")
        assert run("autoscale off") == "Autoscale is off: the total stays at 1.\n"
        assert "The planner will move the split to meet the SLO" in run("scale prefill=0 decode=1")
        assert run("scale --pin") == "Now at prefill=0 decode=1. The counts are pinned until `pdctl scale --unpin`.\n"
        assert "Traceback" not in router.process.log


def test_planning_outlasts_the_leader_and_an_etcd_that_comes_back_empty(cluster):
    etcd = cluster.etcd
    # In a small pool, the blocks that prompts reserve would call for both decode nodes.
    nodes = [cluster.node(role, *SIM, "--num-gpu-blocks-override=20000") for role in ("prefill", "decode", "decode")]
    leader = cluster.serve(*nodes, flags=[*SIM_SLO, "--min-prefill=1"])
    wait_until(lambda: leader.count("leader"))
    follower = cluster.serve(*nodes, flags=[*SIM_SLO, "--min-prefill=1"])
    assert "started by hand" in pdctl("autoscale", "on", f"--url={follower.url}").stderr
    with load(follower, 12, fresh(1000), 1) as prompts:
        wait_for(lambda: roles(follower) == {"prefill": 2, "decode": 1}, "a second prefill node")
    assert decisions(follower) == decisions(leader) != []

    etcd.kill()
    leader.process.kill()
    etcd.wipe()
    with load(follower, 10, fresh(10), 40) as answers:
        wait_for(lambda: len(answers) > 10, "an answer without etcd")
        assert roles(follower) == {"prefill": 2, "decode": 1}
        etcd.start()
        wait_for(lambda: roles(follower) == {"prefill": 1, "decode": 2}, "a second decode node")
    assert all(answer.result() for answer in prompts + answers)
