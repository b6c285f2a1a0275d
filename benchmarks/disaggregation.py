"""What moving KV costs on one GPU, on the Qwen3-8B shape with random weights, through a prefill and a decode node.

python -m benchmarks.disaggregation [--only migrate] [--trace AzureLLMInferenceTrace_conv.csv] [flags of pdctl up]
"""

import argparse
import os
import signal
import statistics
import tempfile
import time

from benchmarks.failover import switch_roles
from benchmarks.shapes import VOCAB, random_prompt, write_shape
from tests.support.client import wait_until
from tests.support.cluster import Endpoint, pdctl, up

REPEATS = 11
SWAP_GIB = 20


def ttft_ms(cluster: Endpoint, prompt: list[int]) -> float:
    time.sleep(0.3)  # The nodes are to be idle.
    answer = cluster.ask(prompt, 1)
    answer.result()
    return answer.ttft_s * 1000


def compare_ttft(cluster: Endpoint) -> None:
    """The two layouts alternate on the same processes: the decode node alone, as a mixed node, is the baseline."""
    prefiller = cluster.node("prefill")["id"]
    decoder = cluster.node("decode")["id"]
    split = []
    mixed = []
    for _ in range(REPEATS + 1):
        cluster.drain(prefiller)
        cluster.set_role(decoder, "mixed")
        mixed.append(ttft_ms(cluster, random_prompt(4096)))
        cluster.set_role(prefiller, "prefill")
        cluster.set_role(decoder, "decode")
        with cluster.measuring() as work:
            split.append(ttft_ms(cluster, random_prompt(4096)))
        assert work[prefiller][0] == 4095, work
    two = statistics.median(split[1:])
    one = statistics.median(mixed[1:])
    print(f"TTFT of 4,096 tokens: {two:.1f} ms through two nodes, {one:.1f} ms on one mixed node ({two - one:+.1f})")
    probes = [
        cluster.admin.call("probe", {"borrower": decoder, "lender": prefiller, "tokens": 4096}) for _ in range(REPEATS)
    ]
    rate = statistics.median(probe["size_bytes"] / probe["duration_s"] / 1e9 for probe in probes)
    print(f"its KV, {probes[0]['size_bytes'] / 1e6:.0f} MB, moves over {probes[0]['path']} at {rate:,.0f} GB/s")


def migrate(cluster: Endpoint) -> None:
    gaps = []
    for _ in range(REPEATS):
        before = cluster.count("migrated")
        source = cluster.node("decode")["id"]
        target = cluster.node("prefill")["id"]
        answer = cluster.ask(random_prompt(8000), 150).started(20)
        began = time.monotonic()
        cluster.set_role(target, "decode")
        cluster.set_role(source, "prefill")
        answer.result()
        assert cluster.count("migrated") == before + 1
        gaps.append(answer.longest_gap_s(since=began) * 1000)
    print(f"longest gap as 8,000 tokens migrate: median {statistics.median(gaps):.1f} ms, most {max(gaps):.1f}")


def decode_while_receiving(cluster: Endpoint) -> None:
    """The lender has the prompts in its cache, so it leaves the card to the borrower."""
    lender = cluster.node("prefill")["id"]
    borrower = cluster.node("decode")["id"]
    prompts = [random_prompt(4097) for _ in range(20)]
    cluster.drain(borrower)
    cluster.set_role(lender, "mixed")
    for answer in [cluster.ask(prompt, 1) for prompt in prompts]:
        answer.result()
    cluster.set_role(borrower, "decode")
    cluster.set_role(lender, "prefill")

    def step_ms(arrivals: list[list[int] | None]) -> float:
        before = len(streams[0].tokens)
        answers = []
        for prompt in arrivals:
            answers += [cluster.ask(prompt, 1)] if prompt else []
            time.sleep(0.1)  # A prefill node on a card of its own makes a prompt's KV in that time.
        assert all(answer.result() for answer in answers) and not streams[0].ended
        times = streams[0].times[before:]
        return (times[-1] - times[0]) / (len(times) - 1) * 1000

    with cluster.measuring() as work:
        streams = [cluster.ask(random_prompt(512), 1500) for _ in range(16)]
        for stream in streams:
            stream.started(8)
        # The streams grow meanwhile, so the quiet time lies on both sides.
        before = step_ms([None] * 10)
        busy = step_ms([*prompts])
        after = step_ms([None] * 10)
        for stream in streams:
            stream.disconnect()
    assert work[lender][0] + work[borrower][0] <= 16 * (512 + len(prompts)), work
    quiet = (before + after) / 2
    received = work[borrower][1] / 1e9
    print(f"step of 16 streams: {busy:.2f} ms receiving {received:.1f} GB, {quiet:.2f} not ({busy / quiet - 1:+.1%})")


