"""What each sampling feature costs: one engine with random weights, decoding a batch that asks for it.

python -m benchmarks.sampling [--shape qwen3-8b] [--backend cuda]
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from itertools import pairwise
from typing import Any

from llguidance import LLMatcher

from benchmarks.shapes import SHAPES, random_prompt, write_shape
from pdserve.common.hub.download import ModelFiles
from pdserve.common.prompt import Prompt
from pdserve.common.sampling import Rules, Sampling
from pdserve.common.settings import EngineSettings
from pdserve.engine import messages
from pdserve.engine.client import EngineClient

BATCH = 64
PROMPT_TOKENS = 512
ANSWER_TOKENS = 100
SCORED_TOKENS = 4096
STOP = frozenset([0])
_PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 40}, "job": {"enum": ["baker", "nurse", "surveyor"]}},
    "required": ["name", "job"],
    "additionalProperties": False,
}
_LARGE = {"properties": {f"k{n}": {"type": "string", "pattern": f"a{n}[a-z]+"} for n in range(3000)}}
PEOPLE, LARGE = (
    LLMatcher.grammar_from_json_schema({"type": "array", "items": item, "minItems": 99}, {"whitespace_flexible": False})
    for item in (_PERSON, _LARGE)
)

Fields = dict[str, Any]
PLAIN: Fields = {"sampling": Sampling(1.0)}
GRAMMAR: Fields = PLAIN | {"rules": Rules(grammar=PEOPLE), "stop_token_ids": STOP}
PENALTIES = Rules(((7, 1.0),), 1.1, 0.5, 0.5)
BANS = Rules(min_tokens=ANSWER_TOKENS, bad_words=tuple((n, n + 1) for n in range(100)))
BATCHES: dict[str, list[Fields]] = {
    "greedy": [{}] * BATCH,
    "temperature": [PLAIN] * BATCH,
    "min_p": [{"sampling": Sampling(1.0, min_p=0.05)}] * BATCH,
    "penalties and logit_bias": [PLAIN | {"rules": PENALTIES}] * BATCH,
    "min_tokens and 100 bad words": [PLAIN | {"rules": BANS, "stop_token_ids": STOP}] * BATCH,
    "logprobs": [{"sampling": Sampling(1.0, logprobs=0)}] * BATCH,
    "20 top logprobs": [{"sampling": Sampling(1.0, logprobs=20)}] * BATCH,
    "JSON schema, one of the batch": [GRAMMAR] + [PLAIN] * (BATCH - 1),
    "JSON schema": [GRAMMAR] * BATCH,
}


async def generate(engine: EngineClient, prompt: list[int], max_tokens: int, fields: Fields) -> list[float]:
    """Returns when each token came."""
    times = list[float]()
    ended = asyncio.get_running_loop().create_future()

    def listen(event: messages.SequenceEvent) -> None:
        if isinstance(event, messages.Sampled):
            times.append(time.perf_counter())
            if event.last:
                ended.set_result(None)
        elif reason := getattr(event, "reason", None):
            ended.set_exception(RuntimeError(reason))

    with engine.sequence(listen) as number:
        engine.send(
            messages.Submit(
                number, messages.Purpose.GENERATE, Prompt(prompt), len(prompt), len(prompt) + max_tokens, **fields
            )
        )
        await ended
    return times


async def gap_ms(engine: EngineClient, prompts: list[list[int]], batch: list[Fields]) -> float:
    """The mean time between a sequence's tokens, while the whole batch decodes."""
    jobs = (generate(engine, prompt, ANSWER_TOKENS, fields) for prompt, fields in zip(prompts, batch, strict=True))
    answers = await asyncio.gather(*jobs)
    begin = max(times[3] for times in answers)
    end = min(times[-1] for times in answers)
    return 1000 * statistics.mean(b - a for times in answers for a, b in pairwise(times) if begin <= a and b <= end)


async def first_grammar(engine: EngineClient) -> str:
    neighbour = asyncio.create_task(generate(engine, random_prompt(16), 1200, PLAIN))
    await asyncio.sleep(0.2)
    began = time.perf_counter()
    (first,) = await generate(engine, random_prompt(16), 1, GRAMMAR | {"rules": Rules(grammar=LARGE)})
    times = await neighbour
    gaps = [1000 * (b - a) for a, b in pairwise(times) if began <= b and a <= first]
    return (
        f"the first grammar, with 3,000 patterns, gives a token after {first - began:.2f} s; meanwhile another stream "
        f"has {len(gaps)} gaps, with a median of {statistics.median(gaps):.1f} ms and at most {max(gaps):.1f} ms"
    )


async def first_token_ms(engine: EngineClient, fields: Fields) -> float:
    began = time.perf_counter()
    return 1000 * ((await generate(engine, random_prompt(SCORED_TOKENS), 1, fields))[0] - began)


async def measure(engine: EngineClient) -> None:
    prompts = [random_prompt(PROMPT_TOKENS) for _ in range(BATCH)]
    await gap_ms(engine, prompts, BATCHES["greedy"])  # From here on, the prompts are cached.
    print(await first_grammar(engine))
    for name, batch in BATCHES.items():
        print(f"{name}: {await gap_ms(engine, prompts, batch):.2f} ms between tokens")
    for top in (None, 0, 20):
        best_ms = min([await first_token_ms(engine, {"prompt_logprobs": top}) for _ in range(3)])
        print(f"{SCORED_TOKENS} prompt tokens with prompt_logprobs={top}: {best_ms:.0f} ms")


async def main(shape: str, backend: str) -> None:
    blocks = 2 * BATCH * (PROMPT_TOKENS + ANSWER_TOKENS) // 16
    settings = EngineSettings(backend=backend, load_format="dummy", num_gpu_blocks_override=blocks, max_num_seqs=BATCH)
    engine = EngineClient()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            await engine.start("engine", "warning", ModelFiles(write_shape(shape, scratch), ""), settings, "token")
            print(f"{shape} with random weights on {engine.ready.backend} {engine.ready.gpus}, batch {BATCH}")
            await measure(engine)
    finally:
        await engine.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-8b")
    parser.add_argument("--backend", default="cuda")
    asyncio.run(main(**vars(parser.parse_args())))
