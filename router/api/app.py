"""Puts the router's HTTP application together."""

from collections.abc import Sequence

from fastapi import FastAPI

from pdcluster.settings import DEFAULT_REQUEST_MEMORY_MIB
from router.accounts.accounts import Accounts, HeldAccounts
from router.api.answer import Answerer
from router.api.completions import completion_routes
from router.api.cors import Cors
from router.api.errors import install_error_handlers
from router.api.key_guard import KeyGuard
from router.api.memory import RequestMemory
from router.api.models import ModelSource, model_routes
from router.api.openapi import docs_routes
from router.api.probes import probe_routes
from router.api.responses.routes import response_routes
from router.api.tokens import token_routes
from router.generation import Cluster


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
