"""A worker, as a child of the router's first process. The kernel kills it if that process ends."""

import logging
import socket

from starlette.types import Receive, Scope, Send

from pdserve.common.registry.membership import Membership
from pdserve.common.runtime import tracing
from pdserve.common.runtime.process import configure_logging, on_stop_signal, read_parent_config, run_to_exit
from pdserve.common.runtime.tasks import first_of
from pdserve.common.wire.channels import Credentials
from pdserve.router.api.guards.key_guard import MODEL_PATHS
from pdserve.router.api_server import ApiServer
from pdserve.router.http.limits import HttpLimits
from pdserve.router.http.listener import HttpListener
from pdserve.router.nodes.fleet import Fleet
from pdserve.router.observability import events
from pdserve.router.observability.status import count_streams
from pdserve.router.workers import private_socket
from pdserve.router.workers.accounts import RemoteAccounts
from pdserve.router.workers.relay import BYTES_PER_RELAY, RelayApp
from pdserve.router.workers.summed_metrics import count_metrics
from pdserve.router.workers.supervisor import SupervisorClient
from pdserve.router.workers.worker_pool import WorkerConfig


async def run_worker(config: WorkerConfig) -> None:
    settings = config.router.routing
    cluster = config.router.cluster
    configure_logging(cluster.log_level, f"router worker {config.number}")
    events.log.setLevel(logging.ERROR)  # The first process logs the same events.
    limits = HttpLimits(bytes_per_other_request=BYTES_PER_RELAY)
    listener = HttpListener(settings, socket.socket(fileno=config.listener_fd), limits=limits)
    tracing.configure(cluster.otlp_traces_endpoint, "pdserve-router", listener.url)

    channel = private_socket.connect(config.socket_fd)
    supervisor = SupervisorClient(channel)
    relay = RelayApp(channel)
    accounts = RemoteAccounts(channel, needs_key=bool(settings.api_key or settings.api_keys_file))

    assert cluster.cluster_token is not None
    fleet = Fleet(Membership.connect(cluster), Credentials(cluster, cluster.cluster_token))
    api_server = ApiServer(config.router, fleet, accounts)
    await api_server.load_model()

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        handler = api_server.app if scope["path"].startswith(MODEL_PATHS) else relay
        await handler(scope, receive, send)

    async def serve() -> None:
        # A worker that starts while the registry is down knows of no node, and must not take requests from the others.
        await fleet.wait_until(lambda: fleet.is_settled)
        stop = on_stop_signal()
        await first_of(
            supervisor.share_counts(
                count_metrics=lambda: count_metrics(fleet.metrics),
                count_streams=lambda: count_streams(api_server.dispatcher),
            ),
            listener.serve(app, stop, cluster.drain_timeout_s, api_server.dispatcher.give_up),
        )
        await accounts.flush()

    await first_of(serve(), api_server.run(), supervisor.send_heartbeats(fleet.metrics.latencies))


if __name__ == "__main__":
    run_to_exit(run_worker(read_parent_config(WorkerConfig)))
