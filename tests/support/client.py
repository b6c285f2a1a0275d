"""A streaming client that records each token and when it came."""

import contextlib
import http.client
import json
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from pdserve.common.sampling import Sampling


def wait_until(condition, timeout_s=60, what=None, pause_s=0.005):
    deadline = time.monotonic() + timeout_s
    while True:
        began = time.monotonic()
        if result := condition():
            return result
        now = time.monotonic()
        assert now < deadline, f"timed out waiting for {what or condition}"
        time.sleep(min(pause_s + 8 * (now - began), 0.05))  # A costly check must leave the cores to what it waits for.


def wait_for_more(answers, tokens):
    """All count from now: waits in turn would add up, and a stream could end before the test is done with it."""
    for answer, goal in [(answer, len(answer.tokens) + tokens) for answer in answers]:
        answer.started(goal)


def post(url, body, route="/v1/completions"):
    """Returns the connection, with the request sent."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=200)
    connection.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
    return connection


@contextlib.contextmanager
def steady_traffic(url, clients=4):
    """Yields the list of answers so far. On leaving, every one of them has ended without an error."""
    answers, stop = [], threading.Event()

    def run():
        while not stop.is_set():
            answers.append(answer := Answer(url, random.choices(range(256), k=60), 200))
            answer.join()

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(run) for _ in range(clients)]
        try:
            yield answers
        finally:
            stop.set()
    assert [each.result() for each in running] and all(answer.result() for answer in answers)


class Answer:
    """A completion, which is read in the background from the moment it is made."""

    route = "/v1/completions"
    media = ()

    def __init__(self, url, prompt, max_tokens, sampling=None, **fields):
        self.prompt, self.max_tokens, self.sampling = prompt, max_tokens, sampling or Sampling()
        self.tokens, self.times = [], []
        self.finish_reason = self.error = self.status = self.headers = None
        self.disconnected = False
        body = {
            **self._prompt_fields(),
            "max_tokens": max_tokens,
            "stream": True,
            "return_token_ids": True,
            "ignore_eos": True,
        }
        body |= {name: getattr(self.sampling, name) for name in ("temperature", "top_k", "top_p", "seed")}
        self.began = time.monotonic()
        self._connection = post(url, body | fields, self.route)
        self._socket = self._connection.sock
        self._thread = threading.Thread(target=self._read, daemon=True)
        self._thread.start()

    @property
    def ended(self):
        return not self._thread.is_alive()

    @property
    def ttft_s(self):
        return self.times[0] - self.began

    def longest_gap_s(self, since=0.0):
        return max(b - a for a, b in zip(self.times, self.times[1:], strict=False) if b > since)

    def started(self, tokens=1):
        wait_until(lambda: len(self.tokens) >= tokens or self.ended, what="tokens")
        assert len(self.tokens) >= tokens, self.error
        return self

    def wait(self, timeout_s):
        """Returns whether the stream has ended within that time."""
        self._thread.join(timeout_s)
        return self.ended

    def join(self):
        assert self.wait(200), "the stream never ended"
        return self

    def result(self):
        assert self.join().finish_reason and not self.error, f"after {len(self.tokens)} tokens: {self.error}"
        assert len(self.tokens) == self.max_tokens or self.finish_reason == "stop"
        return self.tokens

    def disconnect(self):
        self.disconnected = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.join()

    def _prompt_fields(self):
        return {"prompt": self.prompt}

    def _read(self):
        try:
            response = self._connection.getresponse()
            self.status, self.headers = response.status, response.headers
            if response.status != 200:
                self.error = json.load(response)["error"]["message"]
            for line in response:
                if line.startswith(b"data: {"):
                    self._take(json.loads(line[6:]))
        except (OSError, ValueError, http.client.HTTPException) as error:
            self.error = repr(error)
        finally:
            self._connection.close()

    def _take(self, chunk):
        if "error" in chunk:
            self.error = chunk["error"]["message"]
            return
        (choice,) = chunk["choices"]
        tokens = choice.get("token_ids") or []  # A chat's first chunk has only the role.
        self.times += [time.monotonic()] * len(tokens)
        self.tokens += tokens
        self.finish_reason = choice["finish_reason"]
