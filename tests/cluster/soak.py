"""A soak: the cluster of `chaos --together` under a steady load of every kind of request, with roles on the move.

    python -m tests.cluster.soak [--minutes 30] [--rate 2] [--backend cuda]

It fails if a process's memory, descriptors, threads or blocks grow, a block stays in use, or a request goes wrong.
The first third is a warm-up. Growth is the rise from the lowest sample in the first fifth of the rest to the lowest in
its last fifth: a request in flight raises a sample, but only what is never given back raises the lowest.
"""

import contextlib
import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from urllib.request import urlopen

import psutil

from tests.cluster.fleet import PATTERN, TOGETHER, draw_turn, make_parser, run
from tests.support.client import post
from tests.support.memory import own_memory_mb

ALLOWED_GROWTH = {"memory_mb": 4, "descriptors": 2, "threads": 2, "blocks": 0}
CLIENTS = 8
SAMPLE_INTERVAL_S = 2
SAMPLES_PER_CHANGE = 5
BAD_FIELDS = [
    {"top_p": 7},
    {"max_tokens": 10**6},
    {"prompt": [10**6]},
    {"guided_regex": "(unclosed"},
    {"best_of": 3},
    {"model": "another"},
]


class Load:
    """Sends each kind of request in turn, at random times. A kind raises if its answer is wrong."""

    def __init__(self, router, seed):
        self.sent, self.failures, self.cached_tokens = Counter(), [], []
        self._router, self._rng, self._history = router, random.Random(seed), []
        self._kinds = [self.streamed, self.whole, self.structured, self.chat, self.abandoned, self.refused]
        self._clients = ThreadPoolExecutor(CLIENTS)

    def send(self):
        kind = self._kinds[self.sent.total() % len(self._kinds)]
        self.sent[kind.__name__] += 1
        return self._clients.submit(self._try, kind, random.Random(self._rng.getrandbits(63)))

    def send_for(self, duration_s, rate):
        end = time.monotonic() + duration_s
        while (pause_s := self._rng.expovariate(rate)) < end - time.monotonic():
            time.sleep(pause_s)
            self.send()
        time.sleep(max(0, end - time.monotonic()))

    def finish(self):
        self._clients.shutdown()

    def streamed(self, rng, **fields):
        prompt, sampling = draw_turn(rng, self._history)
        self._history = prompt + self._router.ask(prompt, rng.randint(1, 30), sampling, **fields).result()

    def structured(self, rng):
        self.streamed(rng, guided_regex=f"{PATTERN}{rng.randrange(200)}")  # so that grammars come and go

    def whole(self, rng):
        prompt, _ = draw_turn(rng, self._history)
        body = {"prompt": prompt, "max_tokens": 8, "n": 2, "logprobs": 3, "ignore_eos": True, "presence_penalty": 1}
        status, answer = self._post(body)
        assert status == 200 and answer["usage"]["completion_tokens"] == 16, answer
        self.cached_tokens.append(answer["usage"]["prompt_tokens_details"]["cached_tokens"])

    def chat(self, rng):
        messages = [{"role": "user", "content": f"Count to {rng.getrandbits(63)}."}]
        status, answer = self._post({"messages": messages, "max_tokens": 16, "stop": ["e"]}, "/v1/chat/completions")
        assert status == 200 and answer["choices"][0]["finish_reason"] in ("stop", "length"), answer

    def abandoned(self, rng):
        answer = self._router.ask(draw_turn(rng, self._history)[0], 300, stream=rng.random() < 0.7)
        time.sleep(rng.random() * 0.15)
        error = answer.error
        answer.disconnect()
        assert not error, error

    def refused(self, rng):
        status, answer = self._post({"prompt": [5, 6, 7], **rng.choice(BAD_FIELDS)})
        assert status in (400, 404), answer

    def _post(self, body, route="/v1/completions"):
        with contextlib.closing(post(self._router.url, body, route)) as connection:
            response = connection.getresponse()
            return response.status, json.load(response)

    def _try(self, kind, rng):
        try:
            kind(rng)
        except Exception as error:
            self.failures.append(f"{kind.__name__}: {error!r}")


def prime(fleet, load):
    """Threads and children start on demand, which a quiet warm-up may never make of a prefill node."""
    for slot in fleet.slots:
        fleet.set_role(slot, "mixed")
    wait([load.send() for _ in range(20 * CLIENTS)])
    fleet.restore_roles()


