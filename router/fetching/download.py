"""Sends one GET to addresses that have been checked, and reads the answer within a bound on its size."""

import asyncio
import socket
import zlib
from collections.abc import Callable
from typing import NamedTuple

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from pdserve.router.fetching.addresses import Address
from pdserve.router.fetching.errors import FetchError, TooLargeError

_PIECE_BYTES = 2**16
_REDIRECTS = (301, 302, 303, 307, 308)
# Some sites refuse the names of HTTP libraries.
_HEADERS = {"User-Agent": "pdserve", "Accept-Encoding": "identity"}
_WBITS_BY_CODING = {"gzip": 16 + zlib.MAX_WBITS, "x-gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


class Redirect(NamedTuple):
    location: str


async def download(
    url: URL, addresses: list[Address], *, max_bytes: int, reserve: Callable[[int], None]
) -> bytes | Redirect:
    """Raises `FetchError`."""
    # Each call has a session of its own, which knows only the checked addresses, and keeps nothing.
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(resolver=_PinnedResolver(addresses), force_close=True),
        headers=_HEADERS,
        cookie_jar=aiohttp.DummyCookieJar(),
        trust_env=False,
        auto_decompress=False,
    )
    try:
        async with session, session.get(url, allow_redirects=False) as response:
            if response.status == 200:
                return await _read_body(response, max_bytes, reserve)
            if response.status in _REDIRECTS and "Location" in response.headers:
                return Redirect(response.headers["Location"])
            problem = f"its server answered with the status {response.status}"
    # aiohttp's own messages have the whole URL, the address, and what the server sent.
    except aiohttp.ClientSSLError:
        problem = "its server's TLS or certificate is not valid"
    except aiohttp.ClientConnectorError:
        problem = "its server does not take the connection"
    except (aiohttp.ClientError, OSError, ValueError, zlib.error):
        problem = "its server's answer broke off, or is not valid"
    raise FetchError(problem)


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
