"""What the chaos test and the soak share: four nodes and a router on real etcd, their options, and their requests."""

import argparse
import contextlib
import os
import re
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from urllib.request import urlopen

from pdserve.common.errors import UserError
from pdserve.common.sampling import Sampling
from tests.reference.checkpoints import write_tiny, write_tiny_multimodal
from tests.support import network
from tests.support.backends import blocks_for
from tests.support.client import wait_until
from tests.support.cluster import Cluster, Process
from tests.support.etcd import Etcd
from tests.support.rules import write_byte_model

NODE_FLAGS = ["--max-num-batched-tokens=32", "--swap-space=0.002"]
POOL_TOKENS = 1024
PLANNER_FLAGS = ["--slo-ttft-ms=2000", "--slo-itl-ms=400", "--min-prefill=1", "--min-decode=1"]
TOGETHER = {
    "speculative_config": '{"method": "ngram"}',
    "kv_cache_dtype": "fp8",
    "tensor_parallel_size": 2,
    "grammars": True,
    "planner": True,
}
PATTERN = r"(item [a-d]{1,3}; ){100}"  # longer than any answer, and with enough that repeats for drafts to be right
_COMPILE_S = 1200


@dataclass
class Slot:
    """A place for a node: on the hub, where nodes share memory, or on a host of its own, reached over TCP."""

    role: str
    host: network.Host | None
    flags: list[str]
    process: Process | None = None


class Fleet:
    def __init__(self, cluster, hub, hosts, options):
        self.cluster, self._hub, self._planner = cluster, hub, options.planner
        self.drafts = Counter()  # right ones, by node
        sizes = [options.tensor_parallel_size, 1, 1, options.tensor_parallel_size]  # so that every pair of sizes lends
        self.slots = [
            Slot(role, host, _node_flags(options, size, cluster.model))
            for host, role, size in zip(hosts, ["prefill", "decode"] * 2, sizes, strict=True)
        ]
        for slot in self.slots:
            self.start(slot)
        if options.backend == "cuda":
            for slot in self.slots:
                slot.process.expect("serving as", _COMPILE_S)
        flags = ["--remote-prefill-min-tokens=16", *PLANNER_FLAGS * options.planner]
        self.router = cluster.serve(*(slot.process for slot in self.slots), flags=flags)

    def start(self, slot):
        address, prefix = (slot.host.address, slot.host.prefix) if slot.host else (self._hub, ())
        slot.process = self.cluster.node(slot.role, *slot.flags, f"--host={address}", prefix=prefix)

    def set_role(self, slot, role):
        self._insist("role", {"node": slot.process.id, "role": role})

    def drain(self, slot):
        self._insist("drain", {"node": slot.process.id})

    def restore_roles(self):
        for slot in self.slots:
            self.set_role(slot, slot.role)
            self.router.wait_for_state(slot.process.id)
        if self._planner:  # A role that was set by hand is out of its reach until then.
            self._insist("scale", {"counts": ""})

    def streams(self, slot):
        """How many the node has in each state."""
        return self.router.nodes()[slot.process.id]["streams"]

    def count_drafts(self):
        """A node's count goes with it, so this is called before each fault."""
        with urlopen(f"{self.router.url}/metrics") as page:
            text = page.read().decode()
        for node, count in re.findall(r'^vllm:spec_decode_num_accepted_tokens_total.*node="(.+)"} (.+)', text, re.M):
            self.drafts[node] = int(float(count))

    def blocks_left_in_use(self):
        return sum(node["kv_blocks_in_use"] for node in self.router.settled().values() if node["state"] == "ready")

    def _insist(self, route, body):
        """A node that has lost its lease can be given a role only once it has registered again."""

        def accepted():
            with contextlib.suppress(UserError):
                self.router.admin.call(route, body)
                return True

        wait_until(accepted, what="the node to register")


def _node_flags(options, size, model):
    flags = [*NODE_FLAGS, f"--kv-cache-dtype={options.kv_cache_dtype}", f"--tensor-parallel-size={size}"]
    num_blocks = blocks_for(model, POOL_TOKENS, {"kv_cache_dtype": options.kv_cache_dtype})
    flags.append(f"--num-gpu-blocks-override={num_blocks}")
    if options.speculative_config:
        flags.append(f"--speculative-config={options.speculative_config}")
    if options.backend == "cuda":
        flags += ["--backend=cuda", "--max-num-seqs=16", f"--device={','.join('0' * size)}"]
    return flags


def draw_turn(rng, history):
    """A prompt and its sampling. Some are later turns of a conversation, which reuse KV from wherever it is."""
    start = history if len(history) < 250 and rng.random() < 0.4 else []
    prompt = start + rng.choices(range(256), k=rng.randint(1, 200))
    return prompt, Sampling(*rng.choice([(0.0, 0, 1.0), (1.0, 0, 1.0), (0.8, 40, 0.9)]), rng.getrandbits(63))


def make_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--family", default="llama", help="a tiny model of tests/reference")
    parser.add_argument("--backend", choices=["paddle", "cuda"], default="paddle", help="on cuda, all share GPU 0")
    parser.add_argument("--speculative-config")
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--tensor-parallel-size", type=int, default=1, help="of one prefill and one decode node")
    parser.add_argument("--logs", type=Path, help="an empty folder to keep the logs in")
    parser.add_argument("--no-namespaces", action="store_true", help="stay on loopback, and cut no link")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    parser.set_defaults(images=False)
    return parser


def run(trial, options):
    """Starts a fleet, and exits with success if `trial(fleet, options)` is true and no log has a traceback."""
    hub, hosts = "127.0.0.1", [None] * 4
    if not options.no_namespaces:
        if not options.isolated:
            os.execvp(network.ISOLATE[0], [*network.ISOLATE, *sys.orig_argv, "--isolated"])
        network.make_hub()
        hub, hosts = network.HUB, [None, None, network.Host(0), network.Host(1)]
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.logs or Path(scratch)
        write = write_tiny_multimodal if options.images else write_byte_model if options.grammars else write_tiny
        model = write(folder / "model", options.family)
        with Etcd(folder, host=hub) as etcd, Cluster(folder, etcd, model) as cluster:
            passed = trial(Fleet(cluster, hub, hosts, options), options)
            crashes = [process.log for process in cluster.processes if re.search("^Traceback", process.log, re.M)]
    print(*(log[-3000:] for log in crashes[:3]), sep="\n", end="")
    sys.exit(not passed or bool(crashes))
