"""Each backend finishes a step with the edits and logprobs that belong to each of its sequences."""

from pathlib import Path

import numpy as np
import pytest

from pdserve.common.arithmetic import ceil_div
from pdserve.common.sampling import Sampling
from pdserve.engine.backends.step_output import ADJUSTMENT, LogitsEdit, logprobs_of
from pdserve.engine.step import ScheduledSequence, Scoring
from tests.reference.checkpoints import POSITIONS, reference_prompt
from tests.support.backends import CPU, EVERYWHERE, open_backend

REFERENCE = Path(__file__).parents[1] / "reference" / "logits.npz"


@pytest.fixture(scope="module", params=EVERYWHERE)
def backend(request, tiny_model):
    opened = open_backend(tiny_model, request.param)
    opened.tolerance = 1e-3 if request.param == CPU else 0.25
    return opened


def prompt_item(number, tokens, sampling=None, top=None):
    first = 20 * number
    item = ScheduledSequence(number, 0, tokens, list(range(first, first + ceil_div(len(tokens), 16))), sampling)
    item.scoring = None if top is None else Scoring(tokens[1:], top)
    return item


def run(backend, step, edits=None):
    backend.forward(step)
    return backend.sample(edits or {}).result()


def test_edits_and_logprobs_go_to_the_samples_that_ask(backend):
    step = [prompt_item(n, [9 + n], Sampling(logprobs=top)) for n, top in enumerate([None, 3, 0])]
    logits = backend.logits(step)
    only_77 = np.packbits(np.arange(256) == 77, bitorder="little").view(np.uint32)
    edits = {0: LogitsEdit(np.array([(200, 100, 1, 0)], ADJUSTMENT)), 2: LogitsEdit(np.empty(0, ADJUSTMENT), only_77)}
    output = run(backend, step, edits)
    assert output.tokens == [200, logits[1].argmax(), 77]
    assert list(output.logprobs) == [1, 2]
    for number, top in ((1, 3), (2, 0)):
        actual = output.logprobs[number]
        expected = logprobs_of(logits[number], output.tokens[number], top)
        assert (actual.rank, actual.top_tokens) == (expected.rank, expected.top_tokens)
        assert actual.logprob == pytest.approx(expected.logprob, abs=1e-3)


@pytest.mark.parametrize("length", [3, 300])
@pytest.mark.parametrize("sampling", [None, Sampling(logprobs=1)])
def test_prompt_logprobs_are_those_of_one_token_at_a_time(backend, length, sampling):
    long, short, plain = (np.random.default_rng(n).integers(256, size=n).tolist() for n in (length, 7, 5))
    step = [prompt_item(0, long, sampling, 2), prompt_item(1, plain, sampling), prompt_item(2, short, None, 0)]
    output = run(backend, step)
    assert len(output.tokens) == len(output.logprobs) == (2 if sampling else 0)
    assert {n: len(rows) for n, rows in output.prompt_logprobs.items()} == {0: length - 1, 2: 6}
    for item in step:
        scored = dict(enumerate(output.prompt_logprobs.get(item.sequence, []), 1))
        tokens = item.tokens + output.tokens[item.sequence :][:1]
        if item.sampling:
            scored[item.end] = output.logprobs[item.sequence]
        for position in list(scored)[::-23]:
            blocks = item.blocks[: ceil_div(position, 16)]
            (row,) = backend.logits([ScheduledSequence(0, position - 1, [tokens[position - 1]], blocks, Sampling())])
            expected = logprobs_of(row, tokens[position], len(scored[position].top_tokens))
            actual = [scored[position].logprob, *scored[position].top_logprobs]
            assert actual == pytest.approx([expected.logprob, *expected.top_logprobs], abs=backend.tolerance)


def test_prompt_logprobs_are_the_log_softmax_of_transformers_logits(backend):
    prompt = reference_prompt(256)
    scored = run(backend, [prompt_item(0, prompt, top=1)]).prompt_logprobs[0]
    for position, logits in zip(POSITIONS, np.load(REFERENCE)["llama"], strict=True):
        if position < len(scored):
            expected = logits - np.logaddexp.reduce(logits)
            actual = [scored[position].logprob, *scored[position].top_logprobs]
            assert actual == pytest.approx([expected[prompt[position + 1]], expected.max()], abs=backend.tolerance)
