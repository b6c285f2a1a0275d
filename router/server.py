"""Puts a router together and runs it."""

import asyncio
import logging
import os
import secrets
import socket
from collections.abc import Sequence
from dataclasses import replace

from fastapi import Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from pdserve.common.hub.download import find_model
from pdserve.common.hub.running_commit import running_commit
from pdserve.common.registry.membership import Membership
from pdserve.common.registry.records import Leader
from pdserve.common.runtime import tracing
from pdserve.common.runtime.local_token import LocalRouter, offer
from pdserve.common.runtime.process import configure_logging, on_stop_signal
from pdserve.common.runtime.tasks import first_of
from pdserve.common.settings import ClusterSettings, ModelSettings, RouterSettings
from pdserve.common.wire.channels import Credentials
from pdserve.router.accounts.accounts import HeldAccounts
from pdserve.router.admin import admin_routes
from pdserve.router.api.guards.cors import parse_origins
from pdserve.router.config import RouterConfig
from pdserve.router.front import Front
from pdserve.router.http.exposure import describe_exposure
from pdserve.router.http.listener import HttpListener
from pdserve.router.nodes.fleet import Fleet
from pdserve.router.observability.live.routes import LivePage
from pdserve.router.scaling.gauges import ScalingGauges
from pdserve.router.scaling.provisioner import Provisioner
from pdserve.router.scaling.scaler import Scaler
from pdserve.router.text.model import check_settings
from pdserve.router.workers.sums import Summed
from pdserve.router.workers.worker_pool import WorkerPool

log = logging.getLogger(__name__)


class Router:
    """The first process. `config` has the cluster's token, and the registry's address, for the workers."""

    def __init__(
        self,
        listener: HttpListener,
        config: RouterConfig,
        membership: Membership,
        fleet: Fleet,
        provisioners: Sequence[Provisioner],
        nodes_expected: int = 1,
    ) -> None:
        settings = config.routing
        self._listener = listener
        self._fleet = fleet
        self._membership = membership
        self._accounts = _accounts(settings, config.cluster)
        self.front = Front(config, fleet, self._accounts, nodes_expected)
        app = self.front.app
        dispatcher = self.front.dispatcher
        self._crew = crew = WorkerPool(config, listener, app, self._accounts, fleet.metrics.latencies)
        me = Leader(os.environ.get("POD_NAME") or socket.gethostname(), secrets.token_hex(8))
        self._scaler = scaler = Scaler(fleet, membership, provisioners, me, settings)
        self._admin_token = settings.admin_token or secrets.token_urlsafe(32)
        self._live = LivePage(lambda: fleet.views, fleet.events, fleet.metrics.latencies, settings)
        app.include_router(admin_routes(fleet, dispatcher, scaler, self._admin_token, lambda: crew.count("streams")))
        app.include_router(self._live.routes(self._admin_token))
        fleet.metrics.watch(lambda: fleet.views)
        fleet.metrics.registry.register(ScalingGauges(scaler))

        @app.get("/live")
        async def live() -> dict[str, str]:
            return {"status": "ok"}

        @app.get("/metrics")
        async def metrics() -> Response:
            summed = Summed(fleet.metrics.registry, await crew.count("metrics"))
            return Response(generate_latest(summed), media_type=CONTENT_TYPE_LATEST)

    async def run(self, stop: asyncio.Event, drain_timeout_s: float) -> None:
        async def serve() -> None:
            own = self._listener.serve(self.front.app, stop, drain_timeout_s, self.front.dispatcher.give_up)
            await asyncio.gather(own, self._crew.run(stop))

        async def lead_until_stopped() -> None:
            await first_of(self._scaler.run(), stop.wait())  # Another router leads while this one's streams end.
            await asyncio.Future()

        await first_of(
            serve(),
            self.front.run(),
            self._accounts.run(),
            self._live.run(),
            lead_until_stopped(),
            self._fleet.events.share(self._membership, lambda: self._scaler.leads),
            offer(LocalRouter(self._listener.url, self._admin_token)),
        )


def check_router_settings(model: ModelSettings, settings: RouterSettings, cluster: ClusterSettings) -> None:
    """Raises for what is wrong with them before anything is downloaded or started."""
    check_settings(model)
    parse_origins(settings.allowed_origins)
    _accounts(settings, cluster)


def _accounts(settings: RouterSettings, cluster: ClusterSettings) -> HeldAccounts:
    return HeldAccounts(settings.api_key, settings.api_keys_file, settings.redis, cluster.cluster_name)


async def run_router(
    model: ModelSettings, settings: RouterSettings, cluster: ClusterSettings, statefulset: str | None
) -> None:
    configure_logging(cluster.log_level, "router")
    check_router_settings(model, settings, cluster)
    listener = HttpListener(settings)
    stop = on_stop_signal()
    tracing.configure(cluster.otlp_traces_endpoint, "pdserve-router", listener.url)
    membership = Membership.connect(cluster)
    router: Router | None = None

    async def start() -> None:
        nonlocal router
        token = await membership.first_contact(cluster.cluster_token)
        config = RouterConfig(model, settings, replace(cluster, cluster_token=token))
        credentials = Credentials(cluster, token)
        provisioners = []
        if statefulset:
            from pdserve.router.scaling.kubernetes import KubernetesProvisioner

            provisioners = [KubernetesProvisioner(name.strip()) for name in statefulset.split(",")]
        if model.model:
            commit = await running_commit(model, membership, credentials)
            files = await asyncio.to_thread(find_model, model.model, commit or model.revision, weights=False)
            config = replace(config, files=files)
        starting = Router(listener, config, membership, Fleet(membership, credentials), provisioners)
        await starting.front.load_model()
        router = starting

    await first_of(start(), stop.wait())
    if router:
        log.info("listening on %s (%s)", listener.url, describe_exposure(listener.url, settings))
        await router.run(stop, cluster.drain_timeout_s)
