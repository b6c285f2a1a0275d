"""The HTTP port of a node, or of the nodes in one pod: probes and metrics."""

import asyncio
import os
from typing import TYPE_CHECKING

from pdserve.common.errors import UserError
from pdserve.common.registry.records import NodeState
from pdserve.common.settings import NodeSettings
from pdserve.common.wire.channels import join_address

if TYPE_CHECKING:
    from pdserve.common.node_metrics import Nodes


async def serve_probes(settings: NodeSettings, nodes: "Nodes", expected: int) -> None:
    """Runs until cancelled. `nodes` gives those that have started."""
    if settings.http_port is None:
        await asyncio.Future()
    # Most nodes have no such port, and these take nearly as long to import as the rest of the node.
    from aiohttp import web
    from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

    from pdserve.common.node_metrics import NodeMetrics

    registry = CollectorRegistry()
    registry.register(NodeMetrics(nodes))

    async def live(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def health(_: web.Request) -> web.Response:
        ready = sum(report.state == NodeState.READY for _, report in nodes())
        return web.Response(status=200 if ready >= expected else 503, text=f"{ready} of {expected} nodes are ready\n")

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    app = web.Application()
    app.add_routes([web.get("/live", live), web.get("/health", health), web.get("/metrics", metrics)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, settings.node_host, settings.http_port).start()
        await asyncio.Future()
    except OSError as error:
        address = join_address(settings.node_host, settings.http_port or 0)
        # asyncio's own message repeats the address. A name that does not resolve has a negative errno.
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or error
        raise UserError(f"cannot listen on {address}: {reason}") from error
    finally:
        await runner.cleanup()
