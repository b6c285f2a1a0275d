"""Multi-token prediction through a prefill and a decode node."""

import json

import numpy as np
import pytest

from pdserve.common.sampling import Sampling
from pdserve.engine.step import ScheduledSequence
from tests.cluster.test_drafting import EAGER, total
from tests.engine.test_sharding import distance
from tests.reference.drafts import (
    ANSWER_TOKENS,
    MTP,
    PROMPTS,
    RECORD,
    write_predictable,
    write_predicting,
    write_predicting_paddle,
)
from tests.support.backends import open_backend
from tests.support.cluster import TINY_FLAGS, up
from tests.support.oracle import Oracle

REFERENCE = np.load(RECORD)
FLAG = f"--speculative-config={MTP}"


def logged_runs(log):
    """The positions and the logits of each step's drafts."""
    return [tuple(zip(*run, strict=True)) for run in map(json.loads, log.read_text().splitlines()) if run]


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
        assert answer == REFERENCE[f"{name}.{case}.answer"].tolist()
        runs = logged_runs(log)
        assert runs
        for positions, logits in runs:
            expected = REFERENCE[f"{name}.{case}"][positions[0] - len(PROMPTS[case]) - 1, : len(logits)]
            assert distance(logits, expected) < 1e-4
        return work[lender.id][0], work[decoder.id][0]

    assert check("long") == (99, 1)
    assert sum(check("long")) == 4
    # Three blocks have the same tokens as before, but the third's last entry was made with another token after it.
    assert sum(check("fork")) == 51 - 32
    assert sum(check("edge")) == 31 - 16


def test_a_migrated_stream_drafts_as_an_undisturbed_backend_does(cluster, tmp_path, prompt, monkeypatch):
    from pdserve.engine.backends.paddle import drafter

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

    backend, expected, runs = open_backend(cluster.model, speculative_config=MTP), [], logged_runs(log)
    monkeypatch.setattr(drafter, "scores", lambda logits, *_: (expected.append(logits), logits)[1])
    for (position, *_), (logits, *_) in (runs[0], runs[-1]):
        blocks = list(range(-(-(position - 1) // 16)))
        backend.launch([ScheduledSequence(0, 0, text[: position - 1], blocks, Sampling(), propose=1)]).result()
        assert distance(logits, expected[-1]) < 1e-4


def test_right_drafts_are_accepted_and_the_text_stays_the_same(tmp_path, prompt):
    model = write_predictable(tmp_path / "model")
    flags = [f"--model={model}", *TINY_FLAGS, "--remote-prefill-min-tokens=0", FLAG]
    with up(tmp_path, *flags, env=EAGER) as router:
        with router.measuring() as work:
            answers = [router.ask(prompt(70), 30, sampling) for sampling in (Sampling(), Sampling(0.8, seed=3)) * 2]
            assert all(answer.result() for answer in answers)
        assert work[router.node("decode")["id"]][0] == len(answers)
        checked, accepted = (total(router, f"spec_decode_num_{kind}_tokens") for kind in ("draft", "accepted"))
        print(f"{accepted:.0f} of {checked:.0f} drafts were right")
        assert checked / 3 < accepted < checked
    oracle = Oracle(model)
    assert all(oracle.agrees(answer.prompt, answer.tokens, answer.sampling) for answer in answers)
