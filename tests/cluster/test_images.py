"""Images through real prefill and decode nodes: who encodes them, what is reused, and what survives a failure."""

import pytest

from pdserve.common.sampling import Sampling
from tests.cluster.sized import serving, use_only
from tests.cluster.test_gpu import BF16_TOLERANCE
from tests.reference.checkpoints import write_tiny_multimodal
from tests.reference.media import image_file
from tests.support.backends import CPU, CUDA
from tests.support.oracle import FP32_TOLERANCE, Oracle
from tests.support.pictures import Chats

pytestmark = pytest.mark.timeout(1500)

OPENING = "t20 " * 30
QUESTION = "t30 t31 t32"


@pytest.mark.parametrize(
    "where",
    [pytest.param(CPU, id="paddle", marks=pytest.mark.slow), pytest.param(CUDA, id="cuda", marks=pytest.mark.gpu)],
)
def test_the_node_that_prefills_encodes_each_image_once_and_another_does_after_a_failure(tmp_path, where):
    model = write_tiny_multimodal(tmp_path / "model", "qwen3_vl")
    oracle = Oracle(model, where, FP32_TOLERANCE if where == CPU else BF16_TOLERANCE)
    chats = Chats(model)
    cat = image_file(1, height=64, width=64)
    dog = image_file(2, height=64, width=64)
    flags = [f"--backend={where['backend']}", "--num-gpu-blocks-override=256", "--max-num-batched-tokens=48"]
    flags += ["--poison-freed-blocks", "--max-num-seqs=16"]
    two_ranks = [*flags, "--device=0,0"] if where == CUDA else flags

    def check(answer):
        assert oracle.agrees(answer.prompt, answer.result(), answer.sampling, answer.media)
        return answer.tokens

    with serving(tmp_path, model, {1: flags, 2: two_ranks}, timeout_s=1200) as router:
        prefiller, decoder = use_only(router, prefill=2, decode=1)

        def encoded():
            nodes = router.settled()
            return nodes[prefiller]["media_items_encoded"], nodes[decoder]["media_items_encoded"]

        answers = [check(chats.ask(router.url, [OPENING, image, QUESTION], 12)) for image in (cat, dog)]
        assert answers[0] != answers[1]
        assert encoded() == (2, 0)
        # After another opening no KV can be reused, but the embeddings can.
        check(chats.ask(router.url, ["t21", dog, "t22", cat, QUESTION], 12))
        assert encoded() == (2, 0)

        use_only(router, mixed=2)
        answer = chats.ask(router.url, ["t23", cat, QUESTION], 600, Sampling(1.0, seed=3)).started(5)
        router.set_role(decoder, "mixed")
        router.sized[2].kill()
        check(answer)
        assert router.count("resumed") == 1
        assert router.settled()[decoder]["media_items_encoded"] == 1
