"""Loans that fail, and nodes that must not lend to each other. The answer is right all the same."""

import signal
import time

import psutil
import pytest

from tests.reference.checkpoints import write_tiny
from tests.support.client import wait_until
from tests.support.cluster import checked_cluster, pdctl


@pytest.fixture(scope="module")
def protocol(request):
    return request.param


@pytest.fixture(scope="module")
def lending_pair(tmp_path_factory, tiny_model, protocol):
    """A slow lender, a borrower and their router. The nodes run Paddle, and move KV by the protocol only."""
    flag = f"--cache-transfer-protocol={protocol}"
    env = {"UCX_NET_DEVICES": "lo"}
    with checked_cluster(tmp_path_factory.mktemp("loans"), tiny_model) as cluster:
        lender = cluster.node("prefill", flag, sabotage="slow", env=env)
        decoder = cluster.node("decode", flag, env=env)
        yield lender, decoder, cluster.serve(lender, decoder)


def borrows(router, decoder, tokens):
    with router.measuring() as work:
        router.ask(tokens).result()
    return work[decoder.id][0] == 1


@pytest.mark.slow
def test_a_revoked_loan_is_recomputed_and_would_give_wrong_text_without_the_confirmation(cluster, oracle):
    lender = cluster.node("prefill", "--no-enable-prefix-caching", sabotage="revoke")
    careful, trusting = cluster.node("decode"), cluster.node("decode", sabotage="trusting")
    # Poisoned KV gives token 0 again and again, which for a random prompt might be the right answer.
    router, tokens = cluster.serve(lender, careful, trusting), list(range(4, 64))

    router.drain(trusting.id)
    assert oracle.agrees(tokens, router.ask(tokens).result())
    assert "the loan no longer stands" in careful.log

    router.set_role(trusting.id, "decode")
    router.drain(careful.id)
    assert not oracle.agrees(tokens, router.ask(tokens).result())


def test_a_loan_that_was_revoked_or_is_of_other_tokens_is_computed_again(sim_cluster, sim_oracle, prompt):
    complaints = {"revoke": "the loan no longer stands", "foreign": "it confirmed other tokens"}
    lenders = {fault: sim_cluster.node("prefill", sabotage=fault) for fault in complaints}
    decoder = sim_cluster.node("decode")
    router = sim_cluster.serve(*lenders.values(), decoder)
    for lender in lenders.values():
        router.drain(lender.id)

    for fault, lender in lenders.items():
        router.set_role(lender.id, "prefill")
        tokens = prompt(60)
        with router.measuring() as work:
            assert sim_oracle.agrees(tokens, router.ask(tokens).result())
        assert complaints[fault] in decoder.log
        assert work[decoder.id][0] == len(tokens)
        router.drain(lender.id)


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["tcp", "ucx"], indirect=True)
def test_many_transfers_share_their_connections(lending_pair, oracle, prompt, protocol):
    lender, decoder, router = lending_pair
    # Each node proves its path to the other, and the one that registered first does so seconds later.
    for node in (lender, decoder):
        node.expect("Reading from lender")

    def connections_after(requests):
        for _ in range(requests):
            tokens = prompt(100)
            assert oracle.agrees(tokens, router.ask(tokens, 2).result())
        time.sleep(0.1)
        processes = (psutil.Process(decoder.popen.pid), decoder.engine)
        return {(found.laddr, found.raddr) for process in processes for found in process.net_connections("tcp")}

    assert connections_after(3) == connections_after(40)
    assert router.settled()[decoder.id]["paths"] == {lender.id: protocol}


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["tcp", "ipc"], indirect=True)
def test_a_side_frozen_past_every_timeout_costs_no_token_and_no_block(lending_pair, oracle, prompt):
    """It ends the lender, so it comes last of the tests that share the pair."""
    lender, decoder, router = lending_pair

    def in_transfer():
        wait_until(lambda: borrows(router, decoder, prompt(30)), what="any ban on the lender to expire")
        answer = router.ask(prompt(500), 20)
        wait_until(lambda: router.nodes()[decoder.id]["streams"]["transferring"])
        return answer

    answer = in_transfer()
    with lender.frozen():
        assert oracle.agrees(answer.prompt, answer.result())
        # These take the blocks that the loan was read into, and are running when the lender wakes.
        later = [router.ask(prompt(300), 400).started() for _ in range(2)]
    assert all(oracle.agrees(answer.prompt, answer.result()) for answer in later)

    answer = in_transfer()
    with decoder.frozen():
        assert oracle.agrees(answer.prompt, answer.result())
        wait_until(lambda: router.nodes()[lender.id]["kv_blocks_in_use"] == 0, what="the loan to be revoked")
    router.wait_for_state(decoder.id)
    router.settled()

    answer = in_transfer()
    lender.kill()
    assert oracle.agrees(answer.prompt, answer.result())
    router.settled()


@pytest.mark.slow
def test_nodes_that_differ_never_pair_and_status_says_why(cluster, tmp_path, oracle, prompt):
    decoders = [cluster.node("decode"), cluster.node("decode")]
    other_blocks = cluster.node("prefill", "--block-size=32")
    tuned = write_tiny(tmp_path / "tuned", seed=1)
    other_weights = cluster.node("prefill", f"--model={tuned}", f"--served-model-name={cluster.model}")
    router, tokens = cluster.serve(*decoders, other_blocks, other_weights), prompt(100)
    with router.measuring() as work:
        assert oracle.agrees(tokens, router.ask(tokens).result())
    assert sorted(work.values()) == [(0, 0)] * 3 + [(100, 0)]
    status = pdctl("status", f"--url={router.url}").stdout
    assert f"{other_blocks.id} cannot share KV with the others: block_size 32 against 16" in status
    assert f"{other_weights.id} cannot share KV with the others: weights " in status
    assert f"{other_weights.id} gets no new requests: it has model " in status

    # A stream may go on under another block size, but never under other weights.
    answer = router.ask(prompt(20), 1000).started()
    for node in decoders:
        node.signal_all(signal.SIGSTOP)
    router.set_role(other_weights.id, "decode")
    assert oracle.agrees(answer.prompt, answer.result())
    assert router.nodes()[other_weights.id]["prompt_tokens_computed"] == 0


def test_a_node_that_no_allowed_path_joins_to_its_peers_is_not_ready(sim_cluster):
    first, second = (sim_cluster.node("mixed", f"--cache-transfer-protocol={path}") for path in ("tcp", "ipc"))
    router = sim_cluster.router()
    router.wait_for_state(second.id, "isolated")
    assert f"no allowed path to {first.id}" in router.nodes()[second.id]["detail"]
    first.popen.terminate()
    router.wait_for_state(second.id)
