"""The guard on URLs. Names go to a fake resolver, and the only servers are those that a test starts on loopback."""

import asyncio
import contextlib
import gzip
import os
import socket
import ssl
from ipaddress import ip_address
from types import SimpleNamespace

import pytest
from aiohttp import web
from yarl import URL

from pdserve.common.errors import UserError
from pdserve.router.fetching import fetcher as module
from pdserve.router.fetching.addresses import AllowedHosts, is_public
from pdserve.router.fetching.errors import FetchError
from pdserve.router.fetching.fetcher import Fetcher, FetchLimits
from pdserve.router.text.threads import current_tenant
from tests.support.certificates import make_certificates
from tests.support.files import file_server

PUBLIC = "127.0.0.2"  # The fetcher is told that this address is public.
PRIVATE = "127.0.0.1"
MAX_BYTES = 200_000

PRIVATE_IPV4 = (
    "0.0.0.0 10.1.2.3 100.64.0.1 100.100.100.200 127.0.0.1 168.63.129.16 169.254.169.254 172.16.0.1 192.0.0.192 "
    "192.168.1.1 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255"
)
PRIVATE_IPV6 = (
    ":: ::1 ::7f00:1 ::ffff:0:7f00:1 64:ff9b:1::1 2001::1 2001:db8::1 fc00::1 fd00:ec2::254 fe80::1 fec0::1 ff0e::1"
)


def forms_of(text):
    """An IPv4 address, and the IPv6 addresses that lead to it."""
    digits = ip_address(text).packed.hex()
    return map(ip_address, [text, f"::ffff:{text}", f"64:ff9b::{text}", f"2002:{digits[:4]}:{digits[4:]}::1"])


def test_which_addresses_are_public():
    private = [form for text in PRIVATE_IPV4.split() for form in forms_of(text)]
    assert not list(filter(is_public, [*private, *map(ip_address, PRIVATE_IPV6.split())]))
    assert all(map(is_public, [*forms_of("93.184.215.14"), ip_address("2606:2800::1")]))


def test_the_list_of_domains():
    hosts = AllowedHosts.parse('["Files.example", "*.cdn.example", "minio:9000", "::1"]')
    verdicts = {
        "files.example.:8443": (True, True),
        "a.files.example": (False, False),
        "a.b.cdn.example": (True, False),
        "evilcdn.example": (False, False),
        "minio:9000": (True, True),
        "minio": (False, False),
        "[::1]": (True, True),
    }
    for host, verdict in verdicts.items():
        assert (hosts.allows(URL(f"http://{host}/")), hosts.names(URL(f"http://{host}/"))) == verdict, host
    assert AllowedHosts.parse("minio, *").allows(URL("http://a.example"))
    assert not AllowedHosts.parse("none").allows(URL("http://none"))
    for wrong in ("https://a.example", "a.example/b", "a*.example", "a:port", "0x7f.1"):
        with pytest.raises(UserError, match="is not a host"):
            AllowedHosts.parse(wrong)


@pytest.fixture
async def net(monkeypatch):
    """A public and a private server, which answer with `net.handler`. Nothing else can be connected to."""

    async def send_file(request):
        if location := request.query.get("to"):
            return web.Response(status=302, headers={"Location": location, "Set-Cookie": "a=b"})
        return web.Response(body=b"file")

    async def resolve(host):
        net.look_ups.append(host)
        if host not in net.names:
            raise socket.gaierror
        return [ip_address(text) for text in net.names[host]]

    async def fetch(url, domains=None, reserve=lambda size_bytes: None, **limits):
        fetcher = Fetcher(domains, resolve=resolve, limits=FetchLimits(**limits))
        return await fetcher.fetch(url, max_bytes=MAX_BYTES, reserve=reserve)

    names = {"public.test": [PUBLIC], "private.test": [PRIVATE], "mixed.test": [PUBLIC, PRIVATE]}
    net = SimpleNamespace(handler=send_file, names=names, look_ups=[], resolve=resolve, fetch=fetch)
    async with (
        file_server(lambda request: net.handler(request), PUBLIC) as net.public,
        file_server(lambda request: net.handler(request), PRIVATE) as net.private,
    ):
        net.url = f"http://public.test:{net.public.port}"
        net.reachable = {(PUBLIC, net.public.port), (PRIVATE, net.private.port)}
        strays = []
        connect = socket.socket.connect

        def connect_only_to_ours(sock, address):
            if address not in net.reachable:
                strays.append(address)
                raise ConnectionRefusedError
            connect(sock, address)

        monkeypatch.setattr(socket.socket, "connect", connect_only_to_ours)
        monkeypatch.setattr(module, "is_public", lambda address: str(address) == PUBLIC or is_public(address))
        yield net
        assert not strays


