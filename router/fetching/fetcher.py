"""Fetches a URL within bounds on its address, size and time."""

import asyncio
import importlib
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from ipaddress import ip_address
from weakref import WeakValueDictionary

from yarl import URL

from pdserve.router.fetching.addresses import Address, AllowedHosts, host_of, is_host_name, is_public, parse_address
from pdserve.router.fetching.errors import FetchError
from pdserve.router.fetching.local_files import LocalFolder
from pdserve.router.text.threads import FairThreadPool, current_tenant

Resolve = Callable[[str], Awaitable[list[Address]]]

MAX_URL_CHARS = 8192

_MAX_SHOWN_CHARS = 100
# A name server or a disk can hold a thread for long after its request has given up.
_THREADS = FairThreadPool("fetch", threads=16, per_tenant=8)


@dataclass(frozen=True, kw_only=True)
class FetchLimits:
    timeout_s: float = 30.0  # For one URL with its redirects, from when its turn comes.
    max_redirects: int = 4
    max_fetches: int = 64  # At once, in one process.
    max_fetches_per_tenant: int = 32


DEFAULT_LIMITS = FetchLimits()


async def resolve_by_system(host: str) -> list[Address]:
    answers = await _THREADS.run(partial(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM))
    return [ip_address(answer[4][0]) for answer in answers]


class Fetcher:
    def __init__(
        self,
        allowed_domains: str | None = None,
        allowed_local_path: str | None = None,
        *,
        resolve: Resolve = resolve_by_system,
        limits: FetchLimits = DEFAULT_LIMITS,
    ) -> None:
        """Takes the values of the two flags, and raises `UserError` if one is wrong."""
        self._hosts = AllowedHosts.parse(allowed_domains)
        self._folder = LocalFolder(allowed_local_path) if allowed_local_path else None
        self._resolve = resolve
        self._limits = limits
        self._turns = asyncio.Semaphore(limits.max_fetches)
        self._tenant_turns: WeakValueDictionary[int, asyncio.Semaphore] = WeakValueDictionary()

    async def fetch(self, text: str, *, max_bytes: int, reserve: Callable[[int], None]) -> bytes:
        """Raises `FetchError`. `reserve` is told of the bytes as they come, and may raise in order to stop them."""
        url = _parse_url(text)
        limits = self._limits
        tenant_turns = self._tenant_turns.setdefault(
            current_tenant.get(), asyncio.Semaphore(limits.max_fetches_per_tenant)
        )
        try:
            async with tenant_turns, self._turns, asyncio.timeout(limits.timeout_s):
                if url.scheme != "file":
                    return await self._download(url, max_bytes, reserve)
                data = await self._read_file(url, max_bytes)
                reserve(len(data))
                return data
        except FetchError as error:
            problem = str(error)
        except TimeoutError:
            problem = f"it took more than {limits.timeout_s:g} s"
        except ValueError:
            problem = "it redirects to what is not a valid URL"
        raise FetchError(f"cannot fetch {_shown(url)}: {problem}")

    async def _read_file(self, url: URL, max_bytes: int) -> bytes:
        if self._folder is None:
            raise FetchError("the router reads files only with --allowed-local-media-path")
        if host_of(url) not in ("", "localhost") or not url.path.startswith("/"):
            raise FetchError("a file's URL must be file:// and then an absolute path")
        return await _THREADS.run(partial(self._folder.read, url.path, max_bytes))

    async def _download(self, url: URL, max_bytes: int, reserve: Callable[[int], None]) -> bytes:
        # aiohttp takes a fifth of a second to import, which must delay neither a router's start nor its streams.
        await asyncio.to_thread(importlib.import_module, "aiohttp")
        from pdserve.router.fetching.download import download

        for num_redirects in range(self._limits.max_redirects + 1):
            try:
                addresses = await self._checked_addresses(url)
            except FetchError as error:
                raise FetchError(f"after a redirect, {error}") if num_redirects else error from None
            answer = await download(url, addresses, max_bytes=max_bytes, reserve=reserve)
            if isinstance(answer, bytes):
                return answer
            url = url.join(_parse_url(answer.location, may_be_relative=True))
        raise FetchError(f"it redirects more than {self._limits.max_redirects} times")

    async def _checked_addresses(self, url: URL) -> list[Address]:
        if url.scheme not in ("http", "https"):
            raise FetchError("its scheme is not http or https")
        if url.raw_user is not None or url.raw_password is not None:
            raise FetchError("it has a user or a password, which are never sent")
        host = host_of(url)
        literal = parse_address(url.raw_host or "")
        if not literal and not is_host_name(host):
            raise FetchError("its host is neither a name nor an address in the usual form")
        if not self._hosts.allows(url):
            raise FetchError("its host is not among the router's --allowed-media-domains")
        try:
            addresses = [literal] if literal else await self._resolve(host)
        except (OSError, UnicodeError):
            addresses = []
        if addresses and (self._hosts.names(url) or all(map(is_public, addresses))):
            return addresses
        # One message serves both causes, so that a client cannot learn which private names exist.
        raise FetchError("its host is unknown or not public; --allowed-media-domains can name a private one")


def _parse_url(text: str, *, may_be_relative: bool = False) -> URL:
    if len(text) > MAX_URL_CHARS:
        raise FetchError(f"a URL may have {MAX_URL_CHARS} characters; base64 must begin as in data:image/png;base64,")
    text = text.strip()
    # A signed URL must be sent as it is spelled, so only one that cannot be sent so is quoted.
    is_quoted = text.isascii() and text.isprintable() and " " not in text
    try:
        url = URL(text, encoded=is_quoted)
        url.port  # noqa: B018 (a quoted URL's host and port are parsed on first use)
    except (ValueError, IndexError):  # yarl raises the second for some misplaced brackets.
        raise FetchError("this is not a valid URL") from None
    if url.scheme not in ("http", "https", "file") and not may_be_relative:
        raise FetchError("a URL must begin with http://, https://, data: or file://")
    return url


def _shown(url: URL) -> str:
    """Leaves out the user, the password and the query, which may be secrets."""
    return f"{url.scheme}://{host_of(url)}{url.raw_path}"[:_MAX_SHOWN_CHARS]
