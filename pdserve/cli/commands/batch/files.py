"""Reads a batch's input file and writes its output file, which is also the only record of what is done."""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from pdserve.common.errors import UserError

_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
_ID_PREFIX = "batch_req_"
_OUTPUT_LINE_START = f'{{"id": "{_ID_PREFIX}'.encode()


@dataclass(frozen=True, slots=True)
class Request:
    id: str  # A hash of the other fields. A rerun matches saved answers to requests by it.
    custom_id: str | int
    route: str
    body: bytes


def read_requests(path: Path) -> list[Request]:
    """Reads and checks the whole file, so that a bad line is found before anything is sent."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line_number}: the text is not UTF-8; save the file as UTF-8") from None
    requests: dict[str | int, Request] = {}
    # `splitlines` would also split at characters that JSON allows inside strings, such as U+2028.
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            request = _parse_request(json.loads(line))
            if request.custom_id in requests:
                raise ValueError(f"an earlier line also has the custom_id {request.custom_id!r}")
            requests[request.custom_id] = request
        except json.JSONDecodeError as error:
            problem = f"{error.msg} at column {error.colno}; each line must be one whole JSON object"
            raise UserError(f"{path}, line {number}: {problem}") from None
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {number}: {error}") from None
    if not requests:
        raise UserError(f"{path} has no requests")
    return list(requests.values())


def _parse_request(line: object) -> Request:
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
    return Request(id=_ID_PREFIX + digest[:32], custom_id=custom_id, route=route, body=json.dumps(fields).encode())


class Results:
    """The output file. Opening it keeps its answers, and drops its failures and any line that a crash cut off."""

    def __init__(self, path: Path, requests: list[Request]) -> None:
        self.answered: set[str] = set()
        self.failures: list[str] = []
        self._path = path
        try:
            self._file: BinaryIO = path.open("ab")
            if path.is_file():  # A pipe or a terminal has no earlier answers to read.
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._load_earlier_answers({request.id for request in requests})
        except BlockingIOError:
            raise UserError(f"another run is writing {path}") from None
        except OSError as error:
            raise self._write_error(error) from None

    @property
    def num_done(self) -> int:
        return len(self.answered) + len(self.failures)

    def add(self, request: Request, status: int, body: dict[str, Any]) -> None:
        response = {"status_code": status, "request_id": body.get("id", request.id), "body": body}
        error = None if status == 200 else {name: body["error"].get(name) for name in ("code", "message")}
        line = {"id": request.id, "custom_id": request.custom_id, "response": response, "error": error}
        try:
            self._file.write(json.dumps(line, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
            self._file.flush()
        except OSError as cause:
            raise self._write_error(cause) from None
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
            raise self._write_error(error) from None

    def _load_earlier_answers(self, request_ids: set[str]) -> None:
        """Adds the file's answers to `answered`, and rewrites the file without its other lines."""
        keep = []
        with self._path.open("rb") as old:
            for number, line in enumerate(old, 1):
                answered_id = self._answered_id(line, number, request_ids)
                keep.append(answered_id is not None)
                if answered_id is not None:
                    self.answered.add(answered_id)
            if not all(keep):
                old.seek(0)
                self._replace_file(line for line, is_kept in zip(old, keep, strict=True) if is_kept)

    def _answered_id(self, line: bytes, number: int, request_ids: set[str]) -> str | None:
        """Returns the id of the request that a line answers, or None for a line to drop.

        Raises if this batch cannot have written the line, so that some other file is never overwritten.
        """
        is_whole = line.endswith(b"\n")
        starts_like_ours = _OUTPUT_LINE_START.startswith(line[: len(_OUTPUT_LINE_START)])
        if not line.strip() or (starts_like_ours and not is_whole):
            return None
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
            result = json.loads(line)
            request_id: str = result["id"]
            if result["response"]["status_code"] != 200 and request_id.startswith(_ID_PREFIX):
                return None
            if request_id in request_ids and is_whole:
                return request_id
        raise UserError(f"{self._path}, line {number}, is no answer to one of these requests; choose another -o")

    def _replace_file(self, lines: Iterable[bytes]) -> None:
        """Writes a new file and renames it over the old one, so that an interruption loses no answer."""
        target = self._path.resolve()
        descriptor, temporary_name = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
        temporary = Path(temporary_name)
        new = os.fdopen(descriptor, "ab")
        try:
            fcntl.flock(new, fcntl.LOCK_EX)
            new.writelines(lines)
            new.flush()
            os.fsync(new)
            shutil.copymode(target, temporary)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
        self._file.close()
        self._file = new

    def _write_error(self, error: OSError) -> UserError:
        return UserError(f"cannot write {self._path}: {error.strerror}")