async def test_a_private_address_is_refused_in_any_spelling_and_after_a_redirect(net):
    hosts = [PRIVATE, "private.test", "PRIVATE.test.", "mixed.test", "unknown.test", "[::ffff:127.0.0.1]", "①②⑦.0.0.1"]
    hosts += [
        "2130706433",
        "0x7f000001",
        "0177.0.0.1",
        "127.1",
        "127.0.0.1.",
        "%31%32%37.0.0.1",
        "",
        "public.test@127.0.0.1",
    ]
    for host in hosts:
        url = f"http://{host}:{net.private.port}/"
        for route in (url, str(URL(net.url).with_query(to=url))):
            with pytest.raises(FetchError):
                await net.fetch(route)
    assert not net.private.requests and len(net.public.requests) == len(hosts)
    assert set(net.look_ups) == {"public.test", "private.test", "mixed.test", "unknown.test"}


async def test_the_connection_goes_to_the_address_that_was_checked(net):
    async def rebind(host):
        net.look_ups.append(host)
        return [ip_address(PUBLIC if len(net.look_ups) == 1 else PRIVATE)]

    fetcher = Fetcher(resolve=rebind)
    assert await fetcher.fetch(net.url, max_bytes=4, reserve=lambda size_bytes: None) == b"file"
    assert net.look_ups == ["public.test"] and net.public.requests[0].host == f"public.test:{net.public.port}"


async def test_a_named_host_may_be_private_and_no_other_is_fetched(net):
    private_url = f"http://private.test:{net.private.port}/"
    assert await net.fetch(private_url, "private.test") == b"file"
    for url in (net.url, f"{private_url}?to={net.url}"):
        with pytest.raises(FetchError, match="not among the router's --allowed-media-domains"):
            await net.fetch(url, "private.test")
    with pytest.raises(FetchError, match="not public"):
        await net.fetch(private_url, "*.test")
    assert not net.public.requests


