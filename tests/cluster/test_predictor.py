"""Multi-token prediction through real nodes, whose loans must cover the token after each block.

The quick tests of the same behaviour are in tests/engine/test_in_process_predictor.py.
"""

import pytest

from tests.engine.test_in_process_predictor import assert_drafts_are_recorded_ones, assert_drafts_are_undisturbed
from tests.reference.drafts import (
    ANSWER_TOKENS,
    MTP,
    PROMPTS,
    write_predicting,
    write_predicting_paddle,
)

pytestmark = pytest.mark.slow

FLAG = f"--speculative-config={MTP}"


@pytest.mark.parametrize(("name", "experts"), [("glm4_moe", ["--enable-expert-parallel"]), ("ernie4_5_moe", [])])
def test_drafts_match_transformers_after_loans_and_prefix_hits(cluster, tmp_path, name, experts):
    folder, log = tmp_path / "model", tmp_path / "drafts"
    cluster.model = write_predicting(folder, name) if name == "glm4_moe" else write_predicting_paddle(folder)
    lender, watching = cluster.node("prefill", FLAG), {"sabotage": "watched", "env": {"DRAFT_LOG": str(log)}}
    decoder = cluster.node("decode", FLAG, "--tensor-parallel-size=2", *experts, **watching)
    router = cluster.serve(lender, decoder)

    def check(case):
        """Returns the prompt tokens that the lender and the decoder computed."""
        log.write_text("")
        with router.measuring() as work:
            answer = router.ask(PROMPTS[case], ANSWER_TOKENS).result()
        assert_drafts_are_recorded_ones(log, name, case, answer)
        return work[lender.id][0], work[decoder.id][0]

    assert check("long") == (99, 1)
    assert sum(check("long")) == 4
    # Three blocks have the same tokens as before, but the third's last entry was made with another token after it.
    assert sum(check("fork")) == 51 - 32
    assert sum(check("edge")) == 31 - 16


def test_a_migrated_stream_drafts_as_an_undisturbed_backend_does(cluster, tmp_path, prompt, monkeypatch):
    cluster.model, log = write_predicting(tmp_path / "model", "glm4_moe"), tmp_path / "drafts"
    old = cluster.node("mixed", FLAG, sabotage="slow")
    new = cluster.node("mixed", FLAG, sabotage="watched", env={"DRAFT_LOG": str(log)})
    router = cluster.serve(old, new)
    router.drain(new.id)
    router.wait_for_state(new.id, "drained")
    answer = router.ask(prompt(40), 120).started(5)
    log.write_text("")
    with old.frozen():
        router.set_role(new.id, "mixed")
        router.drain(old.id)
    text = answer.prompt + answer.result()
    assert router.settled()[new.id]["kv_bytes_received"]
    assert_drafts_are_undisturbed(log, cluster.model, text, monkeypatch)
