"""Plants faults in a real node's processes, so that the product needs no hooks. Python imports this at start-up."""

import json
import os
import signal
import sys
import time
from pathlib import Path

CRASH_TOKENS = [250, 251, 252]
SLOW_TOKEN_S = 0.004


def crash():
    """The engine dies of a segmentation fault in any step that computes CRASH_TOKENS."""
    from pdserve.engine.backends.paddle.backend import PaddleBackend

    run = PaddleBackend._run

    def run_or_crash(self, step):
        if any(item.tokens[:3] == CRASH_TOKENS for item in step):
            os.kill(os.getpid(), signal.SIGSEGV)
        return run(self, step)

    PaddleBackend._run = run_or_crash


def slow():
    """Each step takes time in proportion to its tokens, as with a large model."""
    from pdserve.engine.backends.paddle.backend import PaddleBackend

    run = PaddleBackend._run

    def run_slowly(self, step):
        time.sleep(SLOW_TOKEN_S * sum(len(item.tokens) for item in step))
        return run(self, step)

    PaddleBackend._run = run_slowly


def revoke():
    """The lender takes each loan back as it announces the last blocks, and word of that is slower than the read."""
    from pdserve.engine.scheduler.lifecycle import SequenceLifecycle
    from pdserve.engine.scheduler.sequence import State

    advanced = SequenceLifecycle.advanced

    def advance_and_revoke(self, sequence):
        advanced(self, sequence)
        if sequence.state is State.LENT:
            self.end(sequence)

    SequenceLifecycle.advanced = advance_and_revoke


def foreign():
    """The lender computes other tokens than it was asked for."""
    from pdserve.engine.scheduler.lifecycle import SequenceLifecycle

    submit = SequenceLifecycle.submit

    def submit_other_tokens(self, order):
        order.tokens.reverse()
        submit(self, order)

    SequenceLifecycle.submit = submit_other_tokens


def watched():
    """Each sample is followed by a draft, however bad those were, and their logits go to the file DRAFT_LOG."""
    from pdserve.engine.backends.paddle import drafter

    follow, scores, drawn = drafter.Drafter.follow, drafter.scores, []

    def score_and_keep(logits, sampling, position):
        drawn.append((position, logits.tolist()))
        return scores(logits, sampling, position)

    def follow_and_log(self, step, *arguments):
        for item in step:
            item.propose = max(item.propose, 1 if item.sampling else 0)
        drawn.clear()
        drafts = follow(self, step, *arguments)
        with Path(os.environ["DRAFT_LOG"]).open("ab", buffering=0) as log:
            log.write(json.dumps(drawn).encode() + b"\n")
        return drafts

    drafter.scores, drafter.Drafter.follow = score_and_keep, follow_and_log


def trusting():
    """The borrower uses what it has read without the lender's confirmation."""
    from pdserve.decode_node.borrower import Borrower

    async def take_on_trust(self, talk, tokens):
        return 0

    Borrower._confirm = take_on_trust


_FAULTS = (crash, slow, revoke, foreign, watched) if "pdserve.engine" in sys.orig_argv else (trusting,)
for _fault in _FAULTS:
    if _fault.__name__ in os.environ.get("SABOTAGE", "").split(","):
        _fault()
