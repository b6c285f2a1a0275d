"""Multi-token prediction on engines in this process, through loans, prefix hits and migrations."""

import json

import numpy as np
import pytest

from pdserve.common.arithmetic import ceil_div
from pdserve.common.sampling import Sampling
from pdserve.engine.step import ScheduledSequence
from tests.engine.test_in_process_rules import prompt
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
from tests.support.engines import Engines
from tests.support.oracle import Oracle
from tests.support.sabotage.sitecustomize import watched

REFERENCE = np.load(RECORD)


def logged_runs(log):
    """The positions and the logits of each step's drafts."""
    runs = [tuple(zip(*run, strict=True)) for run in map(json.loads, log.read_text().splitlines()) if run]
    assert runs
    return runs


def assert_drafts_are_recorded_ones(log, name, case, answer):
    assert answer == REFERENCE[f"{name}.{case}.answer"].tolist()
    for positions, logits in logged_runs(log):
        expected = REFERENCE[f"{name}.{case}"][positions[0] - len(PROMPTS[case]) - 1, : len(logits)]
        assert distance(logits, expected) < 1e-4


def assert_drafts_are_undisturbed(log, model, text, monkeypatch):
    """The first drafts in the log and the last must be those of a backend that computes the text in one step."""
    from pdserve.engine.backends.paddle import proposer

    runs = logged_runs(log)
    backend = open_backend(model, speculative_config=MTP)
    expected = []

    def keep_logits(logits, *_):
        expected.append(logits)
        return logits

    monkeypatch.setattr(proposer, "scores", keep_logits)
    for (position, *_), (logits, *_) in [*runs[:2], runs[-1]]:
        blocks = list(range(ceil_div(position - 1, 16)))
        backend.launch([ScheduledSequence(0, 0, text[: position - 1], blocks, Sampling(), propose=1)]).result()
        assert distance(logits, expected[-1]) < 1e-4


@pytest.fixture
def log(tmp_path, monkeypatch):
    """The file to which every engine writes the logits of its drafts."""
    monkeypatch.setenv("DRAFT_LOG", str(tmp_path / "drafts"))
    watched(monkeypatch.setattr)
    return tmp_path / "drafts"


@pytest.mark.parametrize("name", ["glm4_moe", "ernie4_5_moe"])
def test_drafts_match_transformers_after_loans_and_prefix_hits(tmp_path, log, name):
    folder = tmp_path / "model"
    model = write_predicting(folder, name) if name == "glm4_moe" else write_predicting_paddle(folder)
    engines = Engines(model, count=2, speculative_config=MTP)

    def check(case):
        """Returns the prompt tokens that the lender and the borrower computed."""
        log.write_text("")
        before = [node.load.prompt_tokens_computed for node in engines.nodes]
        answer = engines.ask(PROMPTS[case], ANSWER_TOKENS, node=1, prefiller=0).result()
        engines.settle()
        assert_drafts_are_recorded_ones(log, name, case, answer)
        return [node.load.prompt_tokens_computed - count for node, count in zip(engines.nodes, before, strict=True)]

    assert check("long") == [99, 1]
    assert sum(check("long")) == 4
    # Three blocks have the same tokens as before, but the third's last entry was made with another token after it.
    assert sum(check("fork")) == 51 - 32
    assert sum(check("edge")) == 31 - 16


def test_a_migrated_sequence_drafts_as_an_undisturbed_backend_does(tmp_path, log, monkeypatch):
    model = write_predicting(tmp_path / "model", "glm4_moe")
    engines = Engines(model, count=2, speculative_config=MTP)
    answer = engines.ask(prompt("moving", 40), 40).after(5)
    engines.migrate(answer, 1)
    log.write_text("")  # The old engine may still add the drafts of one step.
    text = answer.prompt + answer.result()
    assert answer.node is engines.nodes[1]
    assert answer.borrowed >= 32
    assert_drafts_are_undisturbed(log, model, text, monkeypatch)


def test_right_drafts_are_accepted_and_the_text_stays_the_same(tmp_path):
    model = write_predictable(tmp_path / "model")
    engines = Engines(model, count=2, speculative_config=MTP)
    samplings = [Sampling(), Sampling(0.8, seed=3)] * 2
    answers = [
        engines.ask(prompt(seed, 70), 30, sampling, node=1, prefiller=0) for seed, sampling in enumerate(samplings)
    ]
    oracle = Oracle(model)
    for answer, sampling in zip(answers, samplings, strict=True):
        assert oracle.agrees(answer.prompt, answer.result(), sampling)
    load = engines.nodes[1].load
    assert load.prompt_tokens_computed == len(answers)
    assert load.draft_tokens / 3 < sum(load.accepted_drafts) < load.draft_tokens
