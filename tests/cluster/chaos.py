"""Seeded chaos: real processes and real etcd under traffic, with faults aimed at each state of a request.

    python -m tests.cluster.chaos [--faults 100] [--streams 1000] [--seed 0] [--together] [--backend cuda]

It fails unless every stream has the same text as undisturbed, every state was hit, and no block stays in use.
The seed fixes the requests and the faults' order; when each lands is up to the machine.
`--together` turns on drafts, grammars, FP8 KV, two ranks on half of the nodes, and the planner; each has a flag too.
"""

import itertools
import random
import signal
import sys
import threading
import time
from collections import Counter

import psutil
from llguidance import LLMatcher

from pdserve.common.hub.download import ModelFiles
from pdserve.common.sampling import Rules
from pdserve.engine.logits.matcher import Matchers
from pdserve.router.streams.stream import Phase
from tests.cluster.fleet import PATTERN, TOGETHER, draw_turn, make_parser, run
from tests.reference.checkpoints import EOS, VOCAB
from tests.reference.media import image_file
from tests.support.backends import CPU, CUDA
from tests.support.oracle import FP32_TOLERANCE, Oracle, all_logits, shortfall
from tests.support.pictures import Chats
from tests.support.rules import edited, processor_for

CLIENTS = 16
STATES = [phase.value for phase in Phase]
# By backend, for plain and for FP8 KV. A key or value at the edge between two FP8 numbers is rounded either way, by the
# batch that it was computed in. `cuda` computes in BF16, and has the tolerances of test_gpu.py.
TOLERANCES = {"paddle": (FP32_TOLERANCE, 0.1), "cuda": (0.25, 0.5)}


class Traffic:
    def __init__(self, router, seed, grammars, chats=None):
        self._chats = chats
        self.answers, self._router, self._grammars = [], router, grammars
        self._stop = threading.Event()
        self._clients = [threading.Thread(target=self._run, args=[f"{seed}/{n}"], daemon=True) for n in range(CLIENTS)]
        for client in self._clients:
            client.start()

    def stop(self):
        self._stop.set()
        for client in self._clients:
            client.join()

    def _run(self, seed):
        rng, history = random.Random(seed), []
        while not self._stop.is_set():
            prompt, sampling = draw_turn(rng, history)
            fields = {"guided_regex": PATTERN} if self._grammars and rng.random() < 0.4 else {}
            if self._chats and rng.random() < 0.7:
                answer = self._chats.ask(self._router.url, draw_parts(rng), rng.randint(1, 150), sampling)
            else:
                answer = self._router.ask(prompt, rng.randint(1, 150), sampling, **fields)
            answer.has_grammar = bool(fields)
            self.answers.append(answer)
            if rng.random() < 0.1:
                time.sleep(rng.random() * 0.4)
                answer.disconnect()
            history = prompt + answer.join().tokens


def draw_parts(rng):
    """The images are of two sizes and follow a few texts, so that prompts often differ in their pixels alone."""
    parts = []
    for _ in range(rng.randint(1, 3)):
        height, width = rng.choice([(40, 56), (64, 24)])
        parts += [f"t{rng.randint(20, 21)} " * 20, image_file(rng.randrange(12), height=height, width=width)]
    return [*parts, "t30 " * rng.randint(1, 20)]


class Chaos:
    def __init__(self, fleet, seed):
        self.hits = Counter()  # (fault, state)
        self.faults = Counter()
        self._fleet, self._rng = fleet, random.Random(seed)

    def plan(self):
        """Endless (fault, state) pairs. Seven faults and five states, so each meets each in 35."""
        faults = [self.kill, self.freeze, self.switch, self.kill_engine, self.cut, self.drain, self.restart_etcd]
        if not any(slot.host for slot in self._fleet.slots):
            faults[faults.index(self.cut)] = self.freeze
        self._rng.shuffle(faults)
        return zip(itertools.cycle(faults), itertools.cycle(STATES))

    def strike(self, fault, state):
        slot, streams = self._aim(state, [slot for slot in self._fleet.slots if slot.host or fault != self.cut])
        self.faults[fault.__name__] += 1
        self.hits.update((fault.__name__, name) for name in STATES if streams[name])
        self._fleet.count_drafts()
        fault(slot)
        self._heal()

    def kill(self, slot):
        slot.process.kill()

    def kill_engine(self, slot):
        psutil.Process(slot.process.popen.pid).children()[-1].kill()  # of its last rank
        slot.process.signal_all(signal.SIGCONT)
        slot.process.popen.wait()

    def freeze(self, slot):
        time.sleep(self._rng.choice([0.5, 4, 7]))  # within the timeouts, past them, and past the lease too

    def cut(self, slot):
        slot.host.cut()
        slot.process.signal_all(signal.SIGCONT)
        time.sleep(self._rng.choice([0.5, 4, 7]))
        slot.host.mend()

    def switch(self, slot):
        self._fleet.set_role(slot, self._rng.choice(sorted({"prefill", "decode", "mixed"} - {slot.role})))
        slot.process.signal_all(signal.SIGCONT)
        time.sleep(0.5)

    def drain(self, slot):
        self._fleet.drain(slot)
        slot.process.signal_all(signal.SIGCONT)
        self._fleet.router.wait_for_state(slot.process.id, "drained")

    def restart_etcd(self, slot):
        self._fleet.cluster.etcd.kill()
        slot.process.signal_all(signal.SIGCONT)
        if self._rng.random() < 0.5:
            self._fleet.cluster.etcd.wipe()
        time.sleep(1)
        self._fleet.cluster.etcd.start()

    def _aim(self, state, slots):
        """Returns a node with a stream in `state`. It is frozen, so that the count is exact when the fault lands."""
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            slot = self._rng.choice(slots)
            if state == "migrating" and slot.role == "decode":
                self._fleet.drain(slot)
            if state == "migrating" or self._fleet.streams(slot)[state]:
                slot.process.signal_all(signal.SIGSTOP)
                time.sleep(0.02)  # for what it had sent to arrive
                if (streams := self._fleet.streams(slot))[state]:
                    return slot, streams
                self._heal()
            time.sleep(0.01)
        raise AssertionError(f"no stream came to be {state}")

    def _heal(self):
        for slot in self._fleet.slots:
            if slot.process.popen.poll() is None:
                slot.process.signal_all(signal.SIGCONT)
            else:
                self._fleet.start(slot)
        self._fleet.restore_roles()


