"""Sends a batch's requests concurrently, retries through rate limits and outages, and shows the progress."""

import asyncio
import io
import json
import random
import sys
import time
from typing import Any

import aiohttp

from pdserve.cli.client.address import unreachable_error
from pdserve.cli.client.openai_api import OpenAiApi
from pdserve.cli.commands.batch.files import Request, Results

_RETRIED_STATUSES = (429, 502, 503, 504)
_MAX_OUTAGE_S = 60.0  # This is long enough for a router to restart.
_MIN_RETRY_DELAY_S = 1.0
_MAX_RETRY_DELAY_S = 60.0
_TERMINAL_REFRESH_S = 0.25
_LOG_INTERVAL_S = 5.0


async def send_all(api: OpenAiApi, requests: list[Request], results: Results, *, max_concurrency: int) -> None:
    """Sends the requests that `results` has no answer to, and adds each outcome to it."""
    unanswered = (request for request in requests if request.id not in results.answered)

    async def work(sender: _Sender) -> None:
        for request in unanswered:  # All workers draw from this one generator.
            status, body = await sender.send(request)
            results.add(request, status, body)

    try:
        async with api.session() as http, asyncio.TaskGroup() as tasks:
            sender = _Sender(api, http)
            progress = tasks.create_task(_show_progress(results, len(requests), sender))
            workers = [tasks.create_task(work(sender)) for _ in range(max_concurrency)]
            await asyncio.wait(workers)
            progress.cancel()
    except ExceptionGroup as errors:
        # Workers that fail together have the same cause, so the user is shown only the first error.
        raise errors.exceptions[0] from None


class _Sender:
    def __init__(self, api: OpenAiApi, http: aiohttp.ClientSession) -> None:
        self.retry_reason: str | None = None  # The progress line shows this.
        self._api = api
        self._http = http
        # A connection error is retried only once the server has answered, so that a wrong address fails at once.
        self._has_reached_server = False

    async def send(self, request: Request) -> tuple[int, dict[str, Any]]:
        """Returns the status and body of the response. Raises `UserError` for a fault that would fail every request."""
        url = self._api.url + request.route
        outage_deadline_s = None
        while True:
            is_rate_limited = False
            delay_s = _MIN_RETRY_DELAY_S
            try:
                # aiohttp sends a file in pieces, and warns of plain bytes that are as large as a photo.
                async with self._http.post(url, data=io.BytesIO(request.body), allow_redirects=False) as response:
                    content = await response.read()
            except (aiohttp.ClientError, TimeoutError) as error:
                failure = unreachable_error(self._api.url, error)
                if not self._has_reached_server:
                    raise failure from error
            else:
                self._has_reached_server = True
                if response.status not in _RETRIED_STATUSES:
                    body = _parse_body(response.status, content)
                    if response.status == 401 or body is None:
                        raise self._api.response_error(response.status, content)
                    self.retry_reason = None
                    return response.status, body
                failure = self._api.response_error(response.status, content)
                is_rate_limited = response.status == 429
                retry_after = response.headers.get("Retry-After", "")
                if retry_after.isdecimal():
                    delay_s = min(max(int(retry_after), _MIN_RETRY_DELAY_S), _MAX_RETRY_DELAY_S)

            if is_rate_limited:
                outage_deadline_s = None  # A rate limit always lifts in the end, so waiting for it has no deadline.
            elif outage_deadline_s is None:
                outage_deadline_s = time.monotonic() + _MAX_OUTAGE_S
            elif time.monotonic() > outage_deadline_s:
                raise failure
            self.retry_reason = "waiting out a 429" if is_rate_limited else "waiting for the cluster"
            await asyncio.sleep(delay_s * random.uniform(1, 1.5))


def _parse_body(status: int, content: bytes) -> dict[str, Any] | None:
    """Returns None unless the content is an answer or an error in the OpenAI API's format."""
    try:
        body = json.loads(content)
    except ValueError:
        return None
    if not isinstance(body, dict):
        return None
    if status != 200 and not isinstance(body.get("error"), dict):
        return None
    return body


async def _show_progress(results: Results, total: int, sender: _Sender) -> None:
    on_terminal = sys.stderr.isatty()
    start_s = time.monotonic()
    done_at_start = results.num_done
    try:
        while True:
            done = results.num_done
            line = f"{done} of {total} done, {len(results.failures)} failed"
            if done > done_at_start:
                rate = (done - done_at_start) / (time.monotonic() - start_s)
                line += f", {rate:.1f} a second, about {(total - done) / rate:.0f} s left"
            if sender.retry_reason:
                line += f"; {sender.retry_reason}"
            if on_terminal:
                _replace_line(line)
                await asyncio.sleep(_TERMINAL_REFRESH_S)
            else:
                print(line, file=sys.stderr, flush=True)
                await asyncio.sleep(_LOG_INTERVAL_S)
    finally:
        if on_terminal:
            _replace_line("")


def _replace_line(text: str) -> None:
    """Overwrites the terminal's current line."""
    print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)
