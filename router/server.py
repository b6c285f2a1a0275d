"""Puts a router together and runs it."""

import asyncio
import gc
import logging
import secrets

from pdcluster.errors import UserError
from pdcluster.hub import find_model
from pdcluster.local_token import LocalRouter, offer
from pdcluster.process import configure_logging, first_of, on_stop_signal
from pdcluster.registry.membership import Membership
from pdcluster.settings import ClusterSettings, ModelSettings, RouterSettings
from pdcluster.wire.channels import Credentials
from router.admin import admin_routes
from router.api.app import create_app
from router.dispatcher import Dispatcher
from router.fleet import Fleet
from router.listener import HttpListener
from router.text.model import ServedModel

log = logging.getLogger(__name__)


class Router:
    def __init__(
        self,
        listener: HttpListener,
        settings: RouterSettings,
        membership: Membership,
        credentials: Credentials,
        nodes_expected: int = 1,
    ) -> None:
        self.fleet = Fleet(membership, credentials)
        self.dispatcher = Dispatcher(self.fleet, settings, nodes_expected)
        self._listener = listener
        self._model: ServedModel | None = None
        self._admin_token = settings.admin_token or secrets.token_urlsafe(32)
        self._app = create_app(self.dispatcher, self._get_model, api_key=settings.api_key)
        self._app.include_router(
            admin_routes(self.fleet, self.dispatcher, membership, self._get_model, self._admin_token)
        )

    def use_model(self, model: ServedModel) -> None:
        self._model = model
        self.fleet.use_tokenizer(model.tokenizer_hash)
        gc.freeze()  # A full collection over the libraries' objects would pause every stream.

    async def run(self, stop: asyncio.Event, drain_timeout_s: float) -> None:
        await first_of(
            self._listener.serve(self._app, stop, drain_timeout_s),
            self.fleet.run(),
            self.dispatcher.run(),
            offer(LocalRouter(self._listener.url, self._admin_token)),
        )

    async def _get_model(self) -> ServedModel:
        await self.dispatcher.wait_for(lambda: self._model)
        assert self._model is not None
        return self._model


async def run_router(model: ModelSettings, settings: RouterSettings, cluster: ClusterSettings) -> None:
    configure_logging(cluster.log_level, "router")
    listener, stop = HttpListener(settings), on_stop_signal()
    membership = Membership.connect(cluster)
    router: Router | None = None

    async def start() -> None:
        nonlocal router
        token = await membership.first_contact(cluster.cluster_token)
        router = Router(listener, settings, membership, Credentials(cluster, token))

    await first_of(start(), stop.wait())
    if router:
        log.info("listening on %s", listener.url)
        await first_of(router.run(stop, cluster.drain_timeout_s), _load_model(router, model))


async def _load_model(router: Router, settings: ModelSettings) -> None:
    source, revision, name = settings.model, settings.revision, settings.served_model_name
    if source is None:
        await router.fleet.wait_until(lambda: router.fleet.ready)
        member = router.fleet.ready[0].member
        source, revision, name = member.model, member.revision or None, name or member.served_model_name
    try:
        files = await asyncio.to_thread(find_model, source, revision, weights=False)
    except UserError as error:
        if settings.model:
            raise
        raise UserError(f"cannot load the first node's tokenizer, so give --model: {error}") from error
    router.use_model(await asyncio.to_thread(ServedModel.load, files, name or source))
    await asyncio.Future()
