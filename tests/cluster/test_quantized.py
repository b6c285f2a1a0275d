"""Each scheme, and a ready-made checkpoint, through a real prefill and decode node."""

import json

import numpy as np
import pytest

from pdserve.engine.quantization.schemes import SCHEMES
from tests.engine.test_backends import item
from tests.reference.checkpoints import write_tiny
from tests.support.backends import open_backend
from tests.support.client import post
from tests.support.cluster import TINY_FLAGS, up
from tests.support.quantized import copy_checkpoint

PROMPT = np.random.RandomState(2).randint(4, 250, 40).tolist()


def logprobs(backend, tokens):
    """Of each token after the prompt. The steps are those of the cluster, so even rounded inputs round alike."""
    blocks, whole = list(range(4)), [*PROMPT, *tokens]
    backend.logits([item(whole, 0, len(PROMPT) - 1, blocks)])
    rows = np.concatenate(
        [backend.logits([item(whole, end - 1, end, blocks)]) for end in range(len(PROMPT), len(whole))]
    )
    return rows[range(len(tokens)), tokens] - np.log(np.exp(rows).sum(1))


@pytest.mark.parametrize("scheme", [*SCHEMES, None], ids=lambda scheme: scheme or "gptq")
def test_a_quantized_model_serves_through_a_prefill_and_a_decode_node(tmp_path, scheme):
    folder = tmp_path / "model"
    model = write_tiny(folder, "ernie4_5_moe") if scheme else copy_checkpoint(folder, "gptq-act-order")
    flags = [f"--model={model}", *TINY_FLAGS, "--remote-prefill-min-tokens=0", f"--quantization={scheme}"]
    body = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "logprobs": 0, "return_token_ids": True}
    with up(tmp_path, *flags) as cluster, cluster.measuring() as work:
        prefiller, decoder = (cluster.node(role)["id"] for role in ("prefill", "decode"))
        (choice,) = json.load(post(cluster.url, body | {"ignore_eos": True}).getresponse())["choices"]
    assert work[prefiller][0] == len(PROMPT) - 1 and work[decoder][1] > 0
    served, tokens = choice["logprobs"]["token_logprobs"], choice["token_ids"]
    error = np.abs(served - logprobs(open_backend(model, quantization=scheme), tokens)).max()
    assert error < 1e-3
    assert not scheme or np.abs(served - logprobs(open_backend(model), tokens)).max() > 1e-3
