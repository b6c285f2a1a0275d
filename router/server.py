"""Puts a router together and runs it."""

import asyncio
import logging
import os
import secrets
import socket
from collections.abc import Sequence
from dataclasses import replace

from fastapi import FastAPI, Response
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
from pdserve.router.accounts.accounts import LocalAccounts
from pdserve.router.admin import admin_routes
from pdserve.router.api.guards.cors import parse_origins
from pdserve.router.api_server import ApiServer
from pdserve.router.config import RouterConfig
from pdserve.router.fetching.fetcher import Fetcher
from pdserve.router.http.exposure import describe_exposure
from pdserve.router.http.listener import HttpListener
from pdserve.router.nodes.fleet import Fleet
from pdserve.router.observability.live.routes import LivePage
from pdserve.router.scaling.gauges import ScalingGauges
from pdserve.router.scaling.provisioner import Provisioner
from pdserve.router.scaling.scaler import Scaler
from pdserve.router.text.model import check_settings
from pdserve.router.workers.summed_metrics import SummedMetrics
from pdserve.router.workers.worker_pool import WorkerPool

log = logging.getLogger(__name__)


class Router:
    """A router's first process. The workers get `config`, so it must have the cluster's token and etcd's address."""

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
        self._admin_token = settings.admin_token or secrets.token_urlsafe(32)
        self._accounts = _open_accounts(settings, config.cluster)
        self.api_server = ApiServer(config, fleet, self._accounts, nodes_expected)
        latencies = fleet.metrics.latencies
        self._worker_pool = WorkerPool(config, listener, self.api_server.app, self._accounts, latencies)
        candidate = Leader(name=os.environ.get("POD_NAME") or socket.gethostname(), id=secrets.token_hex(8))
        self._scaler = Scaler(fleet, membership, provisioners, candidate, settings)
        self._live_page = LivePage(lambda: fleet.views, fleet.events, latencies, settings)
        fleet.metrics.watch(lambda: fleet.views)
        fleet.metrics.registry.register(ScalingGauges(self._scaler))
        self._add_routes(self.api_server.app)

    def _add_routes(self, app: FastAPI) -> None:
        """Adds the routes that only the first process answers."""
        app.include_router(
            admin_routes(
                fleet=self._fleet,
                dispatcher=self.api_server.dispatcher,
                scaler=self._scaler,
                token=self._admin_token,
                count_worker_streams=self._worker_pool.sum_streams,
            )
        )
        app.include_router(self._live_page.routes(self._admin_token))

        @app.get("/live")
        async def live() -> dict[str, str]:
            return {"status": "ok"}

        @app.get("/metrics")
        async def metrics() -> Response:
            summed = SummedMetrics(self._fleet.metrics.registry, await self._worker_pool.sum_metrics())
            return Response(generate_latest(summed), media_type=CONTENT_TYPE_LATEST)

    async def run(self, stop: asyncio.Event, drain_timeout_s: float) -> None:
        async def serve() -> None:
            await asyncio.gather(
                self._listener.serve(self.api_server.app, stop, drain_timeout_s, self.api_server.dispatcher.give_up),
                self._worker_pool.run(stop),
            )

        async def lead_until_stopped() -> None:
            # The lead is given up at once, so that another router leads while this one's streams end.
            await first_of(self._scaler.run(), stop.wait())
            await asyncio.Future()

        await first_of(
            serve(),
            self.api_server.run(),
            self._accounts.run(),
            self._live_page.run(),
            lead_until_stopped(),
            self._fleet.events.share(self._membership, lambda: self._scaler.leads),
            offer(LocalRouter(self._listener.url, self._admin_token, is_dual_stack=self._listener.is_dual_stack)),
        )


def check_router_settings(model: ModelSettings, settings: RouterSettings, cluster: ClusterSettings) -> None:
    """Raises `UserError` for a bad setting, so that it is reported before anything is downloaded or started."""
    check_settings(model)
    parse_origins(settings.allowed_origins)
    Fetcher(settings.allowed_media_domains, settings.allowed_local_media_path)
    _open_accounts(settings, cluster)


def _open_accounts(settings: RouterSettings, cluster: ClusterSettings) -> LocalAccounts:
    return LocalAccounts(settings.api_key, settings.api_keys_file, settings.redis, cluster.cluster_name)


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
        config = RouterConfig(model=model, routing=settings, cluster=replace(cluster, cluster_token=token))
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
        await starting.api_server.load_model()
        router = starting

    await first_of(start(), stop.wait())
    if router:
        log.info("listening on %s (%s)", listener.url, describe_exposure(listener.url, settings))
        await router.run(stop, cluster.drain_timeout_s)
