"""The real SmolLM2 through a prefill and a decode node, with the official client, against transformers in FP32."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from tokenizers import Tokenizer

from pdserve.common.hub.download import find_model
from tests.reference.checkpoints import SMOLLM2
from tests.reference.prompts import LENGTHS, NEW_TOKENS, make_prompts
from tests.support.cluster import pdctl, up

EXPECTED = json.loads((Path(__file__).parents[1] / "reference" / "smollm2_greedy.json").read_text())["answers"]
BLOCK_BYTES = 3 * 30 * 2 * 16 * 64 * 4

pytestmark = [pytest.mark.timeout(900), pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    # With no prefix cache, the second test computes and moves everything again.
    flags = ["--backend=paddle", "--device=cpu", "--remote-prefill-min-tokens=0", "--no-enable-prefix-caching"]
    with up(tmp_path_factory.mktemp("real"), *flags, timeout_s=600) as endpoint:
        endpoint.openai = openai.OpenAI(base_url=f"{endpoint.url}/v1", api_key="none", max_retries=0)
        yield endpoint


@pytest.mark.parametrize("at_once", [1, 16])
def test_greedy_tokens_are_those_of_transformers(cluster, at_once):
    prompts = make_prompts(Tokenizer.from_file(str(find_model(SMOLLM2, weights=False).folder / "tokenizer.json")))
    assert [len(prompt) for prompt in prompts] == LENGTHS

    def complete(prompt):
        extra = {"ignore_eos": True, "return_token_ids": True}
        arguments = {"model": SMOLLM2, "prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0}
        return cluster.openai.completions.create(**arguments, extra_body=extra).choices[0].token_ids

    def counters():
        cluster.settled()
        nodes = json.loads(pdctl("status", "--json", f"--url={cluster.url}").stdout)["nodes"]
        assert [node["role"] for node in nodes] == ["prefill", "decode"]
        return [node[name] for node in nodes for name in ("prompt_tokens_computed", "kv_bytes_received")]

    before = counters()
    with ThreadPoolExecutor(at_once) as pool:
        assert list(pool.map(complete, prompts)) == EXPECTED
    moved = sum(-(-(length - 1) // 16) for length in LENGTHS) * BLOCK_BYTES
    assert [now - then for now, then in zip(counters(), before, strict=True)] == [sum(LENGTHS) - 16, 0, 16, moved]


def test_a_streamed_chat_is_the_unstreamed_one(cluster):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    arguments = {"model": SMOLLM2, "messages": messages, "temperature": 0, "max_tokens": 24}
    whole = cluster.openai.chat.completions.create(**arguments)
    chunks = list(cluster.openai.chat.completions.create(**arguments, stream=True))
    assert "Paris" in whole.choices[0].message.content
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content


def test_the_printed_curl_line_works(cluster):
    line = re.search(r"curl .*", cluster.process.log)[0]
    answer = json.loads(subprocess.run(f"{line} -s --noproxy '*'", shell=True, capture_output=True, check=True).stdout)
    assert "blue" in answer["choices"][0]["message"]["content"]
    assert answer["usage"]["prompt_tokens"] > 16
