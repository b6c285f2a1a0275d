"""Puts the router's HTTP application together."""

from collections.abc import Callable, Sequence

from fastapi import FastAPI

from pdserve.common.settings import DEFAULT_REQUEST_MEMORY_MIB
from pdserve.router.accounts.accounts import Accounts, LocalAccounts
from pdserve.router.api.answering.answer import Answerer, ModelSource
from pdserve.router.api.errors import install_error_handlers
from pdserve.router.api.guards.cors import Cors
from pdserve.router.api.guards.key_guard import KeyGuard
from pdserve.router.api.guards.memory import RequestMemory
from pdserve.router.api.media.loader import MediaLoader
from pdserve.router.api.parsing.body import UPLOAD_SLICE_S
from pdserve.router.api.protocols.anthropic.routes import message_routes
from pdserve.router.api.protocols.openai.routes import completion_routes
from pdserve.router.api.protocols.responses.routes import response_routes
from pdserve.router.api.sending.pacing import Pacing, TimeSlicer
from pdserve.router.api.service.models import model_routes
from pdserve.router.api.service.openapi import docs_routes
from pdserve.router.api.service.probes import probe_routes
from pdserve.router.api.service.tokenize import token_routes
from pdserve.router.fetching.fetcher import Fetcher
from pdserve.router.streams.generation import Cluster
from pdserve.router.text.model import ServedModel


def create_app(
    cluster: Cluster,
    model: ModelSource,
    *,
    accounts: Accounts | None = None,
    origins: Sequence[str] = (),
    request_memory_mib: int = DEFAULT_REQUEST_MEMORY_MIB,
    pacing: Pacing | None = None,
    fetcher: Fetcher | None = None,
    list_models: Callable[[], Sequence[ServedModel]] = tuple,
) -> FastAPI:
    """`list_models` is needed only if `model` can give several at one time."""

    async def takes_media() -> bool:
        """A body's limit is chosen before its model's name has been read, so any served model counts."""
        models = list_models() or [await model("")]
        return any(each.takes_media and not cluster.lacks_encoder(each.key) for each in models)

    accounts = accounts or LocalAccounts()
    media_loader = MediaLoader(cluster, fetcher or Fetcher())
    answerer = Answerer(cluster=cluster, get_model=model, pacing=pacing or Pacing(), media_loader=media_loader)

    # FastAPI cannot describe bodies that msgspec parses, so `docs_routes` replaces its own pages.
    app = FastAPI(title="pdserve", openapi_url=None)
    install_error_handlers(app)
    app.state.upload_slicer = TimeSlicer(UPLOAD_SLICE_S)
    app.state.takes_media = takes_media
    app.add_middleware(KeyGuard, accounts=accounts, memory=RequestMemory(request_memory_mib * 2**20))
    if origins:
        app.add_middleware(Cors, origins=origins)

    # The protocols, one on each line. `KeyGuard` guards every path under /v1.
    app.include_router(completion_routes(answerer), prefix="/v1")
    app.include_router(response_routes(answerer, accounts), prefix="/v1")
    app.include_router(message_routes(answerer), prefix="/v1")

    app.include_router(model_routes(cluster, model), prefix="/v1")
    app.include_router(token_routes(answerer))
    app.include_router(probe_routes(cluster))
    app.include_router(docs_routes(app))
    return app
