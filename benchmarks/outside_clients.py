"""Runs lm-eval and aiperf, as they are, against SmolLM2 on a prefill and a decode node, and checks what they report.

    make .tools/lm-eval .tools/aiperf && python -m benchmarks.outside_clients

lm-eval scores a small local task twice, through the router and with its own transformers backend, in FP32.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from pdserve.common.hub.download import find_model
from pdserve.common.settings import DEFAULT_MODEL
from tests.support.cluster import up

TOLERANCE = 1e-3  # of a continuation's log-likelihood
REQUESTS = 8
OUTPUT_TOKENS = 16
OFFLINE = {"HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}

# Written for this script. The first ending is the right one.
QUESTIONS = [
    ("The capital of France is", "Paris", "Rome", "a kind of cheese"),
    ("Water freezes at zero degrees", "Celsius", "Fahrenheit", "north"),
    ("Seven times eight is", "fifty-six", "fifty-four", "sixty-four"),
    ("A spider has", "eight legs", "six legs", "two wings"),
    ("The planet nearest to the sun is", "Mercury", "Venus", "Neptune"),
    ("Bees make", "honey", "milk", "silk"),
    ("In German, the word for street is", "Straße", "Brücke", "Küche"),
    ("中国的首都是", "北京", "上海", "东京"),
    ("def add(a, b):\n    return", "a + b", "a - b", "None"),
    ("The opposite of ancient is", "modern", "old", "heavy"),
    ("Ann is older than Bo, and Bo is older than Cy. The youngest of the three is", "Cy", "Ann", "Bo"),
    (
        "The days of the week are Monday, Tuesday, " + "and so on, " * 40 + "and after Friday comes",
        "Saturday",
        "May",
        "tea",
    ),
]


def run(command: list[object], folder: Path) -> None:
    env = os.environ | OFFLINE | {"HF_DATASETS_CACHE": str(folder / "datasets"), "NO_PROXY": "127.0.0.1"}
    done = subprocess.run(list(map(str, command)), cwd=folder, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")


def write_task(folder: Path) -> None:
    rows = [json.dumps({"start": start, "endings": endings}) for start, *endings in QUESTIONS]
    (folder / "questions.jsonl").write_text("\n".join(rows))
    task = {
        "task": "endings",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "start",
        "doc_to_choice": "endings",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "endings.yaml").write_text(json.dumps(task))


def lm_eval(program: Path, folder: Path, backend: str, arguments: str) -> tuple[float, list[float], list[str]]:
    """Returns the accuracy, and for each ending its log-likelihood and whether it is the greedy one."""
    task = ["--tasks=endings", f"--include_path={folder}", "--log_samples", f"--output_path={folder / backend}"]
    run([program, f"--model={backend}", f"--model_args={arguments}", "--device=cpu", "--batch_size=4", *task], folder)
    (path,) = (folder / backend).rglob("samples_*.jsonl")
    samples = [json.loads(line) for line in path.read_text().split("\n") if line]
    scores = [score for sample in samples for score in sample["filtered_resps"]]
    accuracy = sum(sample["acc"] for sample in samples) / len(samples)
    return accuracy, [float(value) for value, _ in scores], [str(greedy) for _, greedy in scores]


def check_lm_eval(program: Path, folder: Path, url: str, model: Path) -> bool:
    write_task(folder)
    arguments = f"model={DEFAULT_MODEL},base_url={url}/v1/completions,tokenizer={model}"
    accuracy, scores, greedy = lm_eval(program, folder, "local-completions", arguments)
    peer_accuracy, peer_scores, peer_greedy = lm_eval(program, folder, "hf", f"pretrained={model},dtype=float32")
    gap = max(abs(ours - theirs) for ours, theirs in zip(scores, peer_scores, strict=True))
    print(f"lm-eval: accuracy {accuracy:.3f}, with transformers {peer_accuracy:.3f}")
    print(f"lm-eval: {len(scores)} scores differ by at most {gap:.1e}; same greedy flags: {greedy == peer_greedy}")
    return accuracy == peer_accuracy and gap <= TOLERANCE and greedy == peer_greedy


def check_aiperf(program: Path, folder: Path, url: str, model: Path, endpoint: str) -> bool:
    target = [f"--url={url}", f"--model={DEFAULT_MODEL}", f"--tokenizer={model}", f"--endpoint-type={endpoint}"]
    load = [f"--request-count={REQUESTS}", "--concurrency=4", "--isl=64", f"--osl={OUTPUT_TOKENS}", "--streaming"]
    exact = ["--extra-inputs=ignore_eos:true", "--use-server-token-count"]
    quiet = ["--no-gpu-telemetry", "--no-server-metrics", "--ui-type=none", "--workers-max=1"]
    run([program, "profile", *target, *load, *exact, *quiet, f"--artifact-dir={folder / endpoint}"], folder)
    report = json.loads((folder / endpoint / "profile_export_aiperf.json").read_text())
    count, tokens = (report[name]["avg"] for name in ("request_count", "output_sequence_length"))
    errors = report.get("error_summary") or []
    print(f"aiperf, {endpoint}: {count:.0f} of {REQUESTS} requests, {tokens:.1f} tokens each, {len(errors)} errors")
    return (count, tokens, errors) == (REQUESTS, OUTPUT_TOKENS, []) and report["time_to_first_token"]["avg"] > 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lm-eval", type=Path, default=".tools/lm-eval/bin/lm-eval")
    parser.add_argument("--aiperf", type=Path, default=".tools/aiperf/bin/aiperf")
    programs = parser.parse_args()
    model = find_model(DEFAULT_MODEL, weights=True).folder
    with (
        tempfile.TemporaryDirectory() as name,
        up(name, "--backend=paddle", "--device=cpu", "--remote-prefill-min-tokens=0", timeout_s=600) as cluster,
    ):
        where = Path(name), cluster.url, model
        passed = [check_aiperf(programs.aiperf.absolute(), *where, endpoint) for endpoint in ("chat", "completions")]
        passed.append(check_lm_eval(programs.lm_eval.absolute(), *where))
    sys.exit(0 if all(passed) else "a check failed")


if __name__ == "__main__":
    main()
