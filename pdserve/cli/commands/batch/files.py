"""The two files of a batch. The output is also the record of what is done, so there is no state beside it."""

import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from pdserve.common.errors import UserError

_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
_LINE_START = b'{"id": "batch_req_'


@dataclass(frozen=True, slots=True)
class Request:
    id: str  # a hash of the rest, by which a rerun tells that an answer is to this very request
    custom_id: str | int
    route: str
    body: bytes


def read_requests(path: Path) -> list[Request]:
    """Checks the whole file before anything is sent."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line_number}: the text is not UTF-8; save the file as UTF-8") from None
    requests: dict[str | int, Request] = {}
    for number, line in enumerate(text.split("\n"), 1):  # `splitlines` would also split inside strings.
        try:
            if line.strip():
                request = _request(json.loads(line))
                if requests.setdefault(request.custom_id, request) is not request:
                    raise ValueError(f"an earlier line also has the custom_id {request.custom_id!r}")
        except json.JSONDecodeError as error:
            problem = f"{error.msg} at column {error.colno}; each line must be one whole JSON object"
            raise UserError(f"{path}, line {number}: {problem}") from None
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {number}: {error}") from None
    if not requests:
        raise UserError(f"{path} has no requests")
    return list(requests.values())


def _request(line: object) -> Request:
    if not isinstance(line, dict):
        raise ValueError("each line must be one JSON object, with custom_id, method, url and body")
    custom_id = line.get("custom_id")
    route = line.get("url")
    body = line.get("body")
    if not isinstance(custom_id, str | int) or custom_id == "":
        raise ValueError("custom_id must be a string that names the request")
    if str(line.get("method") or "POST").upper() != "POST":
        raise ValueError(f"method must be POST, not {line['method']!r}")
    if route not in _ROUTES:
        raise ValueError(f"url must be one of {', '.join(_ROUTES)}, not {route!r}")
    if not isinstance(body, dict):
        raise ValueError("body must be an object, with the request's fields")
    fields = {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
    digest = hashlib.sha256(json.dumps([custom_id, route, fields], sort_keys=True).encode()).hexdigest()
    return Request(f"batch_req_{digest[:32]}", custom_id, route, json.dumps(fields).encode())


class Results:
    """Keeps the answers that the file has. Lines of failures, and a line cut off by a crash, are dropped."""

    def __init__(self, path: Path, requests: list[Request]) -> None:
        self.answered: set[str] = set()
        self.failures: list[str] = []
        self._path = path
        try:
            self._file: BinaryIO = path.open("ab")
            if path.is_file():  # and not a pipe or a terminal
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._continue({request.id for request in requests})
        except BlockingIOError:
            raise UserError(f"another run is writing {path}") from None
        except OSError as error:
            raise self._cannot_write(error) from None

    def add(self, request: Request, status: int, body: dict[str, Any]) -> None:
        response = {"status_code": status, "request_id": body.get("id", request.id), "body": body}
        error = None if status == 200 else {name: body["error"].get(name) for name in ("code", "message")}
        line = {"id": request.id, "custom_id": request.custom_id, "response": response, "error": error}
        try:
            self._file.write(json.dumps(line, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
            self._file.flush()
        except OSError as cause:
            raise self._cannot_write(cause) from None
        if error:
            self.failures.append(f"{request.custom_id!r} got {status}, {error['message']!r}")
        else:
            self.answered.add(request.id)

    def close(self) -> None:
        try:
            with self._file:
                if self._path.is_file():
                    os.fsync(self._file)
        except OSError as error:
            raise self._cannot_write(error) from None

    def _continue(self, wanted: set[str]) -> None:
        with self._path.open("rb") as old:
            keep = [self._take(line, number, wanted) for number, line in enumerate(old, 1)]
            if all(keep):
                return
            # A copy takes the file's place in one step, so an interruption here loses nothing either.
            target = self._path.resolve()
            descriptor, name = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
            new = os.fdopen(descriptor, "ab")
            try:
                fcntl.flock(new, fcntl.LOCK_EX)
                old.seek(0)
                new.writelines(line for line, kept in zip(old, keep, strict=True) if kept)
                new.flush()
                os.fsync(new)
                shutil.copymode(target, name)
                Path(name).replace(target)
            finally:
                Path(name).unlink(missing_ok=True)
        self._file.close()
        self._file = new

    def _take(self, line: bytes, number: int, wanted: set[str]) -> bool:
        if not line.strip() or (not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)])):
            return False
        try:
            result = json.loads(line)
            if result["response"]["status_code"] != 200 and result["id"].startswith("batch_req_"):
                return False
            if result["id"] in wanted and line.endswith(b"\n"):
                self.answered.add(result["id"])
                return True
        except (ValueError, KeyError, TypeError, AttributeError):
            pass
        raise UserError(f"{self._path}, line {number}, is no answer to one of these requests; choose another -o")

    def _cannot_write(self, error: OSError) -> UserError:
        return UserError(f"cannot write {self._path}: {error.strerror}")
