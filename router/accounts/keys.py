"""The API keys. Once read, a key is known only by its digest."""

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
KINDS = ("requests", "tokens")

_FIELDS = ("key", "name", "cache_group", *(f"{kind}_per_minute" for kind in KINDS))
_MAX_LIMIT = 10**12
_REREAD_S = 2.0
_SETTLE_S = 0.2


@dataclass(frozen=True)
class Key:
    name: str = ""
    per_minute: dict[str, int] = field(default_factory=dict)  # by kind; one that is absent has no limit
    cache_group: str = ""  # keys with the same one share cached prefixes; with none, a key has its own


def digest_of(key: bytes) -> str:
    return hashlib.sha256(b"pdserve key\0" + key).hexdigest()


def tenant_of(digest: str) -> int:
    """What nodes know a key by. 0 stands for no key."""
    return int(digest[:16] or "0", 16)


def cache_scope_of(digest: str, key: Key) -> str:
    return f"group {key.cache_group}" if key.cache_group else f"key {digest}"


class Keys:
    def __init__(self, api_key: str | None, path: str | None) -> None:
        self.required = bool(api_key or path)
        self._given = {digest_of(api_key.encode()): Key()} if api_key else {}
        self._path = path
        self._trouble = ""
        self.by_digest = self._given | (read_keys(path) if path else {})

    async def follow_file(self) -> None:
        """Takes up changes to the file, so that a key can be added or revoked without a restart."""
        if self._path and not self.by_digest:
            log.warning("%s has no keys, so every request is refused", self._path)
        while self._path:
            await asyncio.sleep(_REREAD_S)
            if (keys := await asyncio.to_thread(self._read_again, self._path)) == self.by_digest:
                continue
            await asyncio.sleep(_SETTLE_S)  # An editor empties or removes the file for a moment while it saves.
            if keys == await asyncio.to_thread(self._read_again, self._path):
                log.info("%s has changed; there are now %d keys", self._path, len(keys))
                self.by_digest = keys
        await asyncio.Future()

    def _read_again(self, path: str) -> dict[str, Key]:
        """A file with a mistake adds and changes nothing, but the keys that it plainly no longer has are revoked."""
        if not os.path.exists(os.path.expanduser(path)):  # noqa: PTH110, PTH111 (those of `Path` can raise)
            self._complain(f"{path} is gone, so its keys are revoked")
            return self._given
        try:
            content = read_yaml(path)
        except UserError as error:
            self._complain(f"the keys stay as they were: {error}")
            return self.by_digest
        try:
            keys = _parse(content, path)
        except UserError as error:
            self._complain(f"the keys that the file still has stay as they were: {error}")
            listed = {digest_of(text.encode(errors="replace")) for text in _texts_in(content)}
            return self._given | {digest: key for digest, key in self.by_digest.items() if digest in listed}
        self._trouble = ""
        return self._given | keys

    def _complain(self, trouble: str) -> None:
        if trouble != self._trouble:
            log.warning("%s", trouble)
        self._trouble = trouble


def _texts_in(content: object) -> Iterator[str]:
    """YAML's aliases can make cycles."""
    seen: set[int] = set()
    left = [content]
    while left:
        value = left.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict | list) and id(value) not in seen:
            seen.add(id(value))
            left += value.values() if isinstance(value, dict) else value


def read_keys(path: str) -> dict[str, Key]:
    return _parse(read_yaml(path), path)


def _parse(content: object, path: str) -> dict[str, Key]:
    """No error quotes the file, since a key may stand where something else should."""
    if content is None:  # It is empty, or all comments.
        return {}
    if not isinstance(content, dict) or "version" not in content or content.keys() - {"version", "keys"}:
        raise UserError(f"{path} must have 'version: {FORMAT_VERSION}' and a list named 'keys', and nothing else")
    if content["version"] != str(FORMAT_VERSION):
        raise UserError(f"{path} is not of version {FORMAT_VERSION}, the only one that this release reads")
    entries = content.get("keys") or []
    if not isinstance(entries, list):
        raise UserError(f"{path}: 'keys' must be a list, with '- key: ...' for each")
    keys: dict[str, Key] = {}
    for number, entry in enumerate(entries, 1):
        try:
            digest, key = _entry(entry)
            if keys.setdefault(digest, key) is not key:
                raise ValueError("an earlier entry has the same key")
        except ValueError as error:
            raise UserError(f"{path}, entry {number}: {error}") from None
    return keys


def _entry(entry: object) -> tuple[str, Key]:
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
    for kind in KINDS:
        if (limit := entry.get(f"{kind}_per_minute")) is not None:
            if not re.fullmatch(r"[0-9]+(_[0-9]+)*", str(limit)) or not 0 < int(limit) <= _MAX_LIMIT:
                raise ValueError(f"{kind}_per_minute must be a whole number from 1 up, or left out for no limit")
            per_minute[kind] = int(limit)
    return digest_of(key.encode()), Key(name, per_minute, cache_group)
