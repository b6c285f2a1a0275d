"""Nodes that die, freeze, hang, crash or stop."""

import signal
import time

import pytest

from pdserve.common.sampling import Sampling
from tests.support.client import wait_for_more, wait_until
from tests.support.cluster import checked_cluster
from tests.support.sabotage.sitecustomize import CRASH_TOKENS
from tests.support.simulated import SIM_FLAGS


def all_agree(oracle, answers):
    return all(oracle.agrees(answer.prompt, answer.result(), answer.sampling) for answer in answers)


def start_pair(cluster, *prefiller_flags, router_flags=("--remote-prefill-min-tokens=0",), **options):
    prefiller = cluster.node("prefill", *prefiller_flags, **options)
    decoder = cluster.node("decode", **options)
    return prefiller, decoder, cluster.serve(prefiller, decoder, flags=router_flags)


@pytest.fixture(scope="module")
def shared_pair(tmp_path_factory, tiny_model):
    """A simulated prefill node that takes long chunks, a simulated decode node, and their router."""
    with checked_cluster(tmp_path_factory.mktemp("faults"), tiny_model, SIM_FLAGS) as cluster:
        yield start_pair(cluster, "--max-num-batched-tokens=1200")


def start_streams(router, prompt, count=4, max_tokens=300):
    answers = [router.ask(prompt(40), max_tokens, Sampling(float(seed % 2), seed=seed)) for seed in range(count)]
    return [answer.started(5) for answer in answers]


def test_streams_outlive_every_node_that_served_them(sim_cluster, sim_oracle, prompt):
    prefiller, decoder, router = start_pair(sim_cluster, router_flags=["--node-wait-s=100"])
    answers = start_streams(router, prompt)
    decoder.engine.kill()
    wait_for_more(answers, 60)  # With no decode node, the prefill node decodes.
    assert decoder.popen.wait() == 1 and "the engine was killed" in decoder.log
    prefiller.kill()
    router.wait_for_state(prefiller.id, "unreachable")
    answers.append(router.ask(prompt(40)))  # With no node at all, requests wait.
    latecomer = sim_cluster.node("decode")
    assert all_agree(sim_oracle, answers)
    assert router.count("resumed") == 8
    wait_until(lambda: list(router.nodes()) == [latecomer.id], what="the dead to leave the status")


def test_with_no_node_a_request_waits_a_bounded_time(sim_cluster, prompt):
    router = sim_cluster.router(f"--model={sim_cluster.model}", "--node-wait-s=0.5")
    answer = router.ask(prompt(4)).join()
    assert (answer.status, answer.error) == (503, "waited 0.5 s for a node: no node is ready")


def test_a_long_step_is_no_hang_and_a_long_queue_is_no_failure(shared_pair, sim_oracle, prompt):
    prefiller, decoder, router = shared_pair
    with router.measuring() as work:  # The first step takes 4.8 s, and the second prompt waits for it.
        assert all_agree(sim_oracle, [router.ask(prompt(1201)), router.ask(prompt(101))])
    assert (work[prefiller.id][0], work[decoder.id][0]) == (1300, 2)
    assert "stalled" not in router.process.log


def test_streams_leave_a_frozen_node_and_a_hung_engine_and_both_come_back(shared_pair, sim_oracle, prompt):
    _, decoder, router = shared_pair

    answers = start_streams(router, prompt, max_tokens=150)
    with decoder.frozen():
        assert all_agree(sim_oracle, answers)
    router.wait_for_state(decoder.id)

    answers = start_streams(router, prompt, max_tokens=150)
    decoder.engine.suspend()
    assert all_agree(sim_oracle, answers)
    assert router.nodes()[decoder.id]["state"] == "stalled"
    decoder.engine.resume()
    router.wait_for_state(decoder.id)
    assert router.count("resumed") == 8
    router.settled()


def test_a_migration_survives_its_client_leaving_and_its_target_dying(shared_pair, sim_oracle, prompt):
    """It ends a node, so it comes last of the tests that share the pair."""
    target, source, router = shared_pair
    router.drain(target.id)
    leaving, staying = start_streams(router, prompt, count=2, max_tokens=400)
    target.engine.suspend()
    router.set_role(target.id, "decode")
    router.drain(source.id)
    wait_until(lambda: router.nodes()[target.id]["streams"]["migrating"] == 2)
    leaving.disconnect()
    time.sleep(0.1)
    target.kill()
    assert all_agree(sim_oracle, [staying])
    assert router.settled()[source.id]["state"] == "drained"


def test_a_request_that_crashes_engines_gets_an_error_and_its_neighbours_go_on(sim_cluster, sim_oracle, prompt):
    first, *spares = nodes = [sim_cluster.node("mixed", sabotage="crash") for _ in range(3)]
    router = sim_cluster.serve(*nodes)
    for node in spares:
        router.drain(node.id)
    neighbours = start_streams(router, prompt)
    culprit = router.ask([*CRASH_TOKENS, *prompt(5)])
    assert first.popen.wait() == 1 and "SIGSEGV" in first.log
    for node in spares:
        router.set_role(node.id, "mixed")
    assert "retried alone" in culprit.join().error
    assert all_agree(sim_oracle, neighbours)
    assert sum(node["state"] == "ready" for node in router.settled().values()) == 1


@pytest.mark.slow
def test_a_terminated_node_hands_over_its_streams_and_the_last_one_finishes_its_own(cluster, oracle, prompt):
    """On Paddle, which installs signal handlers of its own, and whose text shows whether the KV came along."""
    prefiller, decoder, router = start_pair(cluster, sabotage="slow")
    answers = start_streams(router, prompt, max_tokens=250)
    decoder.signal_all(signal.SIGTERM)  # its engine too, as systemd would
    assert decoder.popen.wait() == 0
    prefiller.popen.terminate()
    assert not all(answer.ended for answer in answers)
    assert all_agree(oracle, answers)
    assert prefiller.popen.wait() == 0
    assert (router.count("migrated"), router.count("resumed")) == (4, 0)
    wait_until(lambda: not router.nodes())
