"""Prefill nodes of tensor-parallel size 2 beside decode nodes of size 1."""

from collections import Counter

import pytest

from tests.support.client import steady_traffic
from tests.support.cluster import TINY_FLAGS, pdctl, up


def layout(router):
    nodes = [node for node in router.nodes().values() if node["state"] == "ready"]
    return Counter((node["pool"], node["tensor_parallel_size"], node["role"]) for node in nodes)


@pytest.mark.slow
def test_two_pools_lend_to_each_other_and_scale_apart(tmp_path, tiny_model, oracle):
    flags = ["--prefill-tensor-parallel-size=2", "--max-nodes=3", "--remote-prefill-min-tokens=0"]
    with up(tmp_path, f"--model={tiny_model}", *TINY_FLAGS, *flags, sabotage="slow") as router:

        def run(words):
            done = pdctl(*words.split(), f"--url={router.url}")
            return done.stdout + done.stderr

        assert layout(router) == {("tp2", 2, "prefill"): 1, ("tp1", 1, "decode"): 1}
        with steady_traffic(router.url, clients=1) as answers:
            assert run("scale decode=2").startswith("Pool tp1: Now at prefill=0 decode=2.\n")
            assert router.node("prefill")["prompt_tokens_computed"]
            assert "pool tp2: prefill=2 decode=0 does not fit: there are places for 1" in run("scale prefill=2")
            assert "say with --pool which pool is to have mixed=1" in run("scale mixed=1")

            run("scale prefill=1 decode=1 --pool=tp1")
            run("scale prefill=0 decode=1 --pool=tp2")
            assert layout(router) == {("tp2", 2, "decode"): 1, ("tp1", 1, "prefill"): 1, ("tp1", 1, "decode"): 1}
            status = run("status")
            assert "CPU x2" in status and "Wanted in pool tp2: prefill=0 decode=1" in status

            assert "Pool tp2: Now at prefill=0 decode=0." in run("scale decode=0 --pool=tp2")
            assert "add up to 0" in run("scale prefill=0 decode=0")
        assert all(oracle.agrees(answer.prompt, answer.result()) for answer in answers[:: len(answers) // 10 + 1])
        assert router.count("resumed") == 0
        assert "pool tp2: the pool goes from 1 to 0 nodes of tensor-parallel size 2" in run("events")
