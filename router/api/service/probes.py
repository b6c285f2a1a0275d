"""The routes that need no key: the health check and the version."""

from importlib.metadata import version
from typing import Literal, TypedDict

from fastapi import APIRouter

from pdserve.router.api.errors import ApiError
from pdserve.router.api.service.openapi import describe
from pdserve.router.streams.generation import Cluster


class Health(TypedDict):
    status: Literal["ok"]


class Version(TypedDict):
    version: str


def probe_routes(cluster: Cluster) -> APIRouter:
    routes = APIRouter()
    router_version = Version(version=version("pdserve"))

    async def health() -> Health:
        """200 when requests can be served, and otherwise 503 with the reason."""
        if (reason := cluster.unready_reason()) is not None:
            raise ApiError(503, reason, code="unavailable")
        return {"status": "ok"}

    for method, path in (("GET", "/health"), ("GET", "/ping"), ("POST", "/ping")):
        described = describe(reply=Health, needs_key=False)
        routes.add_api_route(path, health, methods=[method], response_model=None, openapi_extra=described)

    @routes.get("/version", response_model=None, openapi_extra=describe(reply=Version, needs_key=False))
    async def get_version() -> Version:
        """The version of pdserve that this router runs."""
        return router_version

    return routes
