"""OpenAI's client asks the real SmolVLM about a picture, on a prefill and a decode node.

Its prompts and its greedy tokens are held to those of transformers in FP32.
"""

import base64
import json

import openai
import pytest

from tests.reference.smolvlm import CASES, NEW_TOKENS, QUESTION, RECORDED, SMOLVLM, draw_picture
from tests.support.cluster import up

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def test_smolvlm_gives_the_tokens_of_transformers_and_only_the_prefill_node_encodes(tmp_path):
    recorded = json.loads(RECORDED.read_text())
    url = "data:image/png;base64," + base64.b64encode(draw_picture()).decode()

    with (
        up(tmp_path, f"--model={SMOLVLM}", "--backend=paddle", "--device=cpu", timeout_s=600) as cluster,
        openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none", max_retries=0) as client,
    ):

        def check(case, *, detail, options, image_tokens):
            image = {"type": "image_url", "image_url": {"url": url, "detail": detail}}
            reply = client.chat.completions.create(
                model=SMOLVLM,
                messages=[{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}],
                temperature=0,
                max_tokens=NEW_TOKENS,
                extra_body={"mm_processor_kwargs": options, "return_token_ids": True},
            )
            assert reply.prompt_token_ids == recorded[case]["prompt"]
            assert reply.choices[0].token_ids == recorded[case]["answer"]
            assert reply.choices[0].message.content == recorded[case]["text"]
            assert reply.usage.prompt_tokens_details.image_tokens == image_tokens
            return reply.usage.prompt_tokens_details.cached_tokens

        assert check("whole", detail="low", options={}, image_tokens=64) == 0
        assert check("whole", detail="auto", options=CASES["whole"], image_tokens=64) >= 64
        check("tiled", detail="auto", options=CASES["tiled"], image_tokens=3 * 64)
        nodes = {node["role"]: node for node in cluster.settled().values()}
        assert (nodes["prefill"]["media_items_encoded"], nodes["decode"]["media_items_encoded"]) == (4, 0)
        assert nodes["decode"]["kv_bytes_received"] > 0
        assert "Traceback" not in cluster.process.log
