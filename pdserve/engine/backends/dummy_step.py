"""Steps that a backend runs before any request, to compile what they need and to show the memory that they take."""

import numpy as np

from pdserve.common.arithmetic import ceil_div
from pdserve.common.sampling import Sampling
from pdserve.engine.backends.step_output import ADJUSTMENT, LogitsEdit, LogitsEdits
from pdserve.engine.step import ScheduledSequence, Scoring, Step


def dummy_step(lengths: list[int], block_size: int) -> tuple[Step, LogitsEdits]:
    """Prompts of these lengths, all in block 0, that ask for everything."""
    step = []
    for number, length in enumerate(lengths):
        item = ScheduledSequence(number, 0, [0] * length, [0] * ceil_div(length, block_size), Sampling(logprobs=1))
        item.scoring = Scoring(item.tokens[1:], 1) if length > 1 else None
        step.append(item)
    return step, dict.fromkeys(range(len(step)), LogitsEdit(np.empty(0, ADJUSTMENT)))
