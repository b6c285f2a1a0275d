"""Slows an engine's steps, so that streams last through a drain and leave the cores to the pods that start."""

import sys
import time

STEP_S = 0.06

if "pdserve.engine" in sys.orig_argv:
    from pdserve.engine.backends.paddle.backend import PaddleBackend

    _run = PaddleBackend._run

    def _run_slowly(self, step):
        time.sleep(STEP_S)
        return _run(self, step)

    PaddleBackend._run = _run_slowly
