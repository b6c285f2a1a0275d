"""A real Redis in a child process, which tests can kill, freeze and start again, empty, at the same address."""

import contextlib
import os
import signal
import subprocess

import redis

from tests.support.client import wait_until
from tests.support.etcd import BIN
from tests.support.ports import free_port
from tests.support.processes import start_child

PASSWORD = "redis-secret"


class RedisServer:
    """`flags` are Redis's own, and may open other ways in than `url`."""

    def __init__(self, folder, *flags):
        self._folder, self._port, self._flags = folder, free_port(), flags
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self._port}/0"
        self.client = redis.Redis.from_url(self.url)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        flags = ["--bind", "127.0.0.1", "--port", self._port, "--save", "", "--requirepass", PASSWORD]
        self._process = start_child(
            [BIN / "redis-server", *flags, *self._flags], cwd=self._folder, stdout=subprocess.DEVNULL
        )
        wait_until(self._answers, what="Redis")

    def kill(self):
        self._process.kill()
        self._process.wait()

    @contextlib.contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def _answers(self):
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()
