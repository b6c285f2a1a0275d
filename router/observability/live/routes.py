"""Serves the live page, which is static and holds no data, and the figures that it asks for, which need a secret."""

import asyncio
import base64
import hashlib
import hmac
import secrets
import time
from collections.abc import Callable
from importlib.resources import files

import msgspec
from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import HTMLResponse

from pdserve.common.settings import RouterSettings
from pdserve.router.api.errors import ApiError
from pdserve.router.api.guards.auth import require_admin, require_bearer
from pdserve.router.nodes.view import NodeView
from pdserve.router.observability.events import EventKind, Events
from pdserve.router.observability.live.latency import WINDOW_S, Latencies
from pdserve.router.observability.live.timeline import INTERVAL_S, KEPT_S, Timeline

_EVENTS_SHOWN = 100
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", "Referrer-Policy": "no-referrer"}


class LivePage:
    def __init__(
        self, views: Callable[[], list[NodeView]], events: Events, latencies: Latencies, settings: RouterSettings
    ) -> None:
        self._views = views
        self._events = events
        self._latencies = latencies
        self._slo_ttft_ms = settings.slo_ttft_ms
        self._slo_itl_ms = settings.slo_itl_ms
        self._timeline = Timeline()
        self._id = secrets.token_hex(8)  # A page that sees this change knows that its router has been replaced.

    async def run(self) -> None:
        while True:
            self.sample(time.time(), time.monotonic())
            await asyncio.sleep(INTERVAL_S)

    def sample(self, wall_time: float, now: float) -> None:
        latency = self._latencies.window(now, slo_ttft_ms=self._slo_ttft_ms, slo_itl_ms=self._slo_itl_ms)
        self._timeline.sample(wall_time, self._views(), latency)

    def routes(self, admin_token: str) -> APIRouter:
        routes = APIRouter()
        page, policy = _assemble_page()
        # A link ends up in scrollback and browser history, so its key can only view, and not drain or scale.
        key = hmac.new(admin_token.encode(), b"live page", "sha256").hexdigest()[:32]
        is_admin = require_admin(admin_token)
        has_key = require_bearer(key)

        async def require_viewer(request: Request) -> None:
            try:
                await has_key(request)
            except ApiError:
                await is_admin(request)

        @routes.get("/ui")
        async def show() -> Response:
            return HTMLResponse(page, headers={**_HEADERS, "Content-Security-Policy": policy})

        @routes.get("/admin/live/key", dependencies=[Depends(is_admin)])
        async def give_key() -> dict[str, str]:
            return {"key": key}

        @routes.get("/admin/live", dependencies=[Depends(require_viewer)])
        async def figures(since: float = 0.0) -> Response:
            return Response(self.encode(since), media_type="application/json", headers=_HEADERS)

        return routes

    def encode(self, since: float) -> bytes:
        events = self._events.in_order()
        return msgspec.json.encode(
            {
                "id": self._id,
                "time": self._timeline.time,
                "interval_s": INTERVAL_S,
                "kept_s": KEPT_S,
                "window_s": WINDOW_S,
                "slo": {"ttft_ms": self._slo_ttft_ms, "itl_ms": self._slo_itl_ms},
                "models": sorted({view.member.served_model_name for view in self._views()}),
                "samples": self._timeline.samples(since),
                "nodes": self._timeline.nodes(since),
                "decisions": [event for event in events if event.kind == EventKind.PLAN][-_EVENTS_SHOWN:],
                "events": [event for event in events if event.kind != EventKind.PLAN][-_EVENTS_SHOWN:],
            }
        )


def _assemble_page() -> tuple[str, str]:
    """Returns the page and its Content-Security-Policy.

    The page is one document, so that its parts cannot come from routers of different versions.
    """

    def read(*names: str) -> str:
        folder = files("pdserve.router.observability.live")
        return "".join((folder / name).read_text(encoding="utf-8") for name in names)

    def allow(source: str) -> str:
        digest = hashlib.sha256(source.encode()).digest()
        return f"'sha256-{base64.b64encode(digest).decode()}'"

    style = read("page.css")
    script = read("charts.js", "page.js")
    page = read("page.html").replace("<style></style>", f"<style>{style}</style>")
    page = page.replace('<script type="module"></script>', f'<script type="module">{script}</script>')
    policy = (
        f"default-src 'none'; style-src {allow(style)}; script-src {allow(script)}; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    return page, policy
