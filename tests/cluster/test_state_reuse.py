"""How much of a prompt a cluster reuses when its model has recurrent states, whichever nodes get the request."""

import itertools
import json
import random

import pytest

from tests.reference.checkpoints import write_tiny
from tests.support.client import post, wait_until
from tests.support.cluster import up

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    folder = tmp_path_factory.mktemp("states")
    model = write_tiny(folder / "model", "qwen3_5", max_position_embeddings=4096)
    with up(folder, f"--model={model}", "--backend=sim", "--prefill=2", "--decode=2") as endpoint:
        yield endpoint


def complete(router, tokens, max_tokens):
    """Returns the answer's tokens, the prompt's cached tokens, and the nodes that computed the rest."""
    body = {"prompt": tokens, "max_tokens": max_tokens, "ignore_eos": True, "return_token_ids": True}
    with router.measuring() as work:
        connection = post(router.url, body)
        answer = json.load(connection.getresponse())
        connection.close()
    cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert sum(computed for computed, _ in work.values()) == len(tokens) - cached
    return answer["choices"][0]["token_ids"], cached, {node for node, (computed, _) in work.items() if computed}


def swap_roles(router):
    """The next request then cannot decode where the last one did."""
    roles = {name: "decode" if node["role"] == "prefill" else "prefill" for name, node in router.nodes().items()}
    for name, role in roles.items():
        router.set_role(name, role)
    wait_until(lambda: {name: node["role"] for name, node in router.nodes().items()} == roles)


def words(rng, count):
    return rng.choices(range(4, 250), k=count)


def test_a_later_turn_recomputes_at_most_64_of_the_tokens_that_it_shares(router):
    rng = random.Random(0)
    tokens = []
    used = set()
    for turn, (new_tokens, max_tokens) in enumerate(itertools.product([300, 5, 60], [1, 30, 47, 95])):
        if turn % 3 == 2:
            swap_roles(router)
        shared = len(tokens)
        tokens = tokens + words(rng, new_tokens)
        answer, cached, nodes = complete(router, tokens, max_tokens)
        assert shared - 64 <= cached <= shared
        tokens += answer
        used |= nodes
    assert len(used) > 1


@pytest.mark.parametrize("length", [70, 333, 2000])
def test_a_system_prompt_is_reused_from_the_third_request_on(router, length):
    rng = random.Random(length)
    system = words(rng, length)
    cached = [complete(router, system + words(rng, count), 2)[1] for count in (200, 100, 3, 200, 40)]
    assert min(cached[2:]) >= length - 64, cached
