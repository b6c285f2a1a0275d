"""The kernels that finish a step agree with the NumPy form. TRITON_INTERPRET=1 runs them on a CPU."""

import os
import struct

import numpy as np
import pytest

from pdserve.common.arithmetic import ceil_div
from pdserve.common.sampling import MIN_LOGPROB, Sampling
from pdserve.engine.backends.sampling import noise_key, scores
from pdserve.engine.backends.step_output import ADJUSTMENT, LogitsEdit, apply_edit, logprobs_of

pytestmark = pytest.mark.gpu
DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda"
VOCABS = [1001, 9000 if DEVICE == "cpu" else 151936]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def draw(torch):
    dtype = torch.float16 if DEVICE == "cpu" else torch.bfloat16
    return lambda *shape: (torch.randn(shape, device=DEVICE) * 3).to(dtype)


def random_edit(rng, vocab, adjusted, allowed_share=None):
    adjustments = np.zeros(adjusted, ADJUSTMENT)
    adjustments["token"] = rng.permutation(vocab)[:adjusted]
    for name, low in (("bias", -5), ("repetition", 0.5), ("penalty", -2)):
        adjustments[name] = rng.uniform(low, 3, adjusted)
    if allowed_share is None:
        return LogitsEdit(adjustments)
    bits = rng.random(ceil_div(vocab, 32) * 32) < allowed_share
    bits[vocab - 1] = True
    return LogitsEdit(adjustments, np.packbits(bits, bitorder="little").view(np.uint32))


@pytest.mark.parametrize("vocab", VOCABS)
def test_edits_give_the_logits_of_the_numpy_form(draw, vocab):
    from pdserve.engine.backends.cuda.edits import apply_edits

    rng = np.random.default_rng(0)
    logits = draw(7, vocab)
    kinds = {0: (0, None), 2: (vocab, None), 3: (0, 0.5), 5: (700, 0.5), 6: (1, 0.0)}
    edits = {row: random_edit(rng, vocab, *kind) for row, kind in kinds.items()}
    before = logits.float().cpu().numpy()
    rows, edited = apply_edits(logits, edits)
    assert rows.tolist() == list(edits)
    expected = [apply_edit(before[row], edit) for row, edit in edits.items()]
    np.testing.assert_allclose(edited.cpu().numpy(), expected, rtol=1e-5, atol=1e-5)
    assert (logits.float().cpu().numpy() == before).all()


@pytest.mark.parametrize("vocab", VOCABS)
@pytest.mark.parametrize("allowed_share", [None, 0.5, 0.003])
def test_the_draw_from_edited_logits_is_that_of_the_numpy_form(torch, draw, vocab, allowed_share):
    from pdserve.engine.backends.cuda.edits import apply_edits
    from pdserve.engine.backends.cuda.sampler import PARAMETER_FORMAT, sample

    kinds = [(0, 0, 1, 0), (5, 0, 1, 0.4), (9, 0, 1, 1), (5, 40, 0.8, 0.5), (5, 900, 1, 0), (1e-4, 0, 1, 0.1)]
    samplings = [Sampling(*kind[:3], seed=seed, min_p=kind[3]) for kind in kinds for seed in range(2)]
    logits = draw(len(samplings), vocab)
    logits[1::2] -= 20
    if allowed_share:
        rng = np.random.default_rng(1)
        _, logits = apply_edits(logits, {row: random_edit(rng, vocab, 99, allowed_share) for row in range(len(logits))})
    rows = [(s.temperature and 1 / s.temperature, s.top_p, s.top_k, s.min_p, noise_key(s.seed, 7)) for s in samplings]
    packed = bytearray(b"".join(struct.pack(PARAMETER_FORMAT, *row) for row in rows))
    out = torch.full([len(rows)], -1, dtype=torch.int32, device=DEVICE)
    sample(logits, torch.frombuffer(packed, dtype=torch.int32).to(DEVICE), out)
    for row, sampling, token in zip(logits.float().cpu().numpy(), samplings, out.tolist(), strict=True):
        scored = scores(row, sampling, 7)
        assert scored.max() - scored[token] < 1e-3, sampling


def score_on_device(torch, logits, tokens, tops):
    from pdserve.engine.backends.cuda.logprobs import read_scores, score

    vectors = (torch.tensor(values, dtype=torch.int32, device=DEVICE) for values in (tokens, tops))
    return read_scores(score(logits, *vectors).cpu(), tops)


@pytest.mark.parametrize("vocab", VOCABS)
def test_logprobs_are_those_of_the_numpy_form_ties_included(torch, draw, vocab):
    logits = draw(6, vocab)
    tokens = [0, vocab - 1, 5, 6, 7, 8]
    tops = [0, 1, -1, 20, 20, 5]
    logits[4] = logits[4].round()
    logits[5, 8] = -np.inf
    asked = [row for row in zip(logits.float().cpu().numpy(), tokens, tops, strict=True) if row[2] >= 0]
    for actual, row in zip(score_on_device(torch, logits, tokens, tops), asked, strict=True):
        expected = logprobs_of(*row)
        assert (actual.rank, actual.top_tokens) == (expected.rank, expected.top_tokens)
        assert [actual.logprob, *actual.top_logprobs] == pytest.approx(
            [expected.logprob, *expected.top_logprobs], abs=1e-4
        )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_logprobs_are_finite_and_of_valid_tokens_whatever_the_logits(torch, draw):
    logits = draw(3, 1001)
    logits[0] = np.nan
    logits[1, 5] = np.inf
    logits[2] = -np.inf
    for each in score_on_device(torch, logits, [1, 2, 3], [3, 3, 3]):
        assert all(MIN_LOGPROB <= value <= 0 for value in [each.logprob, *each.top_logprobs])
        assert all(0 <= token < 1001 for token in each.top_tokens)