def switch_under_load(cluster: Endpoint) -> None:
    switching = cluster.node("prefill")["id"]
    cluster.set_role(switching, "decode")
    switch_roles(cluster, switching)
    cluster.set_role(switching, "prefill")


def hit_host_tier(cluster: Endpoint) -> None:
    prefiller = cluster.node("prefill")
    decoder = cluster.node("decode")
    cluster.drain(prefiller["id"])
    prompts = [random_prompt(4096) for _ in range(REPEATS)]
    cold = [ttft_ms(cluster, prompt) for prompt in prompts]
    # A whole pool of other prompts pushes them out of it.
    for answer in [cluster.ask(random_prompt(4096), 1) for _ in range(decoder["kv_blocks"] // 256 + 1)]:
        answer.result()
    with cluster.measuring() as work:
        warm = [ttft_ms(cluster, prompt) for prompt in prompts]
    assert work[decoder["id"]][0] <= 16 * REPEATS, work
    hit = statistics.median(warm)
    miss = statistics.median(cold)
    print(f"TTFT of 4,096 tokens: {hit:.1f} ms from the host tier, {miss:.1f} ms recomputed ({miss / hit:.1f} times)")
    cluster.set_role(prefiller["id"], "prefill")


def kill_lender(cluster: Endpoint) -> None:
    lender = cluster.node("prefill")
    borrower = cluster.node("decode")["id"]
    answers = [cluster.ask(random_prompt(20_000), 16) for _ in range(3)]
    wait_until(lambda: cluster.nodes()[borrower]["streams"]["transferring"])
    os.kill(lender["pid"], signal.SIGKILL)
    for answer in answers:
        answer.result()

    def successor() -> dict | None:
        ready = [node for node in cluster.nodes().values() if node["state"] == "ready"]
        return next((node for node in ready if node["id"] not in (lender["id"], borrower)), None)

    blocks = wait_until(successor, 120)["kv_blocks"]
    state = cluster.nodes()[borrower]["state"]
    print(f"lender killed in a transfer: borrower {state}; new pool {blocks} blocks, old {lender['kv_blocks']}")


def replay(cluster: Endpoint, trace: str) -> None:
    with cluster.measuring() as work:
        print(
            pdctl("bench", f"--url={cluster.url}", f"--trace={trace}", "--duration=60", f"--vocab-size={VOCAB}").stdout
        )
    for name, node in cluster.nodes().items():
        tokens, received = work[name]
        print(f"{node['role']}: computed {tokens:,} prompt tokens, received {received / 1e9:.1f} GB {node['paths']}")


MEASURES = {
    each.__name__: each
    for each in (compare_ttft, decode_while_receiving, migrate, switch_under_load, hit_host_tier, kill_lender)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", help="also replay its first minute")
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=list(MEASURES))
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        ours = [f"--model={write_shape('qwen3-8b', folder)}", "--load-format=dummy", f"--swap-space={SWAP_GIB}"]
        with up(folder, *ours, *flags, timeout_s=1200) as cluster:
            for name in options.only:
                MEASURES[name](cluster)
            if options.trace:
                replay(cluster, options.trace)


if __name__ == "__main__":
    main()
