"""`pdctl scale` on a `pdctl up` cluster and on hand-started nodes, several nodes under one process, and rollouts."""

import json
import urllib.error
import urllib.request
from collections import Counter

import psutil
import pytest

from tests.reference.checkpoints import write_tiny, write_tokenizer
from tests.support.client import steady_traffic, wait_until
from tests.support.cluster import pdctl, up
from tests.support.oracle import Oracle
from tests.support.ports import free_port
from tests.support.simulated import PACED_PROFILE_FLAG, SIM_FLAGS


def roles(router):
    return Counter(node["role"] for node in router.nodes().values() if node["state"] == "ready")


def scale(router, *words):
    run = pdctl("scale", *words, f"--url={router.url}", "--timeout=100")
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_a_local_cluster_grows_turns_and_shrinks_under_traffic(tmp_path, tiny_model, sim_oracle):
    with up(tmp_path, f"--model={tiny_model}", *SIM_FLAGS, PACED_PROFILE_FLAG, "--max-nodes=3") as router:

        def processes():
            return {child.pid for child in psutil.Process(router.process.popen.pid).children(recursive=True)}

        assert router.admin.call("status")["wanted"] == {"prefill": 1, "decode": 1, "mixed": 0}
        assert "needs an SLO" in pdctl("autoscale", "on", f"--url={router.url}").stderr
        with steady_traffic(router.url) as answers:
            assert scale(router, "prefill=1", "decode=2") == "Now at prefill=1 decode=2.\n"
            assert roles(router) == {"prefill": 1, "decode": 2}
            before = processes()
            scale(router, "prefill=2", "decode=1")
            assert roles(router) == {"prefill": 2, "decode": 1} and processes() == before

            for words, message in (
                ("prefil=1", "did you mean prefill"),
                ("decode=-1", "whole number"),
                ("prefill=0 decode=0", "add up to 0"),
                ("decode=2", "prefill=2 decode=2 does not fit: there are places for 3 nodes"),
            ):
                refused = pdctl("scale", *words.split(), f"--url={router.url}")
                assert refused.returncode == 1 and message in refused.stderr
            assert "Wanted: prefill=2 decode=1" in pdctl("status", f"--url={router.url}").stdout

            # An operator's change of one node is not undone.
            chosen = router.node("prefill")["id"]
            assert pdctl("role", chosen, "mixed", f"--url={router.url}").returncode == 0
            assert router.admin.call("status")["wanted"] == {"prefill": 1, "decode": 1, "mixed": 1}

            scale(router, "prefill=0", "decode=1")
            assert roles(router) == {"decode": 1}
            wait_until(lambda: len(processes()) == 2)
        assert all(sim_oracle.agrees(answer.prompt, answer.result()) for answer in answers[:: len(answers) // 20 + 1])
        assert router.count("resumed") == 0
        told = pdctl("events", f"--url={router.url}").stdout
        assert "the pool goes from 3 to 1 node\n" in told and f"{chosen} changes from prefill to mixed" in told
        assert told.count("is drained, to be removed") == 2 and "death" not in told


@pytest.mark.slow
def test_hand_started_nodes_change_role_and_the_next_leader_goes_on(sim_cluster):
    etcd = sim_cluster.etcd
    nodes = [sim_cluster.node("decode") for _ in range(3)]
    leader = sim_cluster.serve(*nodes)
    wait_until(lambda: leader.count("leader"))
    follower = sim_cluster.serve(*nodes)
    assert "Could not add 9 nodes" in (said := scale(follower, "prefill=4", "decode=8"))
    assert "serves as prefill=1 decode=2" in said and roles(follower) == {"prefill": 1, "decode": 2}

    with leader.process.frozen():
        scale(follower, "prefill=2", "decode=0", "--no-wait")
        leader.process.kill()
    wait_until(lambda: roles(follower) == {"prefill": 2, "mixed": 1})
    wait_until(lambda: "prefill=2" in etcd.control("get", "/pdserve/default/events"))
    newcomer = sim_cluster.router()
    wait_until(lambda: "wanted counts are prefill=4 decode=8" in pdctl("events", f"--url={newcomer.url}").stdout)
    assert "Spare nodes (1) serve as mixed" in scale(follower, "prefill=2")

    etcd.kill()
    etcd.wipe()
    etcd.start()
    restored = wait_until(lambda: etcd.control("get", "/pdserve/default/wanted/tp1", "--print-value-only"))
    assert json.loads(restored)["counts"] == {"prefill": 2, "decode": 0, "mixed": 0}
    assert roles(follower) == {"prefill": 2, "mixed": 1}


def test_nodes_of_one_pod_share_a_probe_port_and_answer_to_its_name(sim_cluster, prompt):
    port = free_port()
    pod = sim_cluster.node("mixed", "--count=2", f"--http-port={port}", env={"POD_NAME": "pool-0"})

    def get(path):
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}{path}")
        except urllib.error.URLError:
            return None

    wait_until(lambda: get("/live"))
    wait_until(lambda: get("/health"))
    assert get("/metrics").read().decode().count("\nvllm:num_requests_waiting{") == 2
    router = sim_cluster.router()
    wait_until(lambda: roles(router) == {"mixed": 2})
    assert pdctl("role", "pool-0", "decode", f"--url={router.url}").stdout.count("is now a decode node") == 2
    assert pdctl("status", "pool-0", f"--url={router.url}").stdout.count("pool-0") == 2
    assert "no node or pod 'pool-1'" in pdctl("status", "pool-1", f"--url={router.url}").stderr

    answer = router.ask(prompt(10), 300).started()
    pod.popen.terminate()
    assert answer.result() and pod.popen.wait() == 0


@pytest.mark.slow
def test_a_router_follows_its_nodes_to_another_tokenizer_while_the_last_old_node_finishes(cluster, tmp_path, oracle):
    write_tokenizer(new_model := write_tiny(tmp_path / "new", seed=1), 200)
    old = cluster.node("mixed", sabotage="slow")
    router = cluster.serve(old, flags=["--node-wait-s=100"])
    running = router.ask([5, 6], 700).started()
    old.popen.terminate()
    router.wait_for_state(old.id, "stopping")
    waiting = router.ask("t7 t250")
    cluster.node("mixed", f"--model={new_model}")
    assert oracle.agrees([5, 6], running.result())
    assert Oracle(new_model).agrees([7, 0], waiting.result())  # The new tokenizer has no t250.