def shortfalls(answer, oracle, matchers):
    if not answer.has_grammar:
        return oracle.shortfalls(answer.prompt, answer.tokens, answer.sampling, answer.media)
    tokens, gaps = answer.prompt + answer.tokens, []
    guide = processor_for(Rules(grammar=LLMatcher.grammar_from_regex(PATTERN)), answer.prompt, [EOS])
    for position, row in enumerate(all_logits(oracle.backend, tokens[:-1], len(answer.prompt) - 1), len(answer.prompt)):
        logits = edited(row, guide, tokens[:position], matchers)
        gaps.append(shortfall(logits, answer.sampling, position, tokens[position]))
    return gaps


def report(chaos, fleet, answers, options):
    model, where = fleet.cluster.model, CUDA if options.backend == "cuda" else CPU
    oracle = Oracle(model, where | {"kv_cache_dtype": options.kv_cache_dtype})
    matchers = Matchers(ModelFiles(model, ""), VOCAB) if options.grammars else None
    tolerance = TOLERANCES[options.backend][options.kv_cache_dtype != "auto"]
    finished = [answer for answer in answers if not answer.disconnected]
    failed = [answer for answer in finished if answer.error or len(answer.tokens) != answer.max_tokens]
    gaps = [gap for a in answers if a.tokens for gap in shortfalls(a, oracle, matchers)]
    wrong, flipped = sum(gap > tolerance for gap in gaps), sum(0 < gap <= tolerance for gap in gaps)
    in_use = fleet.blocks_left_in_use()
    by_state = {state: sum(chaos.hits[fault, state] for fault in chaos.faults) for state in STATES}

    print(f"{'fault':14}{'count':>6}" + "".join(f"{state:>14}" for state in STATES))
    for fault, count in sorted(chaos.faults.items()):
        print(f"{fault:14}{count:6}" + "".join(f"{chaos.hits[fault, state]:14}" for state in STATES))
    print(f"{'all':14}{chaos.faults.total():6}" + "".join(f"{count:14}" for count in by_state.values()))
    print(f"{len(finished)} streams, {len(failed)} failed; {len(answers) - len(finished)} more left by their clients")
    print(f"{len(gaps)} tokens, {wrong} wrong, {flipped} near ties flipped")
    print(f"largest shortfalls: {', '.join(f'{gap:.3g}' for gap in sorted(gaps)[:-4:-1])}; {tolerance} is allowed")
    print(
        f"{fleet.router.count('resumed')} resumes, {fleet.router.count('migrated')} migrations, {in_use} blocks in use"
    )
    if options.speculative_config:
        print(f"at least {fleet.drafts.total()} drafts were right")
    if options.images:
        print(f"{sum(len(answer.media) for answer in answers)} media items were sent")
    if options.planner:
        print(f"{sum(event['kind'] == 'plan' for event in fleet.router.admin.call('events')['events'])} recent plans")
    for answer in failed[:5]:
        print(f"failed after {len(answer.tokens)} of {answer.max_tokens} tokens: {answer.error}")
    return not (failed or wrong or in_use) and all(by_state.values())


def trial(fleet, options):
    chaos = Chaos(fleet, options.seed)
    chats = Chats(fleet.cluster.model) if options.images else None
    traffic = Traffic(fleet.router, options.seed, options.grammars, chats)
    for fault, state in chaos.plan():
        if chaos.faults.total() >= options.faults and len(traffic.answers) * 0.85 >= options.streams:
            break
        print(f"{chaos.faults.total() + 1}: {fault.__name__} at {state}", file=sys.stderr, flush=True)
        chaos.strike(fault, state)
    traffic.stop()
    return report(chaos, fleet, traffic.answers, options)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--grammars", action="store_true", help="give two requests in five a grammar")
    parser.add_argument("--images", action="store_true", help="give most requests images; for a --family with vision")
    parser.add_argument("--planner", action="store_true", help="set an SLO, so that the planner moves roles")
    parser.add_argument("--together", action="store_true", help="those two, drafts, FP8 KV and two ranks")
    if parser.parse_args().together:
        parser.set_defaults(**TOGETHER)
    options = parser.parse_args()
    if options.images and options.grammars:
        parser.error("the tiny multimodal models have no tokenizer that a grammar can use")
    run(trial, options)


if __name__ == "__main__":
    main()
