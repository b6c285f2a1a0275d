"""Nodes of several ranks on the CPU. Each size starts once, and roles decide which of them a request goes through."""

import json
import random
import signal
import time
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from pdserve.common.hub.download import find_model
from pdserve.common.sampling import Sampling
from tests.cluster.sized import ranks_of, scored, serving, use_only
from tests.reference.checkpoints import SMOLLM2, write_tiny
from tests.reference.prompts import NEW_TOKENS, make_prompts
from tests.support.client import wait_until
from tests.support.cluster import pdctl, up
from tests.support.oracle import Oracle

LENGTHS = [1, 15, 16, 17, 33, 150]
HEAD_BYTES = 2 * 2 * 16 * 64 * 4  # of a block of the tiny model, which has two KV heads
BLOCKS = 96


def with_four_ranks(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def prompt(request):
    """Seeded, since these tests allow no near tie to flip."""
    rng = random.Random(request.node.name)
    return lambda length: rng.choices(range(4, 250), k=length)


@pytest.fixture(scope="module")
def router(request, tmp_path_factory, tiny_model):
    """The node of four ranks costs as much as all the rest, so only the slow tests use it."""
    flags = [f"--num-gpu-blocks-override={BLOCKS}", "--swap-space=0.05"]
    by_size = {1: flags, 2: flags}
    if any(item.path == request.path and item.get_closest_marker("slow") for item in request.session.items):
        by_size[4] = [*flags, "--cache-transfer-protocol=tcp"]
    with serving(tmp_path_factory.mktemp("sizes"), tiny_model, by_size) as endpoint:
        yield endpoint
    assert not any("Traceback" in node.log for node in endpoint.sized.values())


def check_greedy(router, oracle, prompts):
    """Every token is the very one that a single process picks. Returns each node's work."""
    with router.measuring() as work:
        answers = [router.ask(tokens, 24) for tokens in prompts]
        assert all(max(oracle.shortfalls(answer.prompt, answer.result())) == 0 for answer in answers)
    return work


@pytest.mark.parametrize("size", [1, 2, with_four_ranks(4)])
def test_every_size_gives_the_same_tokens(router, oracle, prompt, size):
    (node,) = use_only(router, mixed=size)
    assert check_greedy(router, oracle, map(prompt, LENGTHS))[node] == (sum(LENGTHS), 0)
    answer = router.ask(prompt(20), 40, Sampling(1.0, seed=size))
    assert oracle.agrees(answer.prompt, answer.result(), answer.sampling)
    assert len(ranks_of(router.sized[size])) == size
    assert router.nodes()[node]["kv_pool_bytes"] == BLOCKS * max(2, size) * HEAD_BYTES


@pytest.mark.parametrize(
    ("lender", "borrower"),
    [(2, 1), (1, 2), with_four_ranks(4, 2), with_four_ranks(2, 4), with_four_ranks(4, 1), with_four_ranks(1, 4)],
)
def test_a_pair_of_unequal_sizes_borrows_and_gives_the_same_tokens(router, oracle, prompt, lender, borrower):
    prefiller, decoder = use_only(router, prefill=lender, decode=borrower)
    work = check_greedy(router, oracle, map(prompt, LENGTHS))
    moved = sum(-(-(length - 1) // 16) for length in LENGTHS) * max(2, borrower) * HEAD_BYTES
    assert (work[prefiller], work[decoder]) == ((sum(LENGTHS) - len(LENGTHS), 0), (len(LENGTHS), moved))
    assert router.nodes()[decoder]["paths"][prefiller] == ("tcp" if 4 in (lender, borrower) else "shm")


@pytest.mark.parametrize("size", [2, with_four_ranks(4)])
def test_ranks_score_a_prompt_and_follow_sampling_rules_as_one_process_does(router, prompt, size):
    tokens, rules = prompt(150), {"logit_bias": {"7": 100, "200": 100}, "frequency_penalty": 1.5}
    use_only(router, mixed=1)
    logprobs, answer = scored(router, tokens, **rules)
    assert len(logprobs) == 149 + 12 and set(answer) == {7, 200}
    use_only(router, mixed=size)
    assert scored(router, tokens, **rules) == (pytest.approx(logprobs, abs=1e-3), answer)


@pytest.mark.slow
def test_the_doctor_proves_the_path_of_every_pair(router):
    use_only(router, prefill=4, decode=2, mixed=1)
    result = pdctl("doctor", f"--url={router.url}", "--tokens=32")
    assert (result.returncode, result.stdout.count("): shm, "), result.stdout.count("): tcp, ")) == (0, 2, 4)


def test_an_evicted_prefix_comes_back_from_the_host_tier_of_every_rank(router, oracle, prompt):
    (node,), tokens = use_only(router, mixed=2), prompt(200)
    for other in (tokens, *(prompt(400) for _ in range(5))):
        router.ask(other, 1).result()
    assert check_greedy(router, oracle, [tokens])[node] == (200 % 16, 0)


@pytest.mark.slow
def test_a_stream_migrates_between_sizes(router, oracle, prompt):
    use_only(router, mixed=2)
    answer, before = router.ask(prompt(40), 600).started(5), router.count("migrated")
    router.set_role(router.sized[1].id, "mixed")
    router.drain(router.sized[2].id)
    assert oracle.agrees(answer.prompt, answer.result())
    assert router.count("migrated") == before + 1


@pytest.mark.parametrize("size", [2, with_four_ranks(4)])
def test_idle_ranks_sleep_and_listen_on_loopback_only(router, size):
    router.settled()
    ranks = ranks_of(router.sized[size])
    used_s = -sum(sum(rank.cpu_times()[:2]) for rank in ranks)
    time.sleep(1)
    assert used_s + sum(sum(rank.cpu_times()[:2]) for rank in ranks) < 0.2
    assert {each.laddr.ip for rank in ranks for each in rank.net_connections()} == {"127.0.0.1"}


@pytest.mark.slow
def test_streams_leave_a_node_with_a_frozen_rank_and_it_comes_back(router, oracle, prompt):
    (node,), follower = use_only(router, mixed=2), ranks_of(router.sized[2])[1]
    answer, before = router.ask(prompt(40), 600).started(5), router.count("resumed")
    follower.suspend()
    router.set_role(router.sized[1].id, "mixed")
    assert oracle.agrees(answer.prompt, answer.result())
    assert router.count("resumed") == before + 1
    assert "rank 1 is silent" in wait_until(lambda: (found := router.nodes()[node]["detail"]).count(";") and found)
    follower.resume()
    use_only(router, mixed=2)
    check_greedy(router, oracle, [prompt(40)])


def test_a_rank_that_freezes_while_idle_stalls_its_node(router):
    (node,), follower = use_only(router, mixed=2), ranks_of(router.sized[2])[1]
    follower.suspend()
    router.wait_for_state(node, "stalled")
    follower.resume()
    router.wait_for_state(node)


# These end the module's nodes, so they come last.
@pytest.mark.parametrize(("size", "rank"), [with_four_ranks(4, 2), (2, 0)])
def test_a_killed_rank_ends_its_node_whole_and_the_streams_resume(router, oracle, prompt, size, rank):
    use_only(router, mixed=size)
    node, before = router.sized[size], router.count("resumed")
    ranks = ranks_of(node)
    answers = [router.ask(prompt(40), 300, Sampling(float(seed), seed=seed)).started(5) for seed in range(2)]
    ranks[-1].suspend()  # Even a frozen one must go.
    ranks[rank].send_signal(signal.SIGKILL)
    router.set_role(router.sized[1].id, "mixed")
    assert node.popen.wait(30) == 1 and f"rank {rank} of the engine was killed" in node.log
    assert not any(process.is_running() for process in ranks)
    assert all(oracle.agrees(answer.prompt, answer.result(), answer.sampling) for answer in answers)
    assert router.count("resumed") == before + 2


@pytest.mark.slow
def test_a_mixture_gives_the_same_tokens_with_experts_sliced_or_whole(tmp_path, prompt):
    model = write_tiny(tmp_path / "model", "ernie4_5_moe")
    with serving(tmp_path, model, {2: [], 4: ["--enable-expert-parallel"]}) as router:
        oracle = Oracle(model)
        for lender, borrower in ((4, 2), (2, 4)):
            _, decoder = use_only(router, prefill=lender, decode=borrower)
            assert check_greedy(router, oracle, map(prompt, LENGTHS))[decoder][0] == len(LENGTHS)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_real_model_as_three_ranks_gives_the_tokens_of_transformers(tmp_path):
    expected = json.loads((Path(__file__).parents[1] / "reference" / "smollm2_greedy.json").read_text())["answers"]
    prompts = make_prompts(Tokenizer.from_file(str(find_model(SMOLLM2, weights=False).folder / "tokenizer.json")))
    flags = ["--backend=paddle", "--device=cpu", "--tensor-parallel-size=3"]
    with up(tmp_path, SMOLLM2, *flags, command="serve", timeout_s=600) as router:
        assert "as 3 ranks" in router.process.log
        answers = [router.ask(tokens, NEW_TOKENS) for tokens in prompts]
        assert [answer.result() for answer in answers] == expected


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--tensor-parallel-size=3", "these sizes work: 1, 2, 4"),
        pytest.param(
            "--tensor-parallel-size=2 --device=xpu:0", "needs --backend cuda, or --device cpu", marks=pytest.mark.slow
        ),
    ],
)
def test_ranks_that_cannot_start_say_why_once(cluster, flags, named):
    node = cluster.node("mixed", *flags.split())
    assert node.popen.wait(120) == 1
    assert node.log.count(named) == 1 and "Traceback" not in node.log
