"""Plants faults and delays in real processes, so that the product needs no hooks for them.

Python imports this file at start-up when its folder is on PYTHONPATH, and SABOTAGE names the faults. Each fault is a
function that takes a `patch(owner, name, value)`, so a test can also plant it in its own process.
"""

import json
import os
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

CRASH_TOKENS = [250, 251, 252]
BLOCK_SIZE = 16
SLOW_TOKEN_S = 0.004
PACED_STEP_S = 0.06

FAULTS = {}  # by name: the function, and the words of which its process has one on its command line
_ENGINE = ("pdserve.engine",)
_NODE = ("node", "pdserve.node")
_ROUTER = ("router", "up")


def _planted_in(command_words):
    def register(fault):
        FAULTS[fault.__name__] = (fault, command_words)
        return fault

    return register


def _delay_paddle_steps(patch, duration_s_of):
    from pdserve.engine.backends.paddle.backend import PaddleBackend

    forward = PaddleBackend.forward
    sample = PaddleBackend.sample
    waiter = ThreadPoolExecutor(1)
    due_at = 0.0

    def forward_and_note_time(self, step):
        nonlocal due_at
        due_at = time.monotonic() + duration_s_of(step)
        forward(self, step)

    def result_at(moment, result):
        time.sleep(max(0.0, moment - time.monotonic()))
        return result.result()

    patch(PaddleBackend, "forward", forward_and_note_time)
    patch(PaddleBackend, "sample", lambda self, edits: waiter.submit(result_at, due_at, sample(self, edits)))


@_planted_in(_ENGINE)
def slow(patch):
    """Each of Paddle's steps takes time in proportion to its tokens, as with a large model."""
    _delay_paddle_steps(patch, lambda step: SLOW_TOKEN_S * (1 + sum(len(item.tokens) for item in step)))


@_planted_in(_ENGINE)
def paced(patch):
    """Each of Paddle's steps takes the same long time, which leaves the cores to the nodes that are starting."""
    _delay_paddle_steps(patch, lambda step: PACED_STEP_S)


@_planted_in(_ENGINE)
def crash(patch):
    """A simulated engine dies of a segmentation fault in any step that computes CRASH_TOKENS."""
    from pdserve.engine.backends.sim import SimBackend

    forward = SimBackend.forward

    def forward_or_crash(self, step):
        if any(item.tokens[:3] == CRASH_TOKENS for item in step):
            os.kill(os.getpid(), signal.SIGSEGV)
        forward(self, step)

    patch(SimBackend, "forward", forward_or_crash)


@_planted_in(_ENGINE)
def revoke(patch):
    """The lender takes each loan back as it announces the last blocks, and word of that is slower than the read."""
    from pdserve.engine.scheduler.lifecycle import SequenceLifecycle
    from pdserve.engine.scheduler.sequence import State

    advanced = SequenceLifecycle.advanced

    def advance_and_revoke(self, sequence):
        advanced(self, sequence)
        if sequence.state is State.LENT:
            self.end(sequence)

    patch(SequenceLifecycle, "advanced", advance_and_revoke)


@_planted_in(_ENGINE)
def foreign(patch):
    """The lender computes other tokens than it was asked for."""
    from pdserve.engine.scheduler.lifecycle import SequenceLifecycle

    submit = SequenceLifecycle.submit

    def submit_other_tokens(self, request):
        request.prompt.tokens.reverse()
        submit(self, request)

    patch(SequenceLifecycle, "submit", submit_other_tokens)


@_planted_in(_ENGINE)
def swapped(patch):
    """In one of twenty steps with two decodes, they read each other's state, or a page of each other's window."""
    from itertools import count

    from pdserve.engine.backends.paddle.backend import PaddleBackend

    forward = PaddleBackend.forward
    chances = count(1)

    def swap_and_forward(self, step):
        width = self.capacity.shape.window_blocks
        decodes = [item for item in step if len(item.tokens) == 1 and item.start >= BLOCK_SIZE]
        if len(decodes) >= 2 and next(chances) % 20 == 0:
            one, other = decodes[:2]
            one.state_in, other.state_in = other.state_in, one.state_in
            # The tables are the scheduler's own lists, so they are copied. The pages are the last full ones.
            tables = [list(item.window_blocks) for item in (one, other)]
            ends = [item.start // BLOCK_SIZE * width for item in (one, other)]
            pages = [slice(end - width, end) for end in ends]
            tables[0][pages[0]], tables[1][pages[1]] = tables[1][pages[1]], tables[0][pages[0]]
            one.window_blocks, other.window_blocks = tables
        forward(self, step)

    patch(PaddleBackend, "forward", swap_and_forward)


@_planted_in(_ENGINE)
def free_drafts(patch):
    """The engine checks drafts whatever they cost, so that no test depends on timing."""
    from pdserve.engine.speculation.draft_time import DraftTime

    patch(DraftTime, "added_s", lambda *arguments, **keywords: 0.0)


@_planted_in(_ENGINE)
def watched(patch):
    """Each sample is followed by a draft, however bad those were. Their logits go to the file DRAFT_LOG."""
    from pdserve.engine.backends.paddle import proposer

    propose = proposer.PaddleProposer.propose
    scores = proposer.scores
    current = threading.local()  # Engines that share a process each run their steps in a thread.

    def score_and_keep(logits, sampling, position):
        current.drawn.append((position, logits.tolist()))
        return scores(logits, sampling, position)

    def propose_and_log(self, step, *arguments):
        for item in step:
            item.propose = max(item.propose, 1 if item.sampling else 0)
        current.drawn = []
        drafts = propose(self, step, *arguments)
        with Path(os.environ["DRAFT_LOG"]).open("ab", buffering=0) as log:
            log.write(json.dumps(current.drawn).encode() + b"\n")
        return drafts

    patch(proposer, "scores", score_and_keep)
    patch(proposer.PaddleProposer, "propose", propose_and_log)


@_planted_in(_NODE)
def trusting(patch):
    """The borrower uses what it has read without the lender's confirmation."""
    from pdserve.decode_node.borrower import Borrower

    async def take_on_trust(*arguments, **keywords):
        return 0

    patch(Borrower, "_confirm", take_on_trust)


@_planted_in(_ROUTER)
def hasty(patch):
    """Autoscale removes nodes after seconds, not minutes."""
    from pdserve.router.scaling import autoscaler
    from pdserve.router.scaling.planner import Planner, Timings

    timings = Timings(calm_memory_s=2.0, calm_wait_s=1.0, shrink_wait_s=3.0, max_burst_memory_s=3.0)
    patch(autoscaler, "Planner", partial(Planner, timings=timings))


@_planted_in(_ROUTER)
def patient(patch):
    """A router on a busy machine does not take its own delay for that of Redis."""
    from pdserve.router.accounts import redis

    patch(redis, "PATIENCE_S", 1.5)


def _replace_existing(owner, name, value):
    getattr(owner, name)  # Setting a name that the product no longer has would change nothing, in silence.
    setattr(owner, name, value)


def _plant_named_faults():
    try:
        for name in filter(None, os.environ.get("SABOTAGE", "").split(",")):
            fault, command_words = FAULTS[name]
            if any(word in sys.orig_argv for word in command_words):
                fault(_replace_existing)
    except Exception:
        # After an error in this file, Python would print one line and run the program without the fault.
        traceback.print_exc()
        os._exit(1)


if __name__ == "sitecustomize":
    _plant_named_faults()
