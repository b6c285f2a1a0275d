"""Two ranks on the cuda backend: on one card over gloo (`-m gpu`), and on two over NCCL (`-m multi_gpu`)."""

import random
import signal

import pytest

from pdserve.common.sampling import Sampling
from tests.cluster.sized import ranks_of, scored, serving, use_only
from tests.cluster.test_gpu import BF16_TOLERANCE, run_and_check
from tests.reference.checkpoints import SLICE_VOCAB, VOCAB, smollm2_slice, write_tiny
from tests.support.backends import CUDA
from tests.support.cluster import pdctl, up
from tests.support.oracle import Oracle

pytestmark = pytest.mark.timeout(1500)

LENGTHS = [1, 15, 16, 17, 33, 100, 700]
FLAGS = ["--backend=cuda", "--max-num-batched-tokens=512", "--max-num-seqs=16", "--swap-space=0.1"]
LAYOUTS = [
    pytest.param(("0,0", "gloo"), id="one-card", marks=pytest.mark.gpu),
    pytest.param(("0,1", "NCCL"), id="two-cards", marks=pytest.mark.multi_gpu),
]


# Under `--dist loadgroup`, the tests of this cluster go to one worker, in their order.
shares_the_cluster = pytest.mark.xdist_group("ranks")


@pytest.fixture(scope="module", params=LAYOUTS)
def router(request, tmp_path_factory):
    devices, library = request.param
    model = write_tiny(tmp_path_factory.mktemp("model"))
    flags = {1: FLAGS, 2: [*FLAGS, f"--device={devices}"]}
    with serving(tmp_path_factory.mktemp("sizes"), model, flags, timeout_s=1200) as endpoint:
        assert f"over {library}" in endpoint.sized[2].log
        endpoint.oracle = Oracle(model, CUDA, BF16_TOLERANCE)
        yield endpoint


@shares_the_cluster
def test_two_ranks_give_the_text_of_one(router):
    (node,) = use_only(router, mixed=2)
    assert len(run_and_check(router, router.oracle, VOCAB, LENGTHS)[node]["gpus"]) == 2
    addresses = {each.laddr.ip for rank in ranks_of(router.sized[2]) for each in rank.net_connections()}
    assert addresses <= {"127.0.0.1", "::1"}


@pytest.mark.parametrize(("lender", "borrower"), [(2, 1), (1, 2)])
@shares_the_cluster
def test_unequal_sizes_lend_over_cuda_ipc(router, lender, borrower):
    prefiller, decoder = use_only(router, prefill=lender, decode=borrower)
    rng = random.Random(lender)
    with router.measuring() as work:
        for answer in [router.ask(rng.choices(range(VOCAB), k=length), 20) for length in LENGTHS]:
            assert router.oracle.agrees(answer.prompt, answer.result())
    assert (work[prefiller][0], work[decoder][0]) == (sum(LENGTHS) - len(LENGTHS), len(LENGTHS))
    assert router.nodes()[decoder]["paths"] == {prefiller: "cuda_ipc"}
    assert pdctl("doctor", f"--url={router.url}", "--tokens=256").returncode == 0


@shares_the_cluster
def test_two_ranks_score_a_prompt_as_one_does_and_go_on_from_the_token_that_the_rules_chose(router):
    tokens, rules = random.Random(3).choices(range(VOCAB), k=400), {"logit_bias": {"7": 100}}
    use_only(router, mixed=1)
    logprobs, _ = scored(router, tokens, **rules)
    use_only(router, mixed=2)
    assert scored(router, tokens, **rules) == (pytest.approx(logprobs, abs=BF16_TOLERANCE), [7] * 12)


@shares_the_cluster
def test_a_killed_rank_ends_its_node_and_the_stream_resumes(router):
    use_only(router, mixed=2)
    node, answer = router.sized[2], router.ask([5, 6, 7], 1500, Sampling(1.0, seed=1)).started(5)
    ranks = ranks_of(node)
    ranks[1].send_signal(signal.SIGKILL)
    router.set_role(router.sized[1].id, "mixed")
    assert node.popen.wait(60) == 1 and "rank 1 of the engine was killed" in node.log
    assert not any(rank.is_running() for rank in ranks)
    assert router.oracle.agrees(answer.prompt, answer.result(), answer.sampling)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_whole_experts_on_two_ranks_give_the_text_of_one(tmp_path, layout):
    model = write_tiny(tmp_path / "model", "ernie4_5_moe")
    # A near tie between experts can flip in 16 bits, and moves a tiny model's logits far. So a few may differ.
    flags = [*FLAGS, f"--device={layout[0]}", "--enable-expert-parallel"]
    with serving(tmp_path, model, {2: flags}, timeout_s=1200) as router:
        oracle, rng = Oracle(model, CUDA), random.Random(0)
        answers = [router.ask(rng.choices(range(VOCAB), k=length), 30) for length in LENGTHS]
        gaps = [gap for answer in answers for gap in oracle.shortfalls(answer.prompt, answer.result())]
        assert sum(gap > BF16_TOLERANCE for gap in gaps) <= len(gaps) // 20, sorted(gaps)[-20:]


@pytest.mark.gpu
def test_real_weights_as_three_ranks_agree_on_a_pool_from_their_memory_profiles(tmp_path):
    flags = [*FLAGS, "--tensor-parallel-size=3", "--device=0,0,0", "--gpu-memory-utilization=0.1"]
    with up(tmp_path, smollm2_slice(), *flags, command="serve", timeout_s=1200) as router:
        run_and_check(router, Oracle(smollm2_slice(), CUDA), SLICE_VOCAB, LENGTHS)
