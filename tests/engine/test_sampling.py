import numpy as np
import pytest

from pdserve.common.sampling import Sampling
from pdserve.engine.backends.sampling import gumbel_noise, scores
from tests.support.oracle import shortfall

LOGITS = np.log(np.array([0.4, 0.25, 0.2, 0.1, 0.05], np.float32))


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (0.0, 0, 1.0, [1, 0, 0, 0, 0]),
        (1e-4, 0, 1.0, [1, 0, 0, 0, 0]),
        (1.0, 0, 1.0, [40, 25, 20, 10, 5]),
        (0.5, 0, 1.0, [1600, 625, 400, 100, 25]),
        (1.0, 3, 1.0, [40, 25, 20, 0, 0]),
        (1.0, 0, 0.7, [40, 25, 20, 0, 0]),
        (1.0, 3, 0.7, [40, 25, 0, 0, 0]),  # The nucleus is that of the k tokens: 65 of 85 is above 0.7.
        (1.0, 0, 1e-9, [1, 0, 0, 0, 0]),
    ],
)
@pytest.mark.parametrize("vary", ["seed", "position"])
def test_tokens_come_with_their_probabilities(temperature, top_k, top_p, weights, vary):
    draws = [(n, 9) if vary == "seed" else (9, n) for n in range(4000)]
    tokens = [scores(LOGITS, Sampling(temperature, top_k, top_p, seed), position).argmax() for seed, position in draws]
    shares = np.bincount(tokens, minlength=5) / len(draws)
    expected = np.array(weights) / sum(weights)
    assert np.abs(shares - expected).max() < 0.025
    assert not shares[expected == 0].any()


def test_the_noise_is_finite_and_gumbel():
    noise = gumbel_noise(12345 << 20, np.arange(1 << 24, dtype=np.uint32))
    assert np.isfinite(noise).all()
    assert (noise.mean(), noise.var()) == pytest.approx((np.euler_gamma, np.pi**2 / 6), abs=0.01)


def test_the_oracle_forgives_a_tie_at_the_edge_of_top_k_and_nothing_else():
    logits, nudged = np.float32([[2, 1, 0.01, 0, -3], [2, 1, 0, 0.01, -3]])
    flips = 0
    for seed in range(300):
        sampling = Sampling(1.0, top_k=3, seed=seed)
        choice, other = (int(scores(each, sampling, 0).argmax()) for each in (logits, nudged))
        shortfalls = [shortfall(logits, sampling, 0, token) for token in range(5)]
        assert shortfalls[choice] == 0
        assert shortfalls[other] <= 0.0101
        assert shortfalls[4] >= 3
        assert choice > 1 or all(found > 0 for token, found in enumerate(shortfalls) if token != choice)
        flips += choice != other
    assert flips > 10


@pytest.mark.parametrize(("top_p", "forgiven"), [(0.849, True), (0.7, False)])
def test_the_oracle_forgives_a_mass_at_the_edge_of_top_p(top_p, forgiven):
    """The three likeliest have 0.85, so the fourth is cut, but at 0.849 only just."""
    seeds = [seed for seed in range(200) if scores(LOGITS, Sampling(1.0, seed=seed), 0).argmax() == 3]
    shortfalls = [shortfall(LOGITS, Sampling(1.0, top_p=top_p, seed=seed), 0, 3) for seed in seeds]
    assert shortfalls and all(0 < found < 0.01 if forgiven else found > 0.5 for found in shortfalls)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_the_oracle_accepts_no_token_from_logits_with_a_nan(temperature):
    logits = np.array([np.nan, 1, 0], np.float32)
    assert [shortfall(logits, Sampling(temperature), 0, token) for token in range(3)] == [np.inf] * 3