def switch_role(fleet, rng):
    slot = rng.choice(fleet.slots)
    fleet.set_role(slot, rng.choice(sorted({"prefill", "decode", "mixed"} - {slot.role})))


def migrate(fleet, rng):
    answer = fleet.router.ask(draw_turn(rng, [])[0], 100).started()
    if busy := [slot for slot in fleet.slots if fleet.streams(slot)["decoding"]]:
        fleet.drain(rng.choice(busy))
    answer.result()


def measure(fleet):
    """One sample: what each of our processes holds now, by its name."""
    nodes = fleet.router.nodes()
    with urlopen(f"{fleet.router.url}/metrics") as page:  # as Prometheus would
        page.read()
    sample = _measure_tree("router", psutil.Process(fleet.router.process.popen.pid))
    for slot in fleet.slots:
        name = slot.process.id
        sample |= _measure_tree(name, psutil.Process(slot.process.popen.pid))
        sample[name]["blocks"] = nodes[name]["kv_blocks_in_use"]
    return sample


def _measure_tree(name, process):
    held = {"memory_mb": own_memory_mb(process.pid), "descriptors": process.num_fds()}
    sample = {name: held | {"threads": process.num_threads()}}
    for number, child in enumerate(sorted(process.children(), key=psutil.Process.create_time)):
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            sample |= _measure_tree(f"{name}/{number}", child)
    return sample


def floors(samples):
    """For each process and measure, the lowest value just after the warm-up and at the end. An absent one holds 0."""
    judged = samples[len(samples) // 3 :]
    width = max(1, len(judged) // 5)
    return {
        name: {
            what: tuple(
                min(sample.get(name, {}).get(what, 0) for sample in window)
                for window in (judged[:width], judged[-width:])
            )
            for what in held
        }
        for name, held in samples[-1].items()
    }


def growths(samples):
    return [
        f"{name}: {what} grew from {early:g} to {late:g}"
        for name, held in floors(samples).items()
        for what, (early, late) in held.items()
        if late - early > ALLOWED_GROWTH[what]
    ]


def report(fleet, load, samples, switches):
    print(f"{'process':20}" + "".join(f"{what:>18}" for what in ALLOWED_GROWTH))
    for name, held in floors(samples).items():
        print(f"{name:20}" + "".join(f"{f'{round(a, 1)} > {round(b, 1)}':>18}" for a, b in held.values()))
    in_use = fleet.blocks_left_in_use()
    fleet.count_drafts()
    done = {**load.sent, "prefix hits": sum(map(bool, load.cached_tokens)), "right drafts": fleet.drafts.total()}
    done |= {"role switches": switches, "migrations": fleet.router.count("migrated")}
    print(", ".join(f"{count} {what}" for what, count in done.items()))
    print(f"{load.sent.total()} requests, {len(load.failures)} failed; {in_use} blocks in use")
    problems = [*growths(samples), *load.failures[:5], *(f"there were no {what}" for what in done if not done[what])]
    print(*problems, sep="\n", end="\n" * bool(problems))
    return not (problems or in_use)


def trial(fleet, options):
    load, rng, samples, switches = Load(fleet.router, options.seed), random.Random(options.seed), [], 0
    prime(fleet, load)
    began, turn = time.monotonic(), 0
    while (elapsed_s := time.monotonic() - began) < 60 * options.minutes:
        change = [switch_role, migrate, None][turn % 3]  # Every third turn is the planner's.
        if change:
            change(fleet, rng)
        switches += change is switch_role
        for _ in range(SAMPLES_PER_CHANGE):
            load.send_for(SAMPLE_INTERVAL_S, options.rate)
            samples.append(measure(fleet))
        fleet.restore_roles()
        turn += 1
        memory_mb = sum(held["memory_mb"] for held in samples[-1].values())
        print(f"{elapsed_s:.0f} s: {load.sent.total()} requests, {memory_mb:.0f} MB", file=sys.stderr, flush=True)
        if options.logs:
            (options.logs / "samples.json").write_text(json.dumps(samples))
    load.finish()
    return report(fleet, load, samples, switches)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--rate", type=float, default=2, help="requests a second")
    parser.set_defaults(**TOGETHER)
    options = parser.parse_args()
    if not (options.minutes > 0 and options.rate > 0):
        parser.error("--minutes and --rate must be above 0")
    run(trial, options)


if __name__ == "__main__":
    main()
