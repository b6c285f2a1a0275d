"""Windows, latents and states move between real nodes of unequal tensor-parallel sizes."""

import random

import pytest

from pdserve.common.sampling import Sampling
from tests.cluster.sized import serving, use_only
from tests.cluster.test_gpu import BF16_TOLERANCE
from tests.reference.checkpoints import with_every_expert, write_tiny
from tests.support.backends import CPU, CUDA, blocks_for
from tests.support.oracle import FP32_TOLERANCE, Oracle

pytestmark = pytest.mark.timeout(1500)

# Each case has a model, the larger size, and the path. The tiny Qwen3.5 has fewer KV heads than four ranks.
ON_THE_CPU = [("gemma3", 2, "shm"), ("deepseek_v3", 2, "ucx"), ("qwen3_5", 4, "tcp")]
ON_A_GPU = [("gpt_oss", 2, "cuda_ipc"), ("deepseek_v3", 2, "cuda_ipc"), ("qwen3_5", 2, "cuda_ipc")]


@pytest.mark.parametrize(
    ("name", "size", "path"),
    [
        *(pytest.param(*case, marks=pytest.mark.slow) for case in ON_THE_CPU),
        *(pytest.param(*case, marks=pytest.mark.gpu) for case in ON_A_GPU),
    ],
)
def test_loans_and_a_migration_between_sizes_give_the_same_text(tmp_path, name, size, path):
    is_on_gpu = path == "cuda_ipc"
    model = write_tiny(tmp_path / "model", name, **(with_every_expert(name) if is_on_gpu else {}))
    oracle = Oracle(model, CUDA, BF16_TOLERANCE) if is_on_gpu else Oracle(model, CPU, FP32_TOLERANCE)
    flags = [f"--num-gpu-blocks-override={blocks_for(model, 4096, {})}", "--poison-freed-blocks"]
    flags += ["--max-num-batched-tokens=128", "--max-num-seqs=16"]
    protocol = "ipc" if path == "shm" else path
    flags.append("--backend=cuda" if is_on_gpu else f"--cache-transfer-protocol={protocol}")
    devices = [f"--device={','.join('0' * size)}"] if is_on_gpu else []
    rng = random.Random(0)

    with serving(tmp_path, model, {1: flags, size: flags + devices}, timeout_s=1200) as router:
        for lender, borrower in ((1, size), (size, 1)):
            prefiller, decoder = use_only(router, prefill=lender, decode=borrower)
            lengths = [70, 97, 300]
            with router.measuring() as work:
                for answer in [router.ask(rng.choices(range(4, 250), k=length), 20) for length in lengths]:
                    assert oracle.agrees(answer.prompt, answer.result())
            assert work[decoder][0] <= 32 * len(lengths)
            assert work[prefiller][0] + work[decoder][0] == sum(lengths)
            assert router.nodes()[decoder]["paths"][prefiller] == path

        use_only(router, mixed=size)
        answer = router.ask(rng.choices(range(4, 250), k=300), 500, Sampling(1.0, seed=1)).started(5)
        target = router.sized[1].id
        before = router.nodes()[target]["prompt_tokens_computed"]
        router.set_role(target, "mixed")
        router.drain(router.sized[size].id)
        assert oracle.agrees(answer.prompt, answer.result(), answer.sampling)
        assert router.count("migrated") == 1
        # A state may come from the checkpoint just before the prompt's end.
        assert router.settled()[target]["prompt_tokens_computed"] - before <= 32
