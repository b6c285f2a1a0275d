"""Installs one commit of pdserve, and runs its `pdctl` as a user would."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.client import wait_until
from tests.support.processes import start_child

ROOT = Path(__file__).resolve().parents[2]
RELEASED_COMMIT = "1651ee6"
SAMPLES = Path(__file__).with_name("0.1.0")


def check_out(commit, folder):
    folder.mkdir(parents=True)
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def install(source, folder):
    """Installs the wheel of `source` in a new environment, which borrows its dependencies from this one."""
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=source, check=True)
    venv.create(folder)
    (wheel,) = folder.glob("*.whl")
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
    subprocess.run([*pip, "install", "--quiet", "--no-index", "--no-deps", wheel], check=True)
    libraries = [path for path in sys.path if path.endswith("site-packages")]
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    (site_packages / "dependencies.pth").write_text("\n".join(libraries))
    return Pdctl([folder / "bin" / "pdctl"], folder)


class Pdctl:
    def __init__(self, command, folder):
        self.command = command
        self._folder = folder
        self._num_started = 0

    def run(self, *arguments):
        done = subprocess.run([*self.command, *map(str, arguments)], capture_output=True, text=True, cwd=self._folder)
        assert done.returncode == 0, done.stderr
        return done.stdout

    @contextlib.contextmanager
    def running(self, *arguments):
        self._num_started += 1
        log = self._folder / f"{arguments[0]}-{self._num_started}.log"
        with log.open("wb") as file:
            # Threads that share a core would spin for each other.
            env = {"OMP_NUM_THREADS": "1", **os.environ}
            process = start_child([*self.command, *arguments], stdout=file, stderr=file, cwd=self._folder, env=env)
        try:
            yield Server(process, log)
        finally:
            process.kill()
            process.wait()


class Server:
    def __init__(self, process, log):
        self.process = process
        self.log = log

    def expect(self, pattern):
        wait_until(lambda: re.search(pattern, self.log.read_text()) or self.process.poll() is not None, 180, pattern)
        found = re.search(pattern, self.log.read_text())
        assert found, self.log.read_text()
        return found

    @property
    def url(self):
        return self.expect(r"(?:listening on|ready at) (http://[\d.]+:\d+)")[1]

    def call(self, method, route, body=None, key=None):
        """Returns the status, and the body as JSON where it is that."""
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        with contextlib.closing(http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=120)) as connection:
            connection.request(method, route, None if body is None else json.dumps(body), headers)
            response = connection.getresponse()
            content = response.read()
        is_json = response.getheader("Content-Type", "").startswith("application/json")
        return response.status, json.loads(content) if is_json else content

    def wait_until_healthy(self):
        wait_until(lambda: self.call("GET", "/health")[0] == 200, 180, "the router to have a node")