async def test_no_proxy_cookie_or_credential_is_used(net, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("machine public.test login me password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("http_proxy", f"http://{PRIVATE}:{net.private.port}")
    signed = "/a%2Fb%7e?signature=c%2Bd%3D%2F"
    assert await net.fetch(f"{net.url}/?to=/next") == await net.fetch(net.url + signed) == b"file"
    assert [request.raw_path for request in net.public.requests] == ["/?to=/next", "/next", signed]
    assert not any({"Cookie", "Authorization"} & set(request.headers) for request in net.public.requests)
    assert not net.private.requests


async def test_redirects_are_few_and_stay_on_the_web(net, tmp_path):
    (tmp_path / "a").write_bytes(b"file")
    fetcher = Fetcher(allowed_local_path=str(tmp_path), resolve=net.resolve)
    with pytest.raises(FetchError, match="after a redirect, its scheme"):
        await fetcher.fetch(f"{net.url}/?to=file://{tmp_path}/a", max_bytes=4, reserve=lambda size_bytes: None)

    async def loop(request):
        return web.Response(status=307, headers={"Location": "/again"})

    net.handler = loop
    with pytest.raises(FetchError, match="redirects more than 4 times"):
        await net.fetch(net.url)


async def test_the_size_is_limited_however_it_is_sent(net):
    async def send(request):
        data = bytes(int(request.query["size"]))
        if request.path == "/gzip":
            return web.Response(body=gzip.compress(data), headers={"Content-Encoding": "gzip"})
        response = web.Response(body=data)
        if request.path == "/chunks":
            response.enable_chunked_encoding()
        return response

    net.handler = send
    for path in ("plain", "chunks", "gzip"):
        reserved = []
        assert await net.fetch(f"{net.url}/{path}?size={MAX_BYTES}", reserve=reserved.append) == bytes(MAX_BYTES)
        assert sum(reserved) == MAX_BYTES
        with pytest.raises(FetchError, match=f"over the limit of {MAX_BYTES} bytes"):
            await net.fetch(f"{net.url}/{path}?size={MAX_BYTES + 1}")


async def test_a_tenants_slow_fetches_run_out_of_time_and_delay_no_other_tenant(net):
    hanging = asyncio.Event()

    async def hang(request):
        if request.path == "/slow":
            hanging.set()
            await asyncio.Future()
        return web.Response(body=b"file")

    net.handler = hang
    fetcher = Fetcher(resolve=net.resolve, limits=FetchLimits(max_fetches=2, max_fetches_per_tenant=1))

    async def fetch(path, tenant):
        current_tenant.set(tenant)
        return await fetcher.fetch(net.url + path, max_bytes=4, reserve=lambda size_bytes: None)

    slow = asyncio.gather(*[fetch("/slow", 1) for _ in range(3)])
    await hanging.wait()
    assert await asyncio.create_task(fetch("/quick", 2)) == b"file"
    assert [request.path for request in net.public.requests] == ["/slow", "/quick"]
    slow.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await slow
    with pytest.raises(FetchError, match=r"took more than 0\.05 s"):
        await net.fetch(f"{net.url}/slow", timeout_s=0.05)


async def test_an_error_has_neither_the_urls_secrets_nor_the_servers_words(net, tmp_path):
    async def refuse(request):
        return web.Response(status=403, reason="secret", text="secret")

    net.handler = refuse
    make_certificates(tmp_path)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    async with await asyncio.start_server(lambda reader, writer: writer.close(), PUBLIC, 0, ssl=tls) as untrusted:
        address = untrusted.sockets[0].getsockname()
        net.reachable.add(address)
        cases = {
            f"{net.url}/a.png?key=secret": "cannot fetch http://public.test/a.png: its server .* 403",
            net.url.replace("//", "//me:secret@"): "a user or a password",
            f"https://public.test:{address[1]}/?secret": "certificate is not valid",
            "http://public.test:secret/": "not a valid URL",
            "http://secret][@": "not a valid URL",
        }
        for url, problem in cases.items():
            with pytest.raises(FetchError, match=problem) as raised:
                await net.fetch(url)
            assert "secret" not in str(raised.value)


async def test_only_regular_files_within_the_folder_are_read(tmp_path):
    folder = tmp_path / "media"
    (folder / "inner").mkdir(parents=True)
    (tmp_path / "media-2").mkdir()
    for path in (folder / "inner/a b", tmp_path / "outside", tmp_path / "media-2/a"):
        path.write_bytes(b"file")
    (folder / "large").write_bytes(b"large")
    (folder / "within").symlink_to("inner/a b")
    (folder / "escape").symlink_to(tmp_path / "outside")
    (folder / "parent").symlink_to(tmp_path)
    (folder / "loop").symlink_to("loop")
    os.mkfifo(folder / "pipe")
    fetcher = Fetcher(allowed_local_path=str(folder))

    async def read(name, host=""):
        return await fetcher.fetch(f"file://{host}{folder}/{name}", max_bytes=4, reserve=lambda size_bytes: None)

    assert await read("inner/a%20b") == await read("inner/a b") == await read("inner/../within") == b"file"
    refused = ("../outside", "%2e%2e/outside", "../media-2/a", "escape", "parent/outside", "loop", "pipe", "inner")
    for name in (*refused, "", "missing", "within%00"):
        with pytest.raises(FetchError, match="not a readable file within"):
            await read(name)
    with pytest.raises(FetchError, match="over the limit"):
        await read("large")
    with pytest.raises(FetchError, match="absolute path"):
        await read("within", host="elsewhere")
    with pytest.raises(UserError, match="is not a folder"):
        Fetcher(allowed_local_path=str(folder / "large"))
