"""Requests through a healthy prefill and decode node."""

import itertools
import json
import time

import psutil
import pytest

from pdserve.common.sampling import Sampling
from tests.support.client import post, wait_until
from tests.support.cluster import TINY_FLAGS, pdctl, up

BLOCK_BYTES = 2 * 2 * 2 * 16 * 64 * 4


@pytest.fixture(scope="module")
def pair(tmp_path_factory, tiny_model):
    """`pdctl up` with the tiny model, and every prompt sent to the prefill node."""
    flags = [f"--model={tiny_model}", *TINY_FLAGS, "--remote-prefill-min-tokens=0", "--max-num-seqs=8"]
    with up(tmp_path_factory.mktemp("pair"), *flags) as endpoint:
        endpoint.prefiller = endpoint.node("prefill")["id"]
        endpoint.decoder = endpoint.node("decode")["id"]
        yield endpoint
        assert "Traceback" not in endpoint.process.log


@pytest.fixture(autouse=True)
def original_roles(pair):
    yield
    pair.set_role(pair.prefiller, "prefill")
    pair.set_role(pair.decoder, "decode")
    pair.settled()


def blocks(tokens):
    return -(-tokens // 16)


@pytest.mark.parametrize(
    ("length", "on_lender", "on_borrower"), [(1, 0, 0), *itertools.product([31, 32, 33], [0, 16, 32], [0, 16, 32])]
)
def test_prompts_at_block_edges_move_only_what_the_borrower_lacks(pair, oracle, prompt, length, on_lender, on_borrower):
    tokens = prompt(48)
    for other, role, cached in ((pair.decoder, "decode", on_lender), (pair.prefiller, "prefill", on_borrower)):
        if cached:
            pair.drain(other)
            pair.ask([*tokens[:cached], 3], 1).result()
            pair.set_role(other, role)
    with pair.measuring() as work:
        answer = pair.ask(tokens[:length]).result()
    assert oracle.agrees(tokens[:length], answer)
    usable = (length - 1) // 16 * 16
    has, lender_has = min(on_borrower, usable), min(max(on_lender, on_borrower), usable)
    assert work[pair.decoder] == (1, (blocks(length - 1) - has // 16) * BLOCK_BYTES)
    assert work[pair.prefiller][0] == length - 1 - lender_has


def test_a_first_token_that_stops_and_a_limit_of_one_end_at_once(pair, oracle, prompt):
    tokens = prompt(50)
    with pair.measuring() as work:
        only = pair.ask(tokens, 1)
        assert oracle.agrees(tokens, only.result()) and only.finish_reason == "length"
    assert work == {pair.prefiller: (49, 0), pair.decoder: (1, blocks(49) * BLOCK_BYTES)}
    stopped = pair.ask(tokens, 10, stop_token_ids=only.tokens)
    assert (stopped.result(), stopped.finish_reason) == (only.tokens, "stop")


@pytest.mark.parametrize("max_tokens", [1, 12])
def test_three_choices_compute_and_move_their_prompt_once(pair, oracle, prompt, max_tokens):
    tokens, sampling = prompt(97), Sampling(1.0, seed=7)
    body = {"prompt": tokens, "n": 3, "seed": 7, "max_tokens": max_tokens, "ignore_eos": True, "return_token_ids": True}
    with pair.measuring() as work:
        response = json.load(post(pair.url, body).getresponse())
    assert work == {pair.prefiller: (96, 0), pair.decoder: (3, 6 * BLOCK_BYTES)}
    assert response["usage"]["prompt_tokens"] == 97
    assert [choice["index"] for choice in response["choices"]] == [0, 1, 2]
    for choice in response["choices"]:
        assert oracle.agrees(tokens, choice["token_ids"], sampling.for_choice(choice["index"]))


def test_each_streamed_choice_finishes_exactly_once(pair, prompt):
    lines = post(pair.url, {"prompt": [prompt(5), prompt(9)], "n": 2, "stream": True}).getresponse()
    choices = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith(b"data: {")]
    assert sorted(choice["index"] for choice in choices if choice["finish_reason"]) == [0, 1, 2, 3]


def test_a_seed_gives_the_same_text_alone_and_in_a_crowd(pair, oracle, prompt):
    tokens, sampling = prompt(70), Sampling(0.9, 50, 0.9, 11)
    alone = pair.ask(tokens, 30, sampling).result()
    crowd = [pair.ask(tokens, 30, Sampling(0.9, 50, 0.9, seed)) for seed in range(20)]
    assert oracle.agrees(tokens, alone, sampling)
    assert [answer.result() == alone for answer in crowd] == [seed == 11 for seed in range(20)]


def test_a_later_turn_reuses_the_answer_that_only_the_decode_node_holds(pair, oracle, prompt):
    first = prompt(40)
    second = first + pair.ask(first, 89).result() + prompt(50)
    with pair.measuring() as work:
        assert oracle.agrees(second, pair.ask(second).result())
    assert work[pair.prefiller] == (len(second) - 1 - 128, (128 - 32) // 16 * BLOCK_BYTES)


@pytest.mark.parametrize("streaming", [True, False])
def test_work_stops_when_the_client_leaves(pair, prompt, streaming):
    connection = post(pair.url, {"prompt": prompt(5), "max_tokens": 4000, "ignore_eos": True, "stream": streaming})
    wait_until(lambda: pair.nodes()[pair.decoder]["streams"]["decoding"])
    connection.close()
    most_blocks = 0
    while (node := pair.nodes()[pair.decoder])["running"] or pair.count("streams"):
        most_blocks = max(most_blocks, node["kv_blocks_in_use"])
        time.sleep(0.01)
    assert most_blocks < blocks(2000)


@pytest.mark.parametrize("phase", ["queued", "prefilling", "transferring", "decoding"])
def test_cancelling_in_any_phase_frees_every_block(pair, oracle, prompt, phase):
    # Long prompts queue behind each other on the lender, and more than --max-num-seqs queue on the borrower.
    answers = [pair.ask(prompt(1000), 2000) for _ in range(10)]
    wait_until(lambda: pair.nodes()[pair.decoder]["streams"][phase])
    for answer in answers:
        answer.disconnect()
    assert all(node["kv_blocks_in_use"] == 0 for node in pair.settled().values())
    assert oracle.agrees(answers[0].prompt, pair.ask(answers[0].prompt).result())


def test_a_bad_request_harms_no_other(pair, oracle, prompt):
    good = pair.ask(prompt(20), 300).started()
    for bad in (
        pair.ask([256]),
        pair.ask(prompt(4096)),
        pair.ask([]),
        pair.ask(prompt(3), top_p=2),
        pair.ask(prompt(4000), n=1000),
    ):
        assert bad.join().status == 400
    assert oracle.agrees(good.prompt, good.result())


def test_streams_migrate_with_their_kv_when_the_roles_are_swapped(pair, oracle, prompt):
    migrated = pair.count("migrated")
    with pair.measuring() as work:
        answers = [pair.ask(prompt(320), 700, Sampling(float(seed % 2), seed=seed)) for seed in range(4)]
        for answer in answers:
            answer.started(100)
        pair.set_role(pair.prefiller, "decode")
        pair.set_role(pair.decoder, "prefill")
        assert all(oracle.agrees(answer.prompt, answer.result(), answer.sampling) for answer in answers)
    assert pair.count("migrated") == migrated + 4
    assert work[pair.prefiller][1] >= 4 * 5 * BLOCK_BYTES


def test_a_drained_node_stays_idle_until_it_is_given_a_role(pair, oracle, prompt):
    running = pair.ask(prompt(30), 3000).started()
    assert pdctl("drain", pair.decoder[:9], f"--url={pair.url}").stdout == f"{pair.decoder} is drained.\n"
    assert pair.nodes()[pair.decoder]["state"] == "drained"
    running.started(len(running.tokens) + 1).disconnect()
    assert oracle.agrees(running.prompt, running.tokens)
    with pair.measuring() as work:
        pair.ask(prompt(30)).result()
    assert work == {pair.prefiller: (30, 0), pair.decoder: (0, 0)}

    assert pdctl("role", pair.decoder, "decode", PDCTL_URL=pair.url).returncode == 0
    with pair.measuring() as work:
        pair.ask(prompt(30)).result()
    assert work[pair.decoder] == (1, 2 * BLOCK_BYTES)


def test_an_unknown_node_or_role_is_named(pair):
    assert pair.decoder in pdctl("drain", "node-nope", f"--url={pair.url}").stderr
    assert "prefill" in pdctl("role", pair.decoder, "prefil", f"--url={pair.url}").stderr


def test_doctor_and_status_and_the_log_name_the_path_in_use(pair):
    report = pdctl("doctor", f"--url={pair.url}")
    assert report.returncode == 0
    assert f"{pair.prefiller} (prefill) -> {pair.decoder} (decode): shm, " in report.stdout
    pair.settled()
    assert "(shm)" in pdctl("status", f"--url={pair.url}").stdout
    assert "over shm" in pair.process.log


def test_bench_drives_the_cluster(pair):
    run = pdctl("bench", f"--url={pair.url}", "--num-prompts=5", "--input-len=40", "--vocab-size=256", "--json")
    assert run.returncode == 0, run.stderr
    assert '"completed": 5' in run.stdout


def test_by_default_everything_listens_on_loopback_and_no_secret_is_an_argument(pair):
    parent = psutil.Process(pair.process.popen.pid)
    family = [parent, *parent.children(recursive=True)]
    listening = [found for process in family for found in process.net_connections() if found.status == "LISTEN"]
    assert len(listening) >= 6
    assert {found.laddr.ip.removeprefix("::ffff:") for found in listening} == {"127.0.0.1"}
    assert all(process.cmdline()[-2] == "-m" for process in family[1:])
