"""Puts the router's HTTP application together."""

from collections.abc import Sequence

from fastapi import FastAPI

from pdserve.common.settings import DEFAULT_REQUEST_MEMORY_MIB
from pdserve.router.accounts.accounts import Accounts, HeldAccounts
from pdserve.router.api.answering.answer import Answerer
from pdserve.router.api.errors import install_error_handlers
from pdserve.router.api.guards.cors import Cors
from pdserve.router.api.guards.key_guard import KeyGuard
from pdserve.router.api.guards.memory import RequestMemory
from pdserve.router.api.protocols.openai.routes import completion_routes
from pdserve.router.api.protocols.responses.routes import response_routes
from pdserve.router.api.service.models import ModelSource, model_routes
from pdserve.router.api.service.openapi import docs_routes
from pdserve.router.api.service.probes import probe_routes
from pdserve.router.api.service.tokenize import token_routes
from pdserve.router.streams.generation import Cluster


def create_app(
    cluster: Cluster,
    model: ModelSource,
    *,
    accounts: Accounts | None = None,
    origins: Sequence[str] = (),
    request_memory_mib: int = DEFAULT_REQUEST_MEMORY_MIB,
) -> FastAPI:
    """`await model(name)` may wait a bounded time for the model to be known, and raise `UnavailableError`."""
    # FastAPI cannot describe bodies that msgspec parses, so `docs_routes` stands in for its own pages.
    app = FastAPI(title="pdserve", openapi_url=None)
    install_error_handlers(app)
    accounts = accounts or HeldAccounts()
    # Starlette 0.40 can give a middleware its arguments only by name.
    app.add_middleware(KeyGuard, accounts=accounts, memory=RequestMemory(request_memory_mib * 2**20))
    if origins:
        app.add_middleware(Cors, origins=origins)
    answerer = Answerer(cluster, model)
    for routes in (completion_routes(answerer), response_routes(answerer, accounts), model_routes(cluster, model)):
        app.include_router(routes, prefix="/v1")
    for routes in (token_routes(cluster, model), probe_routes(cluster), docs_routes(app)):
        app.include_router(routes)
    return app
