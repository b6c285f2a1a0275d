"""Installs the released commit and this checkout, and upgrades a cluster from one to the other under traffic.

    python -m tests.released.rolling_upgrade

The cluster has a router, a prefill node and a decode node, with etcd and a tiny seeded model on the CPU. The clients
stand in for a load balancer: they send each new request to the router that is in service. Old streams finish on the
old members. Every answer must be whole, and must be the text that an undisturbed backend gives.
"""

import contextlib
import random
import signal
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pdserve.common.sampling import Sampling
from tests.released.installed import RELEASED_COMMIT, ROOT, check_out, install
from tests.support.client import Answer, wait_until
from tests.support.etcd import Etcd
from tests.support.oracle import Oracle
from tests.support.rules import write_byte_model

CLIENTS = 4
ANSWER_TOKENS = 300


class Traffic:
    def __init__(self, url):
        self.url = url
        self.answers = []  # with the URL that each was sent to
        self.stopping = threading.Event()

    def run_client(self, number):
        rng = random.Random(number)
        while not self.stopping.is_set():
            url = self.url
            sampling = Sampling(temperature=0.8, seed=rng.getrandbits(32))
            answer = Answer(url, rng.choices(range(5, 256), k=60), ANSWER_TOKENS, sampling)
            self.answers.append((url, answer))
            answer.join()

    def sent_to(self, url):
        return [answer for target, answer in self.answers if target == url]

    def wait_for_answers_from(self, url):
        wait_until(lambda: sum(answer.ended for answer in self.sent_to(url)) >= CLIENTS, 300, f"answers from {url}")


def start_members(stack, pdctl, model, etcd):
    cluster = [f"--etcd={etcd.endpoint}", "--cluster-token=upgrade"]
    node = ["node", f"--model={model}", "--backend=paddle", "--num-gpu-blocks-override=256", *cluster]
    nodes = [stack.enter_context(pdctl.running(*node, f"--role={role}")) for role in ("prefill", "decode")]
    router = stack.enter_context(pdctl.running("router", "--port=0", "--remote-prefill-min-tokens=0", *cluster))
    for server in nodes:
        router.expect(server.expect(r"(node-\w+): serving as")[1])
    router.wait_until_healthy()
    return router, nodes


def stop(server):
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(120) == 0, server.log.read_text()


def upgrade(folder):
    old = install(check_out(RELEASED_COMMIT, folder / "source"), folder / "old")
    new = install(ROOT, folder / "new")
    model = write_byte_model(folder / "model")
    with contextlib.ExitStack() as stack:
        etcd = stack.enter_context(Etcd(folder / "etcd"))
        old_router, old_nodes = start_members(stack, old, model, etcd)
        traffic = Traffic(old_router.url)
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(traffic.run_client, number) for number in range(CLIENTS)]
            try:
                traffic.wait_for_answers_from(old_router.url)
                new_router, _ = start_members(stack, new, model, etcd)

                # One more stream is surely under way on the old members when they are told to stop.
                spanning = Answer(old_router.url, list(range(5, 65)), 900).started()
                traffic.answers.append((old_router.url, spanning))
                traffic.url = new_router.url
                wait_until(lambda: all(answer.tokens for answer in traffic.sent_to(old_router.url)))
                num_open = sum(not answer.ended for answer in traffic.sent_to(old_router.url))
                for server in (old_router, *old_nodes):
                    stop(server)
                traffic.wait_for_answers_from(new_router.url)
            finally:
                traffic.stopping.set()
        for client in clients:
            client.result()

    assert num_open, "no stream was open when the old router was told to stop"
    oracle = Oracle(model)
    for _, answer in traffic.answers:
        assert len(answer.result()) == answer.max_tokens
        assert oracle.agrees(answer.prompt, answer.tokens, answer.sampling)
    num_old = len(traffic.sent_to(old_router.url))
    print(
        f"No stream was cut. {num_old} ran on {RELEASED_COMMIT}, of which {num_open} were open when its router was "
        f"told to stop, and {len(traffic.answers) - num_old} ran on this checkout."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        upgrade(Path(scratch))
