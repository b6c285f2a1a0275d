"""Seeded chaos: real processes and real etcd under traffic, with faults aimed at each state of a request.

    python -m tests.cluster.chaos [--faults 100] [--streams 1000] [--seed 0] [--together]

It fails unless every stream has the same text as undisturbed, every state was hit, and no block stays in use.
The seed fixes the requests and the faults' order; when each lands is up to the machine.
`--together` turns on drafts, grammars, FP8 KV, two ranks on half of the nodes, and the planner; each has a flag too.
"""

import argparse
import contextlib
import itertools
import os
import random
import re
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from urllib.request import urlopen

import psutil
from llguidance import LLMatcher

from pdcluster.errors import UserError
from pdcluster.sampling import Rules, Sampling
from pdengine.backends.sampling import scores
from pdengine.rules.matcher import Matchers
from router.stream import Phase
from tests.reference.checkpoints import EOS, TINY, VOCAB, write_tiny
from tests.support import network
from tests.support.backends import CPU
from tests.support.client import wait_until
from tests.support.cluster import Cluster, Process
from tests.support.etcd import Etcd
from tests.support.oracle import FP32_TOLERANCE, Oracle
from tests.support.rules import all_logits, edited, guide_for, write_byte_model

CLIENTS = 16
NODE_FLAGS = ["--num-gpu-blocks-override=64", "--max-num-batched-tokens=32", "--swap-space=0.002"]
STATES = [phase.value for phase in Phase]
PLANNER_FLAGS = ["--slo-ttft-ms=2000", "--slo-itl-ms=400", "--min-prefill=1", "--min-decode=1"]
TOGETHER = {
    "speculative_config": '{"method": "ngram"}',
    "kv_cache_dtype": "fp8",
    "tensor_parallel_size": 2,
    "grammars": True,
    "planner": True,
}
PATTERN = r"(item [a-d]{1,3}; ){100}"  # longer than any answer, and with enough that repeats for drafts to be right
# A key or value at the edge between two FP8 numbers is rounded either way, by the batch that it was computed in.
FP8_TOLERANCE = 0.1


class Traffic:
    def __init__(self, router, seed, grammars):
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
            # Some are later turns of a conversation, which reuse KV from wherever it is.
            start = history if len(history) < 250 and rng.random() < 0.4 else []
            prompt = start + rng.choices(range(256), k=rng.randint(1, 200))
            sampling = Sampling(*rng.choice([(0.0, 0, 1.0), (1.0, 0, 1.0), (0.8, 40, 0.9)]), rng.getrandbits(63))
            fields = {"guided_regex": PATTERN} if self._grammars and rng.random() < 0.4 else {}
            answer = self._router.ask(prompt, rng.randint(1, 150), sampling, **fields)
            answer.has_grammar = bool(fields)
            self.answers.append(answer)
            if rng.random() < 0.1:
                time.sleep(rng.random() * 0.4)
                answer.disconnect()
            history = prompt + answer.join().tokens


@dataclass
class Slot:
    """A place for a node: on the hub, where nodes share memory, or on a host of its own, reached over TCP."""

    role: str
    host: network.Host | None
    flags: list[str]
    process: Process | None = None


