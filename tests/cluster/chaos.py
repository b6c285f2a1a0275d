"""Seeded chaos: real processes and real etcd under traffic, with faults aimed at each state of a request.

    python -m tests.cluster.chaos [--faults 100] [--streams 1000] [--seed 0]

It fails unless every stream has the same text as undisturbed, every state was hit, and no block stays in use.
The seed fixes the requests and the faults' order; when each lands is up to the machine.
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

from pdcluster.errors import UserError
from pdcluster.sampling import Sampling
from router.stream import Phase
from tests.reference.checkpoints import write_tiny
from tests.support import network
from tests.support.client import wait_until
from tests.support.cluster import Cluster, Process
from tests.support.etcd import Etcd
from tests.support.oracle import FP32_TOLERANCE, Oracle

CLIENTS = 16
NODE_FLAGS = ["--num-gpu-blocks-override=64", "--max-num-batched-tokens=32", "--swap-space=0.002"]
STATES = [phase.value for phase in Phase]


class Traffic:
    def __init__(self, router, seed):
        self.answers, self._router = [], router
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
            answer = self._router.ask(prompt, rng.randint(1, 150), sampling)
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
    process: Process | None = None


class Chaos:
    def __init__(self, cluster, hub, hosts, seed):
        self.hits = Counter()  # (fault, state)
        self.faults = Counter()
        self._cluster, self._hub, self._rng = cluster, hub, random.Random(seed)
        self._slots = [Slot(role, host) for host, role in zip(hosts, ["prefill", "decode"] * 2, strict=True)]
        for slot in self._slots:
            self._start(slot)
        self.router = cluster.serve(*(slot.process for slot in self._slots), flags=["--remote-prefill-min-tokens=16"])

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
        fault(slot)
        self._heal()

    def kill(self, slot):
        slot.process.kill()

    def kill_engine(self, slot):
        slot.process.engine.kill()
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

    def _admin(self, call, slot, *arguments):
        """A node that has lost its lease can be given a role only once it has registered again."""

        def accepted():
            with contextlib.suppress(UserError):
                return call(slot.process.id, *arguments) is None

        wait_until(accepted, what="the node to register")

    def _start(self, slot):
        address, prefix = (slot.host.address, slot.host.prefix) if slot.host else (self._hub, ())
        slot.process = self._cluster.node(slot.role, *NODE_FLAGS, f"--host={address}", prefix=prefix)


def report(chaos, answers, oracle):
    finished = [answer for answer in answers if not answer.disconnected]
    failed = [answer for answer in finished if answer.error or len(answer.tokens) != answer.max_tokens]
    gaps = [gap for a in answers if a.tokens for gap in oracle.shortfalls(a.prompt, a.tokens, a.sampling)]
    wrong, flipped = sum(gap > FP32_TOLERANCE for gap in gaps), sum(0 < gap <= FP32_TOLERANCE for gap in gaps)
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
    for answer in failed[:5]:
        print(f"failed after {len(answer.tokens)} of {answer.max_tokens} tokens: {answer.error}")
    return not (failed or wrong or in_use) and all(by_state.values())


def run(options, folder):
    hub, hosts = "127.0.0.1", [None] * 4
    if not options.no_namespaces:
        network.make_hub()
        hub, hosts = network.HUB, [None, None, network.Host(0), network.Host(1)]
    model = write_tiny(folder / "model")
    with Etcd(folder, host=hub) as etcd, Cluster(folder, etcd, model) as cluster:
        chaos = Chaos(cluster, hub, hosts, options.seed)
        traffic = Traffic(chaos.router, options.seed)
        for fault, state in chaos.plan():
            if chaos.faults.total() >= options.faults and len(traffic.answers) * 0.85 >= options.streams:
                break
            print(f"{chaos.faults.total() + 1}: {fault.__name__} at {state}", file=sys.stderr, flush=True)
            chaos.strike(fault, state)
        traffic.stop()
        passed = report(chaos, traffic.answers, Oracle(model))
        crashes = [process.log for process in cluster.processes if re.search("^Traceback", process.log, re.MULTILINE)]
        print(*(log[-3000:] for log in crashes[:3]), sep="\n", end="")
        return passed and not crashes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("faults", 100), ("streams", 1000), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--logs", type=Path, help="an empty folder to keep the logs in")
    parser.add_argument("--no-namespaces", action="store_true", help="stay on loopback, and cut no link")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.no_namespaces and not options.isolated:
        os.execvp(network.ISOLATE[0], [*network.ISOLATE, *sys.orig_argv, "--isolated"])
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not run(options, options.logs or Path(folder)))


if __name__ == "__main__":
    main()
