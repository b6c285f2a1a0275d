"""Puts a router together and runs it."""

import asyncio
import gc
import logging
import os
import secrets
import socket

from fastapi import Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from pdcluster import tracing
from pdcluster.hub import find_model
from pdcluster.local_token import LocalRouter, offer
from pdcluster.process import configure_logging, first_of, on_stop_signal
from pdcluster.registry.membership import Membership
from pdcluster.registry.records import Leader
from pdcluster.settings import ClusterSettings, ModelSettings, RouterSettings
from pdcluster.wire.channels import Credentials
from router.admin import admin_routes
from router.api.app import create_app
from router.catalog import Catalog
from router.dispatcher import Dispatcher
from router.fleet import Fleet
from router.listener import HttpListener
from router.scaling.provisioner import Provisioner
from router.scaling.scaler import Scaler
from router.text.model import ServedModel

log = logging.getLogger(__name__)


class Router:
    def __init__(
        self,
        listener: HttpListener,
        settings: RouterSettings,
        membership: Membership,
        fleet: Fleet,
        provisioner: Provisioner | None,
        nodes_expected: int = 1,
    ) -> None:
        self.catalog, self.dispatcher = Catalog(fleet), Dispatcher(fleet, settings, nodes_expected)
        self._listener, self._fleet, self._membership = listener, fleet, membership
        me = Leader(os.environ.get("POD_NAME") or socket.gethostname(), secrets.token_hex(8))
        self._scaler = scaler = Scaler(fleet, membership, provisioner, me)
        self._admin_token = settings.admin_token or secrets.token_urlsafe(32)
        self._app = app = create_app(self.dispatcher, self._get_model, api_key=settings.api_key)
        app.include_router(admin_routes(fleet, self.dispatcher, scaler, self._admin_token))
        fleet.metrics.watch(
            lambda: fleet.views, lambda: scaler.wanted.counts if scaler.wanted else {}, lambda: scaler.leads
        )

        @app.get("/live")
        async def live() -> dict[str, str]:
            return {"status": "ok"}

        @app.get("/metrics")
        async def metrics() -> Response:
            return Response(generate_latest(fleet.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def run(self, stop: asyncio.Event, drain_timeout_s: float) -> None:
        async def lead_until_stopped() -> None:
            await first_of(self._scaler.run(), stop.wait())  # Another router leads while this one's streams end.
            await asyncio.Future()

        gc.freeze()  # A full collection over the libraries' objects would pause every stream.
        await first_of(
            self._listener.serve(self._app, stop, drain_timeout_s),
            self._fleet.run(),
            self.dispatcher.run(),
            lead_until_stopped(),
            self._fleet.events.share(self._membership, lambda: self._scaler.leads),
            offer(LocalRouter(self._listener.url, self._admin_token)),
        )

    async def _get_model(self, name: str) -> ServedModel:
        while (model := self.catalog.choose(name)) is None:
            await self.dispatcher.wait_for(lambda: self.catalog.choose(name))
        return model


async def run_router(
    model: ModelSettings, settings: RouterSettings, cluster: ClusterSettings, statefulset: str | None
) -> None:
    configure_logging(cluster.log_level, "router")
    listener, stop = HttpListener(settings), on_stop_signal()
    tracing.configure(cluster.otlp_traces_endpoint, "pdserve-router", listener.url)
    membership = Membership.connect(cluster)
    router: Router | None = None

    async def start() -> None:
        nonlocal router
        fleet = Fleet(membership, Credentials(cluster, await membership.first_contact(cluster.cluster_token)))
        provisioner = None
        if statefulset:
            from router.scaling.kubernetes import KubernetesProvisioner

            provisioner = KubernetesProvisioner(statefulset)
        starting = Router(listener, settings, membership, fleet, provisioner)
        if model.model:
            files = await asyncio.to_thread(find_model, model.model, model.revision, weights=False)
            starting.catalog.use(
                await asyncio.to_thread(ServedModel.load, files, model.served_model_name or model.model)
            )
        router = starting

    await first_of(start(), stop.wait())
    if router:
        log.info("listening on %s (bound to %s)", listener.url, settings.host)
        following = [] if model.model else [router.catalog.follow_nodes(model.served_model_name)]
        await first_of(router.run(stop, cluster.drain_timeout_s), *following)
