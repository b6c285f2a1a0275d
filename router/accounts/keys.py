"""Reads the API keys and follows changes to their file. After it is read, a key is known only by its digest."""

import asyncio
import hashlib
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from pdserve.common.errors import UserError
from pdserve.common.yaml_file import read_yaml

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
LIMIT_KINDS = ("requests", "tokens")

_FIELDS = ("key", "name", "cache_group", *(f"{kind}_per_minute" for kind in LIMIT_KINDS))
_MAX_LIMIT = 10**12


@dataclass(frozen=True)
class ApiKey:
    name: str = ""
    # The rate limits, by kind. A kind that is absent has no limit.
    per_minute: dict[str, int] = field(default_factory=dict)
    # Keys of one group share cached prefixes. A key without a group shares them with nobody.
    cache_group: str = ""


def digest_of(key: bytes) -> str:
    return hashlib.sha256(b"pdserve key\0" + key).hexdigest()


def tenant_of(digest: str) -> int:
    """Returns the number by which nodes know an API key. It is 0 if there is no key."""
    return int(digest[:16] or "0", 16)


def cache_scope_of(digest: str, key: ApiKey) -> str:
    return f"group {key.cache_group}" if key.cache_group else f"key {digest}"


class ApiKeys:
    """The key given by `--api-key`, together with the keys in `--api-keys-file`."""

    def __init__(self, api_key: str | None, path: str | None) -> None:
        self.required = bool(api_key or path)
        self._from_flag = {digest_of(api_key.encode()): ApiKey()} if api_key else {}
        self._path = path
        self._last_warning = ""
        self.by_digest = self._from_flag | (read_keys(path) if path else {})

    async def follow_file(self, *, interval_s: float = 2.0, settle_s: float = 0.2) -> None:
        """Applies changes to the file until it is cancelled, so that keys are added or revoked without a restart."""
        if self._path and not self.by_digest:
            log.warning("%s has no keys, so every request is refused", self._path)
        while self._path:
            await asyncio.sleep(interval_s)
            keys = await asyncio.to_thread(self._read_again, self._path)
            if keys == self.by_digest:
                continue
            # An editor empties or removes the file for a moment while it saves, so a change has to be seen twice.
            await asyncio.sleep(settle_s)
            if keys == await asyncio.to_thread(self._read_again, self._path):
                log.info("%s has changed; there are now %d keys", self._path, len(keys))
                self.by_digest = keys
        await asyncio.Future()

    def _read_again(self, path: str) -> dict[str, ApiKey]:
        """A file with a mistake adds and changes no key. But a key that is nowhere in such a file is still revoked."""
        if not os.path.exists(os.path.expanduser(path)):  # noqa: PTH110, PTH111 (the methods of `Path` can raise)
            self._warn_once(f"{path} is gone, so its keys are revoked")
            return self._from_flag
        try:
            content = read_yaml(path)
        except UserError as error:
            self._warn_once(f"the keys stay as they were: {error}")
            return self.by_digest
        try:
            keys = _parse_keys(content, path)
        except UserError as error:
            self._warn_once(f"the keys that the file still has stay as they were: {error}")
            listed = {digest_of(text.encode(errors="replace")) for text in _strings_in(content)}
            return self._from_flag | {digest: key for digest, key in self.by_digest.items() if digest in listed}
        self._last_warning = ""
        return self._from_flag | keys

    def _warn_once(self, warning: str) -> None:
        if warning != self._last_warning:
            log.warning("%s", warning)
        self._last_warning = warning


def _strings_in(content: object) -> Iterator[str]:
    """Yields the string values of a YAML document. It visits each container once, since aliases can make cycles."""
    visited: set[int] = set()
    pending = [content]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict | list) and id(value) not in visited:
            visited.add(id(value))
            pending += value.values() if isinstance(value, dict) else value


def read_keys(path: str) -> dict[str, ApiKey]:
    """Returns the keys in a file, by their digests."""
    return _parse_keys(read_yaml(path), path)


def _parse_keys(content: object, path: str) -> dict[str, ApiKey]:
    """No error quotes the file, because a secret key may have been written in the wrong place."""
    if content is None:  # The file is empty, or has only comments.
        return {}
    if not isinstance(content, dict) or "version" not in content or content.keys() - {"version", "keys"}:
        raise UserError(f"{path} must have 'version: {FORMAT_VERSION}' and a list named 'keys', and nothing else")
    if content["version"] != str(FORMAT_VERSION):
        raise UserError(f"{path} is not of version {FORMAT_VERSION}, the only one that this release reads")
    entries = content.get("keys") or []
    if not isinstance(entries, list):
        raise UserError(f"{path}: 'keys' must be a list, with '- key: ...' for each")
    keys: dict[str, ApiKey] = {}
    for number, entry in enumerate(entries, 1):
        try:
            digest, key = _parse_entry(entry)
            if digest in keys:
                raise ValueError("an earlier entry has the same key")
            keys[digest] = key
        except ValueError as error:
            raise UserError(f"{path}, entry {number}: {error}") from None
    return keys


def _parse_entry(entry: object) -> tuple[str, ApiKey]:
    if not isinstance(entry, dict) or entry.keys() - set(_FIELDS):
        raise ValueError(f"its fields must be among {', '.join(_FIELDS)}")
    key = entry.get("key")
    name = entry.get("name") or ""
    if not isinstance(key, str) or not re.fullmatch(r"[!-~]+", key):
        raise ValueError("key must be ASCII text without spaces")
    if not isinstance(name, str):
        raise ValueError("name must be text")
    cache_group = entry.get("cache_group") or ""
    if not isinstance(cache_group, str):
        raise ValueError("cache_group must be text")
    per_minute = {}
    for kind in LIMIT_KINDS:
        limit = entry.get(f"{kind}_per_minute")
        if limit is None:
            continue
        if not re.fullmatch(r"[0-9]+(_[0-9]+)*", str(limit)) or not 0 < int(limit) <= _MAX_LIMIT:
            raise ValueError(f"{kind}_per_minute must be a whole number from 1 up, or left out for no limit")
        per_minute[kind] = int(limit)
    return digest_of(key.encode()), ApiKey(name=name, per_minute=per_minute, cache_group=cache_group)
