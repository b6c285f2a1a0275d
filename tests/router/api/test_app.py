"""The model list, health, keys, and routes that others add to the app."""

import aiohttp
import openai
import pytest
from fastapi import APIRouter, Depends

from pdserve.common.errors import UserError
from pdserve.router.accounts.accounts import LocalAccounts
from pdserve.router.api.app import create_app
from pdserve.router.api.errors import ApiError
from pdserve.router.api.guards.auth import require_bearer
from pdserve.router.streams.generation import UnavailableError
from tests.router.api.scripted import MAX_MODEL_LEN, serving
from tests.router.text.tiny_tokenizers import load_tiny_model

V1_ROUTES = [("GET", "/v1/models"), ("POST", "/v1/completions"), ("POST", "/v1/chat/completions")]
BODY = {"prompt": "Hi", "messages": [{"role": "user", "content": "Hi"}]}


async def test_the_model_is_listed_with_its_context_length(client, cluster):
    assert [(model.id, model.max_model_len) async for model in client.models.list()] == [("acme/tiny", MAX_MODEL_LEN)]
    cluster.has_node = False
    assert (await client.models.retrieve("acme/tiny")).max_model_len is None
    with pytest.raises(openai.NotFoundError, match="acme/tiny"):
        await client.models.retrieve("other")


async def test_root_names_the_model_whatever_it_is_served_as(client, served, tmp_path):
    served.model = load_tiny_model(tmp_path, model="hub/source")
    assert [(model.id, model.root) async for model in client.models.list()] == [("acme/tiny", "hub/source")]


async def test_health_fails_with_the_reason(http, cluster):
    assert (await http.get("/health")).status == 200
    cluster.reason = "no node is ready"
    response = await http.get("/health")
    assert (response.status, (await response.json())["error"]["message"]) == (503, "no node is ready")


async def test_a_model_that_is_not_known_in_time_is_a_503(cluster):
    async def get_model(name):
        raise UnavailableError("no node has joined")

    async with serving(create_app(cluster, get_model)) as url, aiohttp.ClientSession(url) as http:
        for method, route in V1_ROUTES:
            assert (await http.request(method, route, json=BODY)).status == 503


async def test_the_key_guards_v1_but_not_health(cluster, get_model):
    app = create_app(cluster, get_model, accounts=LocalAccounts("sésame"))
    async with serving(app) as url, aiohttp.ClientSession(url) as http:
        assert (await http.get("/health")).status == 200
        for method, route in [*V1_ROUTES, ("GET", "/v1/models/acme/tiny")]:
            for header in (None, "Bearer", "Bearer sésam", "Basic sésame", "sésame"):
                headers = {"Authorization": header} if header else {}
                response = await http.request(method, route, json=BODY, headers=headers)
                assert (response.status, (await response.json())["error"]["code"]) == (401, "invalid_api_key")
            response = await http.request(method, route, json=BODY, headers={"Authorization": "bearer sésame"})
            assert response.status == 200


def test_an_empty_key_is_refused_rather_than_matching_no_key():
    with pytest.raises(UserError, match="empty"):
        require_bearer("")


async def test_added_routes_get_the_same_error_shape(cluster, get_model):
    admin = APIRouter(dependencies=[Depends(require_bearer("token"))])

    @admin.get("/admin")
    async def refuse(count: int):
        raise ApiError(409, "busy", code="busy", headers={"Retry-After": "2"})

    app = create_app(cluster, get_model)
    app.include_router(admin)
    headers = {"Authorization": "Bearer token"}
    async with serving(app) as url, aiohttp.ClientSession(url) as http:
        assert (await http.get("/admin?count=1")).status == 401
        busy = await http.get("/admin?count=1", headers=headers)
        assert (busy.status, busy.headers["Retry-After"], (await busy.json())["error"]["code"]) == (409, "2", "busy")
        wrong = await http.get("/admin?count=many", headers=headers)
        assert (wrong.status, (await wrong.json())["error"]["param"]) == (400, "count")
