"""The inputs on which rules are compared with transformers' logits processors."""

import numpy as np

VOCAB = 45
PROMPT_LEN = 6
TOKENS = [7, 40, 7, 12, 5, 6, 9, 5, 6, 7, 44, 5, 6, 6, 20, 9, 5]
STOPS = (2, 33)
BIAS = ((7, 3.5), (20, -100.0), (31, 0.25), (44, -2.0))
BAD_WORDS = ((11,), (5, 6, 8), (6, 32), (6, 0), (9, 5, 6, 43))


def make_logits():
    """A row for each position of the answer."""
    return np.random.RandomState(0).normal(0, 3, (len(TOKENS) - PROMPT_LEN + 1, VOCAB)).astype(np.float32)
