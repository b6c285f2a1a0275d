"""Fetches a URL within bounds on its address, size and time."""

import asyncio
import socket
import zlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from ipaddress import ip_address
from weakref import WeakValueDictionary

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from pdserve.router.fetching.addresses import Address, AllowedHosts, host_of, is_host_name, is_public, parse_address
from pdserve.router.fetching.errors import FetchError, TooLargeError
from pdserve.router.fetching.local_files import LocalFolder
from pdserve.router.text.threads import FairThreadPool, current_tenant

Resolve = Callable[[str], Awaitable[list[Address]]]

MAX_URL_CHARS = 8192

_PIECE_BYTES = 2**16
_MAX_SHOWN_CHARS = 100
_REDIRECTS = (301, 302, 303, 307, 308)
# Some sites refuse the names of HTTP libraries.
_HEADERS = {"User-Agent": "pdserve", "Accept-Encoding": "identity"}
_WBITS_BY_CODING = {"gzip": 16 + zlib.MAX_WBITS, "x-gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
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
        # aiohttp's own messages have the whole URL, the address, and what the server sent.
        except aiohttp.ClientSSLError:
            problem = "its server's TLS or certificate is not valid"
        except aiohttp.ClientConnectorError:
            problem = "its server does not take the connection"
        except (aiohttp.ClientError, OSError, ValueError, zlib.error):
            problem = "its server's answer broke off, or is not valid"
        raise FetchError(f"cannot fetch {_shown(url)}: {problem}")

    async def _read_file(self, url: URL, max_bytes: int) -> bytes:
        if self._folder is None:
            raise FetchError("the router reads files only with --allowed-local-media-path")
        if host_of(url) not in ("", "localhost") or not url.path.startswith("/"):
            raise FetchError("a file's URL must be file:// and then an absolute path")
        return await _THREADS.run(partial(self._folder.read, url.path, max_bytes))

    async def _download(self, url: URL, max_bytes: int, reserve: Callable[[int], None]) -> bytes:
        for num_redirects in range(self._limits.max_redirects + 1):
            try:
                addresses = await self._checked_addresses(url)
            except FetchError as error:
                raise FetchError(f"after a redirect, {error}") if num_redirects else error from None
            # Each step has a session of its own, which knows only the checked addresses, and keeps nothing.
            session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(resolver=_PinnedResolver(addresses), force_close=True),
                headers=_HEADERS,
                cookie_jar=aiohttp.DummyCookieJar(),
                trust_env=False,
                auto_decompress=False,
            )
            async with session, session.get(url, allow_redirects=False) as response:
                if response.status == 200:
                    return await _read_body(response, max_bytes, reserve)
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    raise FetchError(f"its server answered with the status {response.status}")
                url = url.join(_parse_url(response.headers["Location"], may_be_relative=True))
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


class _PinnedResolver(AbstractResolver):
    """Gives the addresses that were checked. A second look-up could be answered with others."""

    def __init__(self, addresses: list[Address]) -> None:
        self._addresses = addresses

    async def resolve(self, host: str, port: int = 0, family: int = socket.AF_UNSPEC) -> list[ResolveResult]:
        return [
            ResolveResult(
                hostname=host,
                host=str(address),
                port=port,
                family=socket.AF_INET if address.version == 4 else socket.AF_INET6,
                proto=0,
                flags=socket.AI_NUMERICHOST | socket.AI_NUMERICSERV,
            )
            for address in self._addresses
        ]

    async def close(self) -> None:
        pass


async def _read_body(response: aiohttp.ClientResponse, max_bytes: int, reserve: Callable[[int], None]) -> bytes:
    if (response.content_length or 0) > max_bytes:
        raise TooLargeError(max_bytes)
    # An object store sends a file compressed if it was stored so, whatever the request accepts.
    coding = response.headers.get("Content-Encoding", "").strip().lower()
    if coding not in ("", "identity", *_WBITS_BY_CODING):
        raise FetchError("its server compressed it with something else than gzip or deflate")
    inflater = zlib.decompressobj(_WBITS_BY_CODING[coding]) if coding in _WBITS_BY_CODING else None
    pieces = []
    received_bytes = 0
    size_bytes = 0
    async for received in response.content.iter_chunked(_PIECE_BYTES):
        received_bytes += len(received)
        while received:
            piece = inflater.decompress(received, _PIECE_BYTES) if inflater else received
            received = inflater.unconsumed_tail if inflater and not inflater.eof else b""
            size_bytes += len(piece)
            if max(size_bytes, received_bytes) > max_bytes:
                raise TooLargeError(max_bytes)
            reserve(len(piece))
            pieces.append(piece)
            await asyncio.sleep(0)  # Streams get their turn between the pieces.
    if inflater and not inflater.eof:
        raise FetchError("its compressed data breaks off")
    return b"".join(pieces)


def _parse_url(text: str, *, may_be_relative: bool = False) -> URL:
    if len(text) > MAX_URL_CHARS:
        raise FetchError(f"a URL may have {MAX_URL_CHARS} characters; base64 must begin as in data:image/png;base64,")
    text = text.strip()
    # A signed URL must be sent as it is spelled, so only one that cannot be sent so is quoted.
    is_quoted = text.isascii() and text.isprintable() and " " not in text
    try:
        url = URL(text, encoded=is_quoted)
        url.port  # noqa: B018 (a quoted URL's host and port are parsed on first use)
    except ValueError:
        raise FetchError("this is not a valid URL") from None
    if url.scheme not in ("http", "https", "file") and not may_be_relative:
        raise FetchError("a URL must begin with http://, https://, data: or file://")
    return url


def _shown(url: URL) -> str:
    """Leaves out the user, the password and the query, which may be secrets."""
    return f"{url.scheme}://{host_of(url)}{url.raw_path}"[:_MAX_SHOWN_CHARS]
