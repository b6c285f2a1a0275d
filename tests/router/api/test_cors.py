"""Which web pages may call the router, as a real browser sees it."""

import asyncio

import pytest
from fastapi import FastAPI

from pdserve.common.errors import UserError
from pdserve.router.accounts.accounts import LocalAccounts
from pdserve.router.api.app import create_app
from pdserve.router.api.guards.cors import parse_origins
from tests.router.api.scripted import serving
from tests.support.browser import chromium

# Returns the status, a header that is hidden by default and the text. Null if the browser withholds the answer.
FETCH = """async ([url, key, body]) => {
  const headers = {"Authorization": `Bearer ${key}`, "Content-Type": "application/json", "X-Stainless-Lang": "js"};
  try {
    const answer = await fetch(url, {method: body ? "POST" : "GET", headers, body});
    return [answer.status, answer.headers.get("www-authenticate"), await answer.text()];
  } catch { return null; }
}"""


def fetch_from(calls):
    with chromium() as browser:
        page, answers = browser.new_page(), []
        for origin, *call in calls:
            page.goto(origin)
            answers.append(page.evaluate(FETCH, call))
        return answers


async def test_a_named_origin_may_call_the_models_routes_and_nothing_else(cluster, get_model):
    async with serving(FastAPI()) as named, serving(FastAPI()) as other:
        accounts = LocalAccounts("sk-a")
        app = create_app(cluster, get_model, accounts=accounts, origins=[named])
        app.get("/admin/status")(lambda: "figures")
        async with serving(app) as url, serving(create_app(cluster, get_model, accounts=accounts)) as by_default:
            stream = '{"prompt": "Hi", "stream": true}'
            calls = [
                (named, f"{url}/v1/completions", "sk-a", stream),
                (named, f"{url}/v1/completions", "wrong", stream),
                (named, f"{url}/admin/status", "sk-a", None),
                (other, f"{url}/v1/completions", "sk-a", stream),
                (named, f"{by_default}/v1/completions", "sk-a", stream),
            ]
            streamed, refused, *closed = await asyncio.to_thread(fetch_from, calls)
    assert streamed[0] == 200 and streamed[2].endswith("data: [DONE]\n\n")
    assert refused[:2] == [401, "Bearer"]
    assert closed == [None] * 3 and len(cluster.generations) == 1


@pytest.mark.parametrize(
    ("setting", "origins"),
    [
        (None, []),
        ('["*"]', ["*"]),
        ("https://Chat.Example.com:443/, http://[::1]:8080", ["https://chat.example.com", "http://[::1]:8080"]),
    ],
)
def test_origins_are_brought_into_the_form_that_browsers_send(setting, origins):
    assert parse_origins(setting) == origins


@pytest.mark.parametrize("setting", ["example.com", "https://a.com/chat", "https://*.a.com", "null", "[3]", "['*']"])
def test_what_is_no_origin_is_refused(setting):
    with pytest.raises(UserError, match="--allowed-origins"):
        parse_origins(setting)
