"""Has an engine check drafts whatever they cost, so that no test depends on timing. Python imports this at start-up."""

import sys
import time

if "pdserve.engine" in sys.orig_argv:
    from pdserve.engine.engine import Engine
    from pdserve.engine.scheduler.drafting import DraftingScheduler

    DraftingScheduler._time_s = lambda self, step_s, extra: step_s
    _launch = Engine._launch

    def _launch_late(self, step):
        time.sleep(0.005)  # so that a stream lasts long enough to be moved
        _launch(self, step)

    Engine._launch = _launch_late
