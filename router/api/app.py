"""Puts the router's HTTP application together."""

from fastapi import FastAPI

from router.accounts.accounts import Accounts, HeldAccounts
from router.api.auth import KeyGuard
from router.api.completions import completion_routes
from router.api.errors import ApiError, install_error_handlers
from router.api.models import ModelSource, model_routes
from router.generation import Cluster


def create_app(
    cluster: Cluster, model: ModelSource, *, api_key: str | None = None, accounts: Accounts | None = None
) -> FastAPI:
    """`await model(name)` may wait a bounded time for the model to be known, and raise `UnavailableError`."""
    # FastAPI cannot describe bodies that msgspec parses, so its generated pages would mislead.
    app = FastAPI(title="pdserve", openapi_url=None)
    install_error_handlers(app)
    accounts = accounts or HeldAccounts(api_key)
    if accounts.needs_key:
        app.add_middleware(KeyGuard, accounts)
    for routes in (completion_routes(cluster, model), model_routes(cluster, model)):
        app.include_router(routes, prefix="/v1")

    @app.get("/health")
    async def health() -> dict[str, str]:
        if (reason := cluster.unready_reason()) is not None:
            raise ApiError(503, reason, code="unavailable")
        return {"status": "ok"}

    return app
