"""Real clusters for tests and benchmarks: `pdctl up`, or routers and nodes started one by one against etcd."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from pdserve.cli.client.admin import Admin
from pdserve.common.runtime.local_token import find_routers
from tests.support.client import Answer, wait_until
from tests.support.etcd import Etcd
from tests.support.processes import start_child

ROOT = Path(__file__).resolve().parents[2]
PDCTL = [sys.executable, "-m", "pdserve.cli"]
# Small enough that prompts take several steps, with freed blocks full of NaN so that any use of one shows.
TINY_FLAGS = [
    "--backend=paddle",
    "--max-num-batched-tokens=64",
    "--num-gpu-blocks-override=1024",
    "--poison-freed-blocks",
]


def pdctl(*arguments, **env):
    command = [*PDCTL, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, env=os.environ | env, check=False)


def sabotage_env(faults):
    """The variables that plant faults from tests/support/sabotage in a process and its children. Commas part them."""
    paths = [str(ROOT / "tests/support/sabotage"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"SABOTAGE": faults, "PYTHONPATH": os.pathsep.join(paths)}


class Process:
    """One pdctl command that keeps running. `sabotage` names faults from tests/support/sabotage to plant in it."""

    def __init__(self, folder, arguments, *, sabotage="", prefix=(), env=None):
        self._log = Path(folder) / f"{arguments[0]}-{time.monotonic_ns()}.log"
        env = os.environ | (env or {})
        if sabotage:
            env |= sabotage_env(sabotage)
        with self._log.open("wb") as log:
            self.popen = start_child([*prefix, *PDCTL, *arguments], stdout=log, stderr=log, env=env)

    @property
    def log(self):
        return self._log.read_text()

    def expect(self, pattern, timeout_s=120):
        def came():
            return re.search(pattern, self.log) or self.popen.poll() is not None

        wait_until(came, timeout_s, pattern, pause_s=0.04)  # Most waits are for a start, which needs the cores.
        found = re.search(pattern, self.log)
        assert found, f"{pattern!r} never came:\n{self.log}"
        return found

    @property
    def id(self):
        return self.expect(r"(node-\w+): serving as")[1]

    @property
    def engine(self):
        (engine,) = psutil.Process(self.popen.pid).children()
        return engine

    def signal_all(self, number):
        with contextlib.suppress(psutil.NoSuchProcess):
            parent = psutil.Process(self.popen.pid)
            for process in [parent, *parent.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)

    @contextlib.contextmanager
    def frozen(self):
        self.signal_all(signal.SIGSTOP)
        try:
            yield
        finally:
            self.signal_all(signal.SIGCONT)

    def kill(self):
        if self.popen.poll() is None:
            self.signal_all(signal.SIGKILL)
        self.popen.wait()


class Endpoint:
    """What a client and an operator can do with a router."""

    def __init__(self, url):
        self.url = url
        self.admin = wait_until(lambda: self._try_admin(url), what="the router's admin token")

    def ask(self, prompt, max_tokens=8, sampling=None, **fields):
        return Answer(self.url, prompt, max_tokens, sampling, **fields)

    def nodes(self):
        return {node["id"]: node for node in self.admin.call("status")["nodes"]}

    def node(self, role):
        return next(node for node in self.nodes().values() if node["role"] == role and node["state"] == "ready")

    def count(self, name):
        return self.admin.call("status")["router"][name]

    def set_role(self, node_id, role):
        self.admin.call("role", {"node": node_id, "role": role})

    def drain(self, node_id):
        self.admin.call("drain", {"node": node_id})

    def wait_for_state(self, node_id, state="ready"):
        wait_until(lambda: self.nodes().get(node_id, {}).get("state") == state, what=f"{node_id} to be {state}")

    def settled(self):
        """The nodes, once no block is in use and their reports have caught up."""

        def idle():
            before = self.nodes()
            time.sleep(0.15)
            nodes = self.nodes()
            live = [node for node in nodes.values() if node["state"] != "unreachable"]
            busy = any(node["kv_blocks_in_use"] or node["running"] or node["waiting"] for node in live)
            return nodes == before and not busy and nodes

        return wait_until(idle, 40, "every block to be released")

    @contextlib.contextmanager
    def measuring(self):
        """Yields a dict that ends up with (prompt tokens computed, KV bytes received) by each node meanwhile."""
        before, work = self.settled(), {}
        yield work
        for name, node in self.settled().items():
            work[name] = tuple(node[key] - before[name][key] for key in ("prompt_tokens_computed", "kv_bytes_received"))

    @staticmethod
    def _try_admin(url):
        return any(router.url == url for router in find_routers()) and Admin(url)


@contextlib.contextmanager
def up(folder, *flags, command="up", timeout_s=120, **options):
    process = Process(folder, [command, "--port=0", *flags], **options)
    try:
        endpoint = Endpoint(process.expect(r"ready at (\S+)\. Try", timeout_s)[1])
        endpoint.process = process
        yield endpoint
    except BaseException:
        print(process.log[-6000:])
        raise
    finally:
        process.kill()


class Cluster:
    def __init__(self, folder, etcd, model, shared_flags=("--cluster-token=shared",), node_flags=TINY_FLAGS):
        self.folder = folder
        self.etcd = etcd
        self.model = model
        self._node_flags = node_flags
        self.processes = []
        self._shared = [f"--etcd={etcd.endpoint}", *shared_flags]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()

    def router(self, *flags, **options):
        process = self._start(["router", "--port=0", *self._shared, *flags], **options)
        endpoint = Endpoint(process.expect(r"listening on (\S+)")[1])
        endpoint.process = process
        return endpoint

    def node(self, role, *flags, **options):
        """Returns at once, so that several can start side by side."""
        return self._start(
            ["node", f"--role={role}", f"--model={self.model}", *self._node_flags, *self._shared, *flags], **options
        )

    def serve(self, *nodes, flags=("--remote-prefill-min-tokens=0",), **options):
        """Starts a router, and waits until it has the nodes."""
        router = self.router(*flags, **options)
        for node in nodes:
            router.wait_for_state(node.id)
        return router

    def _start(self, arguments, **options):
        self.processes.append(Process(self.folder, arguments, **options))
        return self.processes[-1]


@contextlib.contextmanager
def checked_cluster(folder, model, node_flags=TINY_FLAGS):
    """A cluster with an etcd of its own. A traceback in any of its logs fails the test."""
    with Etcd(folder) as etcd, Cluster(folder, etcd, model, node_flags=node_flags) as cluster:
        yield cluster
        for process in cluster.processes:
            print(process.log[-3000:])
        assert not [process for process in cluster.processes if re.search("^Traceback", process.log, re.MULTILINE)]