class Chaos:
    def __init__(self, cluster, hub, hosts, options):
        self.hits = Counter()  # (fault, state)
        self.faults = Counter()
        self._cluster, self._hub, self._rng = cluster, hub, random.Random(options.seed)
        self.drafts, self._planner = Counter(), options.planner  # right ones, by node
        flags = [f"--kv-cache-dtype={options.kv_cache_dtype}"]
        flags += [f"--speculative-config={options.speculative_config}"] * bool(options.speculative_config)
        sizes = [options.tensor_parallel_size, 1, 1, options.tensor_parallel_size]  # so that every pair of sizes lends
        self._slots = [
            Slot(role, host, [*flags, f"--tensor-parallel-size={size}"])
            for host, role, size in zip(hosts, ["prefill", "decode"] * 2, sizes, strict=True)
        ]
        for slot in self._slots:
            self._start(slot)
        flags = ["--remote-prefill-min-tokens=16", *PLANNER_FLAGS * options.planner]
        self.router = cluster.serve(*(slot.process for slot in self._slots), flags=flags)

    def plan(self):
        """Endless (fault, state) pairs. Seven faults and five states, so each meets each in 35."""
        faults = [self.kill, self.freeze, self.switch, self.kill_engine, self.cut, self.drain, self.restart_etcd]
        if not any(slot.host for slot in self._slots):
            faults[faults.index(self.cut)] = self.freeze
        self._rng.shuffle(faults)
        return zip(itertools.cycle(faults), itertools.cycle(STATES))

    def strike(self, fault, state):
        slot, streams = self._aim(state, [slot for slot in self._slots if slot.host or fault != self.cut])
        self.faults[fault.__name__] += 1
        self.hits.update((fault.__name__, name) for name in STATES if streams[name])
        self._count_drafts()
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
        self._admin(self.router.set_role, slot, self._rng.choice(sorted({"prefill", "decode", "mixed"} - {slot.role})))
        slot.process.signal_all(signal.SIGCONT)
        time.sleep(0.5)

    def drain(self, slot):
        self._admin(self.router.drain, slot)
        slot.process.signal_all(signal.SIGCONT)
        self.router.wait_for_state(slot.process.id, "drained")

    def restart_etcd(self, slot):
        self._cluster.etcd.kill()
        slot.process.signal_all(signal.SIGCONT)
        if self._rng.random() < 0.5:
            self._cluster.etcd.wipe()
        time.sleep(1)
        self._cluster.etcd.start()

    def _aim(self, state, slots):
        """Returns a node with a stream in `state`. It is frozen, so that the count is exact when the fault lands."""
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            slot = self._rng.choice(slots)
            if state == "migrating" and slot.role == "decode":
                self._admin(self.router.drain, slot)
            if state == "migrating" or self._streams(slot)[state]:
                slot.process.signal_all(signal.SIGSTOP)
                time.sleep(0.02)  # for what it had sent to arrive
                if (streams := self._streams(slot))[state]:
                    return slot, streams
                self._heal()
            time.sleep(0.01)
        raise AssertionError(f"no stream came to be {state}")

    def _streams(self, slot):
        return self.router.nodes()[slot.process.id]["streams"]

    def _heal(self):
        for slot in self._slots:
            if slot.process.popen.poll() is None:
                slot.process.signal_all(signal.SIGCONT)
            else:
                self._start(slot)
        for slot in self._slots:
            self._admin(self.router.set_role, slot, slot.role)
            self.router.wait_for_state(slot.process.id)
        if self._planner:  # A role that was set by hand is out of its reach until then.
            self._admin(lambda _: self.router.admin.call("scale", {"counts": ""}) and None, self._slots[0])

    def _count_drafts(self):
        with urlopen(f"{self.router.url}/metrics") as page:
            text = page.read().decode()
        for node, count in re.findall(r'^vllm:spec_decode_num_accepted_tokens_total.*node="(.+)"} (.+)', text, re.M):
            self.drafts[node] = int(float(count))

    def _admin(self, call, slot, *arguments):
        """A node that has lost its lease can be given a role only once it has registered again."""

        def accepted():
            with contextlib.suppress(UserError):
                return call(slot.process.id, *arguments) is None

        wait_until(accepted, what="the node to register")

    def _start(self, slot):
        address, prefix = (slot.host.address, slot.host.prefix) if slot.host else (self._hub, ())
        slot.process = self._cluster.node(slot.role, *NODE_FLAGS, *slot.flags, f"--host={address}", prefix=prefix)


def shortfalls(answer, oracle, matchers):
    if not answer.has_grammar:
        return oracle.shortfalls(answer.prompt, answer.tokens, answer.sampling)
    tokens, gaps = answer.prompt + answer.tokens, []
    guide = guide_for(Rules(grammar=LLMatcher.grammar_from_regex(PATTERN)), answer.prompt, [EOS])
    for position, row in enumerate(all_logits(oracle.backend, tokens[:-1], len(answer.prompt) - 1), len(answer.prompt)):
        scored = scores(edited(row, guide, tokens[:position], matchers), answer.sampling, position)
        gaps.append(float(scored.max() - scored[tokens[position]]))
    return gaps


