"""One node with `ngram` drafts against one without, on this machine's CPU, with SmolLM2 in FP32 and one stream.

    python -m benchmarks.drafting [--rounds 5] [--speculative-config JSON]

The two take turns, so that other load on the machine hits both alike. A time is the whole request's, prompt included.
"""

import argparse
import json
import re
import secrets
import statistics
import tempfile
import time
from urllib.request import urlopen

from tests.support.client import post
from tests.support.cluster import Endpoint, up

OUTPUT = 128
_PASSAGE = (
    "The ferry leaves the north pier at seven and calls at both islands before it turns for the mainland. In winter "
    "the second stop is dropped whenever the wind is above thirty knots, and passengers for the lighthouse must wait "
    "for the afternoon mail boat. Bicycles travel free, but cars have to be booked a day ahead at the harbour office, "
    "which closes at noon on Saturdays. Hot drinks are sold on the lower deck. The crew asks that dogs stay on a lead, "
    "and that nobody feeds the gulls, which have learned to follow the boat all the way home."
)
_CODE = """def summarize(orders, rate):
    totals = {}
    for order in orders:
        if order.cancelled:
            continue
        price = order.quantity * order.unit_price
        totals[order.customer] = totals.get(order.customer, 0) + price * (1 + rate)
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    return [f"{name}: {amount:.2f}" for name, amount in ranked]
"""
TASKS = {
    "copies": [
        f"Repeat the following text exactly, word for word.\n\n{_PASSAGE}",
        f"Add a docstring to this function, and give the whole function again.\n\n```python\n{_CODE}```",
    ],
    "does not copy": ["Write a story about a fox who finds a lantern.", "Explain why the sky is blue."],
}


def ask(node: Endpoint, prompt: str) -> tuple[float, list[int]]:
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": OUTPUT, "temperature": 0}
    body |= {"return_token_ids": True, "cache_salt": secrets.token_hex()}
    began = time.monotonic()
    connection = post(node.url, body, "/v1/chat/completions")
    (choice,) = json.load(connection.getresponse())["choices"]
    connection.close()
    return time.monotonic() - began, choice["token_ids"]


def count_drafts(node: Endpoint) -> list[float]:
    node.settled()
    with urlopen(f"{node.url}/metrics") as page:
        text = page.read().decode()
    names = "accepted_tokens", "draft_tokens"
    return [float(re.findall(rf"^vllm:spec_decode_num_{name}_total\S* (.+)", text, re.MULTILINE)[0]) for name in names]


def measure(plain: Endpoint, drafting: Endpoint, prompt: str, rounds: int) -> str:
    before = count_drafts(drafting)
    times = {plain: [], drafting: []}
    texts = set()
    for number in range(rounds):
        for node in (plain, drafting) if number % 2 else (drafting, plain):
            duration_s, tokens = ask(node, prompt)
            times[node].append(duration_s)
            texts.add(tuple(tokens))
    right, checked = (now - then for now, then in zip(count_drafts(drafting), before, strict=True))
    ratios = sorted(one / other for one, other in zip(times[plain], times[drafting], strict=True))
    rates = [len(tokens) / statistics.median(each) for each in times.values()]
    return (
        f"{len(tokens):4} tokens, {rates[0]:5.1f} and {rates[1]:5.1f} tok/s: {statistics.median(ratios):.2f} times "
        f"({ratios[0]:.2f} to {ratios[-1]:.2f}); {right:.0f} of {checked:.0f} drafts right; "
        + ("the same text" if len(texts) == 1 else "THE TEXTS DIFFER")
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--speculative-config", default='{"method": "ngram"}')
    options = parser.parse_args()
    flags = ["--backend=paddle", "--device=cpu"]
    with (
        tempfile.TemporaryDirectory() as folder,
        up(folder, *flags, command="serve") as plain,
        up(folder, *flags, f"--speculative-config={options.speculative_config}", command="serve") as drafting,
    ):
        for node in (plain, drafting):
            node.ask([100, 101], 8).result()
        for task, prompts in TASKS.items():
            for prompt in prompts:
                print(f"{task:14}{prompt[:24]:26}{measure(plain, drafting, prompt, options.rounds)}", flush=True)


if __name__ == "__main__":
    main()
