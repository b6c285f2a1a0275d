"""Sends a batch's requests side by side, waits out limits and outages, and shows the progress."""

import asyncio
import json
import random
import sys
import time
from typing import Any

import aiohttp

from pdserve.cli.address import unreachable
from pdserve.cli.api_client import Api
from pdserve.cli.commands.batch.files import Request, Results
from pdserve.common.runtime.tasks import first_of

_OUTAGE_S = 60.0  # long enough for a router to restart
_MAX_PAUSE_S = 60.0
_LOG_INTERVAL_S = 5.0


async def send_all(api: Api, requests: list[Request], results: Results, max_concurrency: int) -> None:
    left = (request for request in requests if request.id not in results.answered)
    async with api.session() as http:
        sender = _Sender(api, http)

        async def work() -> None:
            for request in left:
                results.add(request, *await sender.send(request))

        workers = [asyncio.create_task(work()) for _ in range(max_concurrency)]
        try:
            await first_of(
                asyncio.wait(workers, return_when=asyncio.FIRST_EXCEPTION), _show(results, len(requests), sender)
            )
        finally:
            for worker in workers:
                worker.cancel()
            endings = await asyncio.gather(*workers, return_exceptions=True)
    for ending in endings:
        if isinstance(ending, Exception):
            raise ending


class _Sender:
    def __init__(self, api: Api, http: aiohttp.ClientSession) -> None:
        self.trouble = ""
        self._api = api
        self._http = http
        self._was_reached = False  # A wrong address fails at once.

    async def send(self, request: Request) -> tuple[int, dict[str, Any]]:
        """Returns what is the request's own outcome. A fault that would meet every request raises `UserError`."""
        give_up_at = None
        while True:
            status = 0
            pause_s = 1.0
            try:
                url = self._api.url + request.route
                async with self._http.post(url, data=request.body, allow_redirects=False) as response:
                    status = response.status
                    content = await response.read()
            except (aiohttp.ClientError, TimeoutError) as error:
                status = 0
                failure = unreachable(self._api.url, error)
                if not self._was_reached:
                    raise failure from error
            else:
                self._was_reached, failure = True, self._api.refusal(status, content)
                if status not in (429, 502, 503, 504):
                    if status == 401 or (body := _answer(status, content)) is None:
                        raise failure
                    self.trouble = ""
                    return status, body
                if (asked := response.headers.get("Retry-After", "")).isdecimal():
                    pause_s = min(max(int(asked), pause_s), _MAX_PAUSE_S)
            # A limit lifts by itself, however long it takes.
            give_up_at = None if status == 429 else give_up_at or time.monotonic() + _OUTAGE_S
            if give_up_at and time.monotonic() > give_up_at:
                raise failure
            self.trouble = "; waiting out a 429" if status == 429 else "; waiting for the cluster"
            await asyncio.sleep(pause_s * random.uniform(1, 1.5))


def _answer(status: int, content: bytes) -> dict[str, Any] | None:
    try:
        body = json.loads(content)
    except ValueError:
        return None
    return body if isinstance(body, dict) and (status == 200 or isinstance(body.get("error"), dict)) else None


async def _show(results: Results, total: int, sender: _Sender) -> None:
    on_terminal = sys.stderr.isatty()
    began = time.monotonic()
    earlier = len(results.answered)
    try:
        while True:
            done = len(results.answered) + len(results.failures)
            line = f"{done} of {total} done, {len(results.failures)} failed"
            if done > earlier:
                rate = (done - earlier) / (time.monotonic() - began)
                line += f", {rate:.1f} a second, about {(total - done) / rate:.0f} s left"
            line += sender.trouble
            print(f"\r{line}\x1b[K" if on_terminal else f"{line}\n", end="", file=sys.stderr, flush=True)
            await asyncio.sleep(0.25 if on_terminal else _LOG_INTERVAL_S)
    finally:
        if on_terminal:
            print("\r\x1b[K", end="", file=sys.stderr)
