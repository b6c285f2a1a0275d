"""Steps that a backend runs before any request, to compile what they need and to show the memory that they take."""

import numpy as np

from pdserve.common.sampling import Sampling
from pdserve.engine.backends.outcome import ADJUSTMENT, Edit, Edits
from pdserve.engine.step import Item, Scoring, Step


def rehearsal(lengths: list[int], block_size: int) -> tuple[Step, Edits]:
    """Prompts of these lengths, all in block 0, that ask for everything."""
    step = []
    for number, length in enumerate(lengths):
        item = Item(number, 0, [0] * length, [0] * -(-length // block_size), Sampling(logprobs=1))
        item.scoring = Scoring(item.tokens[1:], 1) if length > 1 else None
        step.append(item)
    return step, dict.fromkeys(range(len(step)), Edit(np.empty(0, ADJUSTMENT)))
