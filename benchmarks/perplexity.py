"""Measures what each quantization scheme costs in perplexity, on real weights.

    python -m benchmarks.perplexity [--backend cuda] [none wint8 fp8+kv ...]

A case is a value of --quantization, with `+kv` for an FP8 KV cache. The first is what the others are compared with.
The text is the Python language reference that every CPython has in `pydoc_data.topics`, in evenly spread windows.
"""

import argparse
import hashlib
import logging
import multiprocessing
import platform
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tokenizers import Tokenizer

from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles, find_model
from pdserve.common.settings import EngineSettings
from pdserve.engine.backends.base import load_backend
from pdserve.engine.models.config import read_config
from pdserve.engine.quantization.schemes import SCHEMES
from pdserve.engine.step import ScheduledSequence, Scoring

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CASES = ["none", *SCHEMES, "none+kv", "fp8+kv"]


def cut_windows(tokens: list[int], count: int, length: int) -> list[list[int]]:
    """Each window has one token more than `length`, since nothing predicts its first token."""
    if len(tokens) < count * (length + 1):
        raise UserError(f"the text has {len(tokens)} tokens, too few for {count} windows of {length}")
    stride = len(tokens) // count
    return [tokens[index * stride :][: length + 1] for index in range(count)]


def losses(files: ModelFiles, backend_name: str, case: str, windows: list[list[int]]) -> np.ndarray:
    """Returns the negative logprobs as [window, token], from the code that serves `prompt_logprobs`."""
    logging.disable(logging.INFO)
    scheme, _, kv = case.partition("+")
    blocks = list(range(len(windows[0]) // EngineSettings().block_size + 1))
    settings = EngineSettings(
        backend=backend_name,
        quantization=scheme,
        kv_cache_dtype="fp8" if kv else "auto",
        max_model_len=len(windows[0]),
        max_num_batched_tokens=len(windows[0]),
        num_gpu_blocks_override=len(blocks) + 8,
    )
    backend = load_backend(files, read_config(files.read_json("config.json")), settings)
    logprobs = []
    for tokens in windows:
        scoring = Scoring(tokens=tokens[1:], top=0)
        item = ScheduledSequence(sequence=0, start=0, tokens=tokens[:-1], blocks=blocks, scoring=scoring)
        scored = backend.launch([item]).result().prompt_logprobs[item.sequence]
        logprobs.append([token.logprob for token in scored])
    return -np.array(logprobs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--backend", default="paddle", choices=("paddle", "cuda"))
    parser.add_argument("--text", type=Path, help="a UTF-8 file to use instead")
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--length", type=int, default=512)
    options = parser.parse_args()

    files = find_model(options.model, weights=True)
    text = options.text.read_text("utf-8-sig") if options.text else "".join(topics[name] for name in sorted(topics))
    tokens = Tokenizer.from_str(files.read_tokenizer()).encode(text, add_special_tokens=False).ids
    windows = cut_windows(tokens, options.windows, options.length)
    baseline = None
    source = options.text or f"pydoc_data.topics of Python {platform.python_version()}"
    print(f"{options.model} at {files.revision[:7]}, on {options.backend}; {len(windows)} windows of {options.length}")
    print(f"tokens from {source}, SHA-256 {hashlib.sha256(text.encode()).hexdigest()[:12]}\n")
    print("| case | perplexity | change | its standard error |\n|---|---|---|---|")
    for case in options.cases:
        # Each case has its own process, because that is the one sure way to get a GPU's memory back.
        with ProcessPoolExecutor(max_workers=1, mp_context=multiprocessing.get_context("spawn")) as process:
            loss = process.submit(losses, files, options.backend, case, windows).result()
        baseline = loss if baseline is None else baseline
        change = np.expm1((loss - baseline).mean())
        error = (loss - baseline).std() / np.sqrt(loss.size)
        print(f"| {case} | {np.exp(loss.mean()):.3f} | {change:+.1%} | {error:.1%} |", flush=True)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        raise SystemExit(str(error)) from error
