"""The API keys. Once read, a key is known only by its digest."""

import asyncio
import hashlib
import logging
import re
from dataclasses import dataclass, field

from pdcluster.errors import UserError
from pdcluster.yaml_file import read_yaml

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
KINDS = ("requests", "tokens")

_FIELDS = ("key", "name", *(f"{kind}_per_minute" for kind in KINDS))
_MAX_LIMIT = 10**12
_REREAD_S = 2.0


@dataclass(frozen=True)
class Key:
    name: str = ""
    per_minute: dict[str, int] = field(default_factory=dict)  # by kind; one that is absent has no limit


def digest_of(key: bytes) -> str:
    return hashlib.sha256(b"pdserve key\0" + key).hexdigest()


class Keys:
    def __init__(self, api_key: str | None, path: str | None) -> None:
        self.required = bool(api_key or path)
        self._given = {digest_of(api_key.encode()): Key()} if api_key else {}
        self._path = path
        self.by_digest = self._read()

    async def follow_file(self) -> None:
        """Takes up changes to the file, so that a key can be added or revoked without a restart."""
        trouble = ""
        while self._path:
            await asyncio.sleep(_REREAD_S)
            try:
                keys, trouble = await asyncio.to_thread(self._read), ""
            except UserError as error:
                if trouble != str(error):
                    log.warning("the keys stay as they were: %s", error)
                trouble = str(error)
                continue
            if keys != self.by_digest:
                log.info("%s has changed; there are now %d keys", self._path, len(keys))
                self.by_digest = keys
        await asyncio.Future()

    def _read(self) -> dict[str, Key]:
        return self._given | (read_keys(self._path) if self._path else {})


def read_keys(path: str) -> dict[str, Key]:
    """No error quotes the file, since a key may stand where something else should."""
    content = read_yaml(path)
    if not isinstance(content, dict) or content.keys() != {"version", "keys"}:
        raise UserError(f"{path} must have 'version: {FORMAT_VERSION}' and a list named 'keys', and nothing else")
    if content["version"] != str(FORMAT_VERSION):
        raise UserError(f"{path} is not of version {FORMAT_VERSION}, the only one that this release reads")
    if not isinstance(content["keys"], list):
        raise UserError(f"{path}: 'keys' must be a list, with '- key: ...' for each")
    keys: dict[str, Key] = {}
    for number, entry in enumerate(content["keys"], 1):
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
    key, name = entry.get("key"), entry.get("name") or ""
    if not isinstance(key, str) or not re.fullmatch(r"[!-~]+", key):
        raise ValueError("key must be ASCII text without spaces")
    if not isinstance(name, str):
        raise ValueError("name must be text")
    per_minute = {}
    for kind in KINDS:
        if (limit := entry.get(f"{kind}_per_minute")) is not None:
            if not re.fullmatch(r"[0-9]+(_[0-9]+)*", str(limit)) or not 0 < int(limit) <= _MAX_LIMIT:
                raise ValueError(f"{kind}_per_minute must be a whole number from 1 up, or left out for no limit")
            per_minute[kind] = int(limit)
    return digest_of(key.encode()), Key(name, per_minute)
