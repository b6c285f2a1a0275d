"""A quantized model through a real prefill and decode node. tests/engine/test_in_process_formats.py has each scheme."""

import json

import pytest

from tests.engine.test_in_process_formats import PROMPT, assert_logprobs_are_of_the_scheme
from tests.reference.checkpoints import write_tiny
from tests.support.client import post
from tests.support.cluster import TINY_FLAGS, up


@pytest.mark.slow
def test_a_quantized_model_serves_through_a_prefill_and_a_decode_node(tmp_path):
    model = write_tiny(tmp_path / "model", "ernie4_5_moe")
    flags = [f"--model={model}", *TINY_FLAGS, "--remote-prefill-min-tokens=0", "--quantization=wint4"]
    body = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "logprobs": 0, "return_token_ids": True}
    with up(tmp_path, *flags) as cluster, cluster.measuring() as work:
        prefiller, decoder = (cluster.node(role)["id"] for role in ("prefill", "decode"))
        (choice,) = json.load(post(cluster.url, body | {"ignore_eos": True}).getresponse())["choices"]
    assert work[prefiller][0] == len(PROMPT) - 1 and work[decoder][1] > 0
    assert_logprobs_are_of_the_scheme(choice["logprobs"]["token_logprobs"], choice["token_ids"], model, "wint4")
