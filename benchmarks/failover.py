"""How long role switches and failovers take under load, on real processes with etcd and a tiny seeded model.

    python -m benchmarks.failover [--unpaced]

Steps are slowed to 60 ms, as if a device ran them. Unpaced, the tiny model's tokens take every core that there is.
"""

import argparse
import random
import signal
import statistics
import tempfile
import time
from pathlib import Path

from tests.reference.checkpoints import write_tiny
from tests.support.client import Answer, wait_until
from tests.support.cluster import TINY_FLAGS, Cluster, Endpoint, Process, pdctl, sabotage_env, up
from tests.support.etcd import Etcd

STREAMS = 16
PACED = sabotage_env("paced")


def start_node(cluster: Cluster, env: dict[str, str]) -> Process:
    return cluster.node("decode", "--num-gpu-blocks-override=8192", env=env)


def start_load(router: Endpoint) -> list[Answer]:
    answers = [router.ask(random.choices(range(256), k=100), 3900) for _ in range(STREAMS)]
    return [answer.started(5) for answer in answers]


def end_load(router: Endpoint, answers: list[Answer]) -> None:
    assert not any(answer.ended for answer in answers)
    for answer in answers:
        answer.disconnect()
    router.settled()


def show(name: str, durations_s: list[float]) -> None:
    median_ms = statistics.median(durations_s) * 1000
    max_ms = max(durations_s) * 1000
    print(f"{name:58}median {median_ms:7.1f} ms, max {max_ms:7.1f} ms, of {len(durations_s)}")


def switch_roles(router: Endpoint, node_id: str) -> None:
    """The clock stops when a new request has been placed. What the node then does for it shows the new role."""
    durations: dict[str, list[float]] = {"prefill": [], "decode": []}
    for role in ["prefill", "decode"] * 10:
        answers = start_load(router)
        time.sleep(0.3)  # Until the reports catch up, they still show the load's prompts as a backlog.
        before = router.nodes()[node_id]
        began = time.monotonic()
        router.set_role(node_id, role)
        probe = router.ask(random.choices(range(256), k=33), 3900)
        while probe.status is None:  # The headers go out as soon as the request is placed.
            time.sleep(0.0002)
        durations[role].append(time.monotonic() - began)
        probe.started(20)
        after = router.nodes()[node_id]
        assert after["prompt_tokens_computed"] - before["prompt_tokens_computed"] >= 32
        assert after["streams"]["decoding"] == (role == "decode")
        end_load(router, [*answers, probe])
    for role, measured in durations.items():
        show(f"switch to {role}, until a request is placed under it", measured)


def fail_over(router: Endpoint, victim: Process, fault: signal.Signals) -> tuple[float, float]:
    """Returns the seconds until the victim's streams are sent on, and the longest pause that a client sees."""
    answers = start_load(router)
    before = router.count("resumed")
    began = time.monotonic()
    victim.signal_all(fault)
    wait_until(lambda: router.count("resumed") > before)
    sent_on_s = time.monotonic() - began
    pause_s = max(answer.started(len(answer.tokens) + 2).longest_gap_s(since=began) for answer in answers)
    victim.kill()
    end_load(router, answers)
    return sent_on_s, pause_s


def rescale(folder: Path) -> None:
    with up(folder, f"--model={write_tiny(folder / 'local')}", *TINY_FLAGS) as router:
        durations = []
        for counts in ["prefill=1 decode=2", "prefill=2 decode=1"] * 5:
            began = time.monotonic()
            assert pdctl("scale", *counts.split(), f"--url={router.url}").returncode == 0
            durations.append(time.monotonic() - began)
        show("`pdctl scale` across three local nodes, start to exit", durations[1:])


def measure(cluster: Cluster, env: dict[str, str]) -> None:
    steady = start_node(cluster, env)
    switching = start_node(cluster, env)
    router = cluster.serve(steady, switching)
    switch_roles(router, switching.id)
    switching.kill()
    for fault in (signal.SIGKILL, signal.SIGSTOP):
        results = []
        for _ in range(5):
            victim = start_node(cluster, env)
            router.wait_for_state(victim.id)
            results.append(fail_over(router, victim, fault))
        show(f"{fault.name}, until its streams are sent on", [sent_on_s for sent_on_s, _ in results])
        show(f"{fault.name}, the longest pause that a client sees", [pause_s for _, pause_s in results])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unpaced", action="store_true")
    env = {} if parser.parse_args().unpaced else PACED
    with (
        tempfile.TemporaryDirectory() as name,
        Etcd(Path(name)) as etcd,
        Cluster(Path(name), etcd, write_tiny(Path(name) / "model")) as started,
    ):
        measure(started, env)
    with tempfile.TemporaryDirectory() as name:
        rescale(Path(name))


if __name__ == "__main__":
    main()
