"""A stand-in for the Hugging Face hub on loopback, for the real client. It has one repository, org/model."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

NAME = "org/model"


class Hub:
    def __init__(self):
        self.commits = {}  # each one's files
        self.main = None
        self.downloads = []
        self.endpoint = None

    def push(self, folder, *, to_main=True):
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = f"{len(self.commits) + 1:x}" * 40
        self.commits[commit] = files
        if to_main:
            self.main = commit
        return commit

    def downloaded_weights(self):
        return sorted(name for name in self.downloads if name.endswith(".safetensors"))

    def answer(self, method, path):
        """Returns the body and the headers. A `LookupError` is a 404."""
        is_api = path.startswith("/api/")
        route, revision, name = [*path.partition(NAME)[2].split("/", 3)[1:], "", "", ""][:3]
        commit = self.main if revision in ("", "main") else revision
        files = self.commits[commit]
        if not is_api:
            if method == "GET":
                self.downloads.append(name)
            return files[name], {"X-Repo-Commit": commit, "ETag": _oid(files[name])}
        if route == "tree":
            reply = [
                {"type": "file", "path": name, "size": len(data), "oid": _oid(data)} for name, data in files.items()
            ]
        else:
            reply = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return json.dumps(reply).encode(), {}


def _oid(data):
    return hashlib.sha1(data).hexdigest()


@contextlib.contextmanager
def running_hub(cache):
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            try:
                body, headers = hub.answer(self.command, unquote(urlsplit(self.path).path))
            except LookupError:
                self.send_error(404)
                return
            self.send_response(200)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = hub.endpoint = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        with patch.multiple(
            constants,
            ENDPOINT=endpoint,
            HUGGINGFACE_CO_URL_TEMPLATE=endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            HF_HUB_CACHE=str(cache),
            HF_HUB_OFFLINE=False,
            HF_HUB_DISABLE_TELEMETRY=True,
        ):
            try:
                yield hub
            finally:
                server.shutdown()
