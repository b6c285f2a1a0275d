"""A web server on loopback, from which a router fetches media."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

from aiohttp import web


@asynccontextmanager
async def file_server(handler, host="127.0.0.1"):
    """Yields the server's `port`, and the `requests` that it has had."""
    requests = []

    async def record(request):
        requests.append(request)
        return await handler(request)

    runner = web.ServerRunner(web.Server(record, access_log=None, handler_cancellation=True), shutdown_timeout=0.01)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, 0).start()
        yield SimpleNamespace(port=runner.addresses[0][1], requests=requests)
    finally:
        await runner.cleanup()
