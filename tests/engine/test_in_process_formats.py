"""Loans between engines in this process, with quantized weights, FP8 KV and a checkpoint in Paddle's layout."""

import numpy as np
import pytest

from pdserve.common.sampling import Sampling
from pdserve.engine.quantization.schemes import SCHEMES
from tests.engine.test_backends import item
from tests.engine.test_in_process_rules import prompt
from tests.reference.checkpoints import write_tiny, write_tiny_paddle
from tests.support.backends import CPU, open_backend
from tests.support.engines import Engines
from tests.support.oracle import Oracle
from tests.support.quantized import copy_checkpoint

PROMPT = np.random.RandomState(2).randint(4, 250, 40).tolist()
FP8_BLOCK_BYTES = 2 * 2 * 2 * 16 * 64  # one for each value
# A sum's rounding can tip a value into the next E4M3, which moves a logit a little. A wrong block costs several units.
FP8_TOLERANCE = 0.1


def logprobs_after_prompt(backend, tokens):
    """The steps are those of a lender and a borrower, so even inputs that a scheme rounds are rounded alike."""
    blocks = list(range(4))
    text = [*PROMPT, *tokens]
    backend.logits([item(text, 0, len(PROMPT) - 1, blocks)])
    rows = np.concatenate([backend.logits([item(text, end - 1, end, blocks)]) for end in range(len(PROMPT), len(text))])
    return rows[range(len(tokens)), tokens] - np.log(np.exp(rows).sum(1))


def assert_logprobs_are_of_the_scheme(served, tokens, model, scheme):
    """A scheme of None stands for a checkpoint that is quantized already."""
    assert np.abs(served - logprobs_after_prompt(open_backend(model, quantization=scheme), tokens)).max() < 1e-3
    if scheme:
        assert np.abs(served - logprobs_after_prompt(open_backend(model), tokens)).max() > 1e-3


@pytest.mark.parametrize("scheme", [*SCHEMES, None], ids=lambda scheme: scheme or "gptq")
def test_a_quantized_model_is_served_through_a_loan(tmp_path, scheme):
    model = write_tiny(tmp_path, "ernie4_5_moe") if scheme else copy_checkpoint(tmp_path, "gptq-act-order")
    engines = Engines(model, count=2, quantization=scheme)
    answer = engines.ask(PROMPT, 8, Sampling(logprobs=0), node=1, prefiller=0)
    tokens = answer.result()
    assert answer.borrowed == len(PROMPT) - 1
    assert_logprobs_are_of_the_scheme([found.logprob for found in answer.logprobs], tokens, model, scheme)


def test_fp8_kv_takes_a_byte_for_each_value_and_survives_a_loan_and_the_host_tier(tiny_model):
    engines = Engines(tiny_model, count=2, kv_cache_dtype="fp8", num_gpu_blocks_override=24, swap_space=0.01)
    engines.add()
    lender, borrower, plain = (node.ready for node in engines.nodes)
    assert [ready.kv_block_bytes for ready in (lender, borrower, plain)] == [FP8_BLOCK_BYTES] * 2 + [
        4 * FP8_BLOCK_BYTES
    ]
    assert lender.fingerprint == borrower.fingerprint != plain.fingerprint

    oracle = Oracle(tiny_model, CPU | {"kv_cache_dtype": "fp8"}, FP8_TOLERANCE)
    first = engines.ask(prompt("fp8", 150), node=1, prefiller=0)
    assert oracle.agrees(first.prompt, first.result())
    assert first.borrowed == 149

    for seed in range(2):  # These push the first prompt out of the borrower's pool.
        engines.ask(prompt(seed, 380), 1, node=1).result()
    again = engines.ask(first.prompt, node=1)
    assert oracle.agrees(again.prompt, again.result())
    assert again.cached == 144


def test_a_folder_in_paddle_s_layout_answers_as_its_twin_in_the_usual_layout_does(tmp_path):
    engines = Engines(write_tiny_paddle(tmp_path / "paddle", "ernie4_5_moe"), count=2)
    answer = engines.ask(PROMPT, node=1, prefiller=0)
    assert Oracle(write_tiny(tmp_path / "usual", "ernie4_5_moe")).agrees(PROMPT, answer.result())
    assert answer.borrowed == len(PROMPT) - 1
