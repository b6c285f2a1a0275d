"""A worker, as a child of the router's first process."""

import asyncio
import logging
import socket

from starlette.types import Receive, Scope, Send

from pdserve.common.registry.membership import Membership
from pdserve.common.runtime import tracing
from pdserve.common.runtime.process import configure_logging, on_stop_signal, read_parent_config, run_to_exit
from pdserve.common.runtime.tasks import first_of
from pdserve.common.wire.channels import Credentials
from pdserve.router.api.guards.key_guard import MODEL_PATHS
from pdserve.router.front import Front
from pdserve.router.http.listener import HttpListener
from pdserve.router.nodes.fleet import Fleet
from pdserve.router.observability.status import count_streams
from pdserve.router.workers.accounts import AskedAccounts
from pdserve.router.workers.pipe import Pipe
from pdserve.router.workers.relay import Relay
from pdserve.router.workers.sums import count_metrics
from pdserve.router.workers.worker_pool import WorkerConfig


async def run_worker(config: WorkerConfig) -> None:
    settings = config.router.routing
    cluster = config.router.cluster
    configure_logging(cluster.log_level, f"router worker {config.number}")
    logging.getLogger("pdserve.router.observability.events").setLevel(
        logging.ERROR
    )  # The first process tells of the same ones.
    listener = HttpListener(settings, socket.socket(fileno=config.listener_fd))
    tracing.configure(cluster.otlp_traces_endpoint, "pdserve-router", listener.url)
    pipe = await Pipe.open(socket.socket(fileno=config.pipe_fd))
    assert cluster.cluster_token is not None
    fleet = Fleet(Membership.connect(cluster), Credentials(cluster, cluster.cluster_token))
    front = Front(config.router, fleet, AskedAccounts(pipe, bool(settings.api_key or settings.api_keys_file)))
    relay = Relay(pipe)
    await front.load_model()

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await (front.app if scope["path"].startswith(MODEL_PATHS) else relay)(scope, receive, send)

    async def serve() -> None:
        # One that starts while the registry is down knows of no node, and must not take requests from the others.
        await fleet.wait_until(lambda: fleet.is_settled)
        stop = on_stop_signal()
        pipe.call("serving")
        await listener.serve(app, stop, cluster.drain_timeout_s, front.dispatcher.give_up)

    async def ping() -> None:
        """That it returns is the answer."""

    async def metrics() -> dict[str, float]:
        return count_metrics(fleet.metrics)

    async def streams() -> dict[str, int]:
        return dict(count_streams(front.dispatcher))

    async def feed_live_page() -> None:
        while True:
            await asyncio.sleep(1)
            await pipe.call("latencies", *fleet.metrics.latencies.hand_over())

    handlers = {"ping": ping, "metrics": metrics, "streams": streams, **relay.handlers}
    await first_of(serve(), front.run(), feed_live_page(), pipe.run(handlers))


if __name__ == "__main__":
    run_to_exit(run_worker(read_parent_config(WorkerConfig)))