def report(chaos, answers, model, options):
    oracle = Oracle(model, CPU | {"kv_cache_dtype": options.kv_cache_dtype})
    matchers = Matchers(str(model), VOCAB) if options.grammars else None
    tolerance = FP32_TOLERANCE if options.kv_cache_dtype == "auto" else FP8_TOLERANCE
    finished = [answer for answer in answers if not answer.disconnected]
    failed = [answer for answer in finished if answer.error or len(answer.tokens) != answer.max_tokens]
    gaps = [gap for a in answers if a.tokens for gap in shortfalls(a, oracle, matchers)]
    wrong, flipped = sum(gap > tolerance for gap in gaps), sum(0 < gap <= tolerance for gap in gaps)
    in_use = sum(node["kv_blocks_in_use"] for node in chaos.router.settled().values() if node["state"] == "ready")
    by_state = {state: sum(chaos.hits[fault, state] for fault in chaos.faults) for state in STATES}

    print(f"{'fault':14}{'count':>6}" + "".join(f"{state:>14}" for state in STATES))
    for fault, count in sorted(chaos.faults.items()):
        print(f"{fault:14}{count:6}" + "".join(f"{chaos.hits[fault, state]:14}" for state in STATES))
    print(f"{'all':14}{chaos.faults.total():6}" + "".join(f"{count:14}" for count in by_state.values()))
    print(f"{len(finished)} streams, {len(failed)} failed; {len(answers) - len(finished)} more left by their clients")
    print(f"{len(gaps)} tokens, {wrong} wrong, {flipped} near ties flipped")
    print(
        f"{chaos.router.count('resumed')} resumes, {chaos.router.count('migrated')} migrations, {in_use} blocks in use"
    )
    if options.speculative_config:
        print(f"at least {chaos.drafts.total()} drafts were right")
    if options.planner:
        print(f"{sum(event['kind'] == 'plan' for event in chaos.router.admin.call('events')['events'])} recent plans")
    for answer in failed[:5]:
        print(f"failed after {len(answer.tokens)} of {answer.max_tokens} tokens: {answer.error}")
    return not (failed or wrong or in_use) and all(by_state.values())


def run(options, folder):
    hub, hosts = "127.0.0.1", [None] * 4
    if not options.no_namespaces:
        network.make_hub()
        hub, hosts = network.HUB, [None, None, network.Host(0), network.Host(1)]
    model = (write_byte_model if options.grammars else write_tiny)(folder / "model", options.family)
    with Etcd(folder, host=hub) as etcd, Cluster(folder, etcd, model) as cluster:
        chaos = Chaos(cluster, hub, hosts, options)
        traffic = Traffic(chaos.router, options.seed, options.grammars)
        for fault, state in chaos.plan():
            if chaos.faults.total() >= options.faults and len(traffic.answers) * 0.85 >= options.streams:
                break
            print(f"{chaos.faults.total() + 1}: {fault.__name__} at {state}", file=sys.stderr, flush=True)
            chaos.strike(fault, state)
        traffic.stop()
        passed = report(chaos, traffic.answers, model, options)
        crashes = [process.log for process in cluster.processes if re.search("^Traceback", process.log, re.MULTILINE)]
        print(*(log[-3000:] for log in crashes[:3]), sep="\n", end="")
        return passed and not crashes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("faults", 100), ("streams", 1000), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--family", choices=TINY, default="llama", help="of the tiny model")
    parser.add_argument("--speculative-config")
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--tensor-parallel-size", type=int, default=1, help="of one prefill and one decode node")
    parser.add_argument("--grammars", action="store_true", help="give two requests in five a grammar")
    parser.add_argument("--planner", action="store_true", help="set an SLO, so that the planner moves roles")
    parser.add_argument("--together", action="store_true", help="all five of these")
    parser.add_argument("--logs", type=Path, help="an empty folder to keep the logs in")
    parser.add_argument("--no-namespaces", action="store_true", help="stay on loopback, and cut no link")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    if parser.parse_args().together:
        parser.set_defaults(**TOGETHER)
    options = parser.parse_args()
    if not options.no_namespaces and not options.isolated:
        os.execvp(network.ISOLATE[0], [*network.ISOLATE, *sys.orig_argv, "--isolated"])
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not run(options, options.logs or Path(folder)))


if __name__ == "__main__":
    main()
