"""What a request's key decides: its cache, its tenant and what it can afford."""

import asyncio
import gc
import weakref

import aiohttp
import pytest

from pdserve.router.accounts.accounts import LocalAccounts
from pdserve.router.api.app import create_app
from tests.router.api.scripted import serving, soon

KEYS = """\
version: 1
keys:
  - {key: a}
  - {key: b}
  - {key: c, cache_group: team}
  - {key: d, cache_group: team}
  - {key: e, cache_group: other}
  - {key: limited, tokens_per_minute: 100}
"""


@pytest.fixture
async def post(cluster, get_model, tmp_path):
    (path := tmp_path / "keys.yaml").write_text(KEYS)
    app = create_app(cluster, get_model, accounts=LocalAccounts(keys_file=str(path)))
    async with serving(app) as url, aiohttp.ClientSession(url) as http:

        async def post(key, route="completions", **body):
            response = await http.post(f"/v1/{route}", json=body, headers={"authorization": f"Bearer {key}"})
            await response.read()
            return response

        yield post


async def test_only_keys_of_one_group_share_cached_prefixes(post, cluster):
    async def salt(key, **fields):
        assert (await post(key, prompt="a", **fields)).status == 200
        return cluster.last_request.cache_salt

    assert await salt("a") == await salt("a") and await salt("c") == await salt("d")
    salts = [await salt(key) for key in "abce"]
    salts += [await salt(key, cache_salt="s") for key in "ac"]
    salts += [await salt("b", cache_salt=salts[0])]
    assert len(set(salts)) == len(salts)
    for route, body in (
        ("chat/completions", {"messages": [{"role": "user", "content": "a"}]}),
        ("responses", {"input": "a"}),
    ):
        await post("a", route, **body)
        assert cluster.last_request.cache_salt == salts[0]


async def test_each_key_is_a_tenant_of_its_own_and_priority_reaches_the_nodes(post, cluster):
    for key in "acd":
        await post(key, prompt="a", priority=-3)
    assert len({generation.request.origin.tenant for generation in cluster.generations} - {0}) == 3
    assert cluster.last_request.priority == -3


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"prompt": "a", "n": 1024, "max_tokens": 400}, "1024 choices of 400 tokens each are more than 1000"),
        ({"prompt": "a" * 250}, "the prompt has 251 tokens, and may have 200"),
    ],
)
async def test_a_request_far_beyond_its_keys_tokens_is_refused_for_good(post, cluster, body, cause):
    response = await post("limited", **body)
    assert response.status == 429 and cause in (await response.json())["error"]["message"]
    assert response.headers["x-should-retry"] == "false" and not cluster.generations
    assert (await post("limited", prompt="a", max_tokens=400)).status == 200


async def test_a_prompt_that_would_overdraw_too_far_is_told_to_wait(post):
    assert (await post("limited", prompt="a" * 60)).status == 200
    response = await post("limited", prompt="a" * 190)
    assert response.status == 429 and 0 < int(response.headers["retry-after"]) <= 36


async def test_running_requests_of_a_key_share_a_meter_and_none_is_kept_after_them(post, cluster):
    cluster.scripts = [[]]
    requests = []
    for _ in range(2):
        cluster.started.clear()
        requests.append(asyncio.create_task(post("limited", prompt="a", max_tokens=3)))
        await soon(cluster.started)
    (meter,) = {weakref.ref(generation.request.origin.budget) for generation in cluster.generations}
    while cluster.generations:
        cluster.generations.pop().steps.put_nowait(b"abc")
    assert [response.status for response in await asyncio.gather(*requests)] == [200, 200]
    assert (await post("a", prompt="a", max_tokens=0, echo=True)).status == 200
    gc.collect()
    assert meter() is None
