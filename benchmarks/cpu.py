"""One mixed node over HTTP against `transformers.generate` in process, on this machine's CPU, with SmolLM2 in FP32.

    make .tools/reference && python -m benchmarks.cpu [--reference-python .tools/reference/bin/python]

The two take turns, so that other load on the machine hits both alike.
"""

import argparse
import random
import statistics
import subprocess
import tempfile
import time

from pdserve.common.hub.download import find_model
from pdserve.common.settings import DEFAULT_MODEL
from tests.support.cluster import Endpoint, up

REPEATS = 5
SHORT = 32
LONG = 1024
OUTPUT = 128

# Reads "INPUT OUTPUT" lines, and answers each with the seconds that `generate` took.
PEER = """
import sys, time, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
model.generation_config.eos_token_id = None
print(f"transformers {transformers.__version__}, PyTorch {torch.__version__}, {torch.get_num_threads()} threads")
for line in sys.stdin:
    input_len, output_len = map(int, line.split())
    ids, began = torch.randint(100, 40000, (1, input_len)), time.monotonic()
    out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=output_len, do_sample=False)
    assert out.shape[1] == input_len + output_len
    print(time.monotonic() - began)
"""


def time_ours(cluster: Endpoint, input_len: int, output_len: int, streams: int = 1) -> float:
    began = time.monotonic()
    for answer in [cluster.ask(random.choices(range(100, 40000), k=input_len), output_len) for _ in range(streams)]:
        answer.result()
    return time.monotonic() - began


def time_peer(peer: subprocess.Popen, input_len: int, output_len: int) -> float:
    print(input_len, output_len, file=peer.stdin, flush=True)
    return float(peer.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reference-python", default=".tools/reference/bin/python")
    command = [parser.parse_args().reference_python, "-u", "-c", PEER, find_model(DEFAULT_MODEL, weights=True).folder]
    with (
        tempfile.TemporaryDirectory() as folder,
        up(folder, "--backend=paddle", "--device=cpu", command="serve") as cluster,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer,
    ):
        print("peer:", peer.stdout.readline().strip())
        loads = {
            "decode": lambda: OUTPUT / time_ours(cluster, SHORT, OUTPUT),
            "peer decode": lambda: OUTPUT / time_peer(peer, SHORT, OUTPUT),
            "prefill": lambda: LONG / time_ours(cluster, LONG, 1),
            "peer prefill": lambda: LONG / time_peer(peer, LONG, 1),
            "16 streams": lambda: 16 * OUTPUT / time_ours(cluster, SHORT, OUTPUT, 16),
        }
        rounds = [{name: load() for name, load in loads.items()} for _ in range(REPEATS + 1)][1:]
    rate = {name: statistics.median(figures[name] for figures in rounds) for name in loads}
    for name, base in (("decode", "peer decode"), ("prefill", "peer prefill"), ("16 streams", "decode")):
        print(f"{name:11}{rate[name]:7.1f} tok/s: {rate[name] / rate[base]:.2f} times {base}, {rate[base]:.1f} tok/s")


if __name__ == "__main__":
    main()
