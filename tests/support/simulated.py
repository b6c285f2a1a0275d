"""Simulated nodes, for tests in which the values of KV do not matter. They start in a third of Paddle's time."""

from pathlib import Path

from pdserve.common.sampling import Sampling
from pdserve.engine.step import ScheduledSequence
from tests.support.backends import open_backend
from tests.support.cluster import TINY_FLAGS

_FOLDER = Path(__file__).parent
SIM_FLAGS = [*TINY_FLAGS, "--backend=sim", f"--sim-profile={_FOLDER / 'slow_profile.json'}"]
PACED_PROFILE_FLAG = f"--sim-profile={_FOLDER / 'paced_profile.json'}"
SIM_BLOCK_BYTES = 64


class SimOracle:
    """A simulated token follows from its position and the token before it, so any lost or repeated token shows."""

    def __init__(self, folder):
        self._backend = open_backend(folder, {"backend": "sim"})

    def agrees(self, prompt, answer, sampling=None):
        """The sim backend has no use for `sampling`, which is taken so that this can stand in for `Oracle`."""
        tokens = [*prompt, *answer]
        step = [
            ScheduledSequence(0, position, [tokens[position]], [], Sampling())
            for position in range(len(prompt) - 1, len(tokens) - 1)
        ]
        return bool(answer) and self._backend.launch(step).result().tokens == answer
