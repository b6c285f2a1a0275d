"""What HTTP lets a client send either works or gets the status that names it, through the router's own listener."""

import asyncio
import codecs
import contextlib
import gzip
import json
import socket
import zlib
from dataclasses import replace
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
import pytest_asyncio
from starlette.datastructures import Headers

from pdserve.common.errors import UserError
from pdserve.common.settings import RouterSettings
from pdserve.router.accounts.accounts import LocalAccounts
from pdserve.router.api.app import create_app
from pdserve.router.api.limits import MAX_BODY_BYTES
from pdserve.router.http.body_decoding import decode_body
from pdserve.router.http.listener import HttpListener
from pdserve.router.http.paths import parse_root_path
from tests.router.api.scripted import ScriptedCluster
from tests.router.text.tiny_tokenizers import EOS, load_tiny_model

pytestmark = pytest.mark.asyncio(loop_scope="module")

KEY = "authorization: Bearer sk-a"
H2C = ("connection: Upgrade, HTTP2-Settings", "upgrade: h2c", "http2-settings: AAMAAABk")
TEXT = '{"prompt": "é"}'
BODY = TEXT.encode()
EMPTY_DEFLATE_BLOCK = b"\x00\x00\x00\xff\xff"


@contextlib.asynccontextmanager
async def listening(app, **settings):
    listener = HttpListener(RouterSettings(port=0, **settings))
    stop = asyncio.Event()
    serving = asyncio.create_task(listener.serve(app, stop, 0, lambda: None))
    writers = []

    async def send(data, host="127.0.0.1"):
        reader, writer = await asyncio.open_connection(host, urlsplit(listener.url).port)
        writers.append(writer)
        writer.write(data)
        return SimpleNamespace(reader=reader, writer=writer)

    async def ask(data, host="127.0.0.1"):
        return await answer(await send(data, host))

    yield SimpleNamespace(send=send, ask=ask, url=listener.url, is_dual_stack=listener.is_dual_stack)
    for writer in writers:
        writer.close()
    stop.set()
    await serving


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(tmp_path_factory):
    model = replace(load_tiny_model(tmp_path_factory.mktemp("model")), name="first", aliases=("second", "/folder/"))
    cluster = ScriptedCluster([[b"a", [EOS]]])

    async def get_model(name):
        return model

    app = create_app(cluster, get_model, accounts=LocalAccounts("sk-a"))
    async with listening(app, root_path="llm/") as server:
        server.cluster = cluster
        yield server


def request(line, *headers, body=b""):
    return "\r\n".join([f"{line} HTTP/1.1", "host: x", *headers, "", ""]).encode() + body


def post(*headers, body=BODY, path="/v1/completions", key=KEY):
    return request(f"POST {path}", key, f"content-length: {len(body)}", *headers, body=body)


def chunked(*headers, coding="chunked"):
    chunks = b"".join(b"1;a=b\r\n%c\r\n" % byte for byte in BODY)
    body = chunks + b"0\r\nx-sum: 1\r\n\r\n"
    return request("POST /v1/completions", KEY, f"transfer-encoding: {coding}", *headers, body=body)


def deflated_after_empty_blocks(size_bytes):
    compressed = zlib.compress(BODY)
    return compressed[:2] + EMPTY_DEFLATE_BLOCK * (size_bytes // len(EMPTY_DEFLATE_BLOCK)) + compressed[2:]


async def answer(connection, has_body=True):
    async with asyncio.timeout(20):
        status_line, *lines = (await connection.reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = dict(line.split(": ", 1) for line in lines)
        body = await connection.reader.readexactly(int(headers.get("content-length", 0)) if has_body else 0)
    return SimpleNamespace(status=int(status_line.split()[1]), headers=headers, body=body)


WORKING = {
    "an offer of h2c": post(*H2C),
    "an offer of h2c with chunks": chunked(*H2C),
    "an offer of a websocket": post("connection: upgrade", "upgrade: websocket"),
    "chunks with a trailer": chunked(),
    "gzip": post("content-encoding: GZIP", body=gzip.compress(BODY)),
    "gzip of many pieces": post("content-encoding: gzip", body=gzip.compress(BODY.rjust(2**18))),
    "deflate": post("content-encoding: deflate", body=zlib.compress(BODY)),
    "identity": post("content-encoding: identity"),
    "a charset": post('content-type: application/json; charset="UTF-8"'),
    "a wrong charset on UTF-8": post("content-type: text/plain; charset=ISO-8859-1"),
    "a byte-order mark": post(body=codecs.BOM_UTF8 + BODY),
    "an absolute target": post(path="http://x:1/llm/v1/completions?a=b"),
    "a trailing slash": post(path="/v1/completions/"),
    "the root path with a large body": post(path="/llm/v1/completions", body=BODY.rjust(2**17)),
}


@pytest.mark.parametrize("kind", WORKING)
async def test_the_body_arrives_and_the_connection_can_be_used_again(server, kind):
    connection = await server.send(b"")
    for _ in range(2):
        connection.writer.write(WORKING[kind])
        assert (await answer(connection)).status == 200
        assert bytes(server.cluster.generations.pop().request.prompt[1:]) == "é".encode()


async def test_a_request_may_arrive_a_byte_at_a_time(server):
    connection = await server.send(b"")
    for byte in post(*H2C, body=codecs.BOM_UTF8 + BODY):
        connection.writer.write(bytes([byte]))
        for _ in range(3):
            await asyncio.sleep(0)
    assert (await answer(connection)).status == 200
    connection.writer.write(request("GET /health", *H2C))
    assert (await answer(connection)).status == 200


async def test_the_body_of_an_upgrade_offer_is_never_taken_for_a_request(server):
    connection = await server.send(post(*H2C, body=request("GET /health"), key="a: b"))
    assert (await answer(connection)).status == 401
    connection.writer.write(request("GET /version"))
    assert b"version" in (await answer(connection)).body


ZIPPED = "content-encoding: gzip"
REFUSED = {
    "an unknown coding": (post("content-encoding: br"), 415, "br is not supported"),
    "two codings": (post(ZIPPED, ZIPPED), 415, "gzip, gzip is not supported"),
    "a coding where no key is checked": (post(ZIPPED, path="/ping"), 415, "takes no Content-Encoding"),
    "broken gzip": (post(ZIPPED), 400, "not valid gzip"),
    "cut gzip": (post(ZIPPED, body=gzip.compress(BODY)[:-1]), 400, "ends in the middle"),
    "bytes after gzip": (post(ZIPPED, body=gzip.compress(BODY) + b"a"), 400, "nothing after it"),
    "gzip past the limit": (post(ZIPPED, body=gzip.compress(bytes(MAX_BODY_BYTES + 1), 1)), 413, "over the limit"),
    "Latin-1": (post("content-type: a/b; charset=latin1", body=TEXT.encode("latin-1")), 415, "charset=latin1"),
    "UTF-16": (post("content-type: a/b; charset=utf-16le", body="{}".encode("utf-16le")), 415, "as UTF-8"),
    "the mark of UTF-16": (post(body=TEXT.encode("utf-16")), 415, "as UTF-8"),
    "a transfer coding": (chunked(coding="gzip, chunked"), 501, "Transfer-Encoding"),
    "an expectation": (post("expect: miracles"), 417, "100-continue"),
    "two framings": (post("transfer-encoding: chunked", *H2C), 400, "not valid HTTP"),
    "CONNECT": (request("CONNECT x:443"), 501, "CONNECT"),
    "HTTP/2": (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 505, "HTTP/1.1"),
    "a target with no path": (request("GET http://x"), 404, "GET /"),
    "OPTIONS": (request("OPTIONS /v1/completions", KEY), 405, "OPTIONS"),
    "no key under the root path": (post(path="/llm/v1/completions", key="a: b"), 401, "key"),
    "no key before a slash": (post(path="/llm/tokenize/", key="a: b"), 401, "key"),
    "the root path twice": (post(path="/llm/llm/v1/completions", key="a: b"), 404, "Not Found"),
    "a longer first segment": (request("GET /llmhealth"), 404, "Not Found"),
}


@pytest.mark.parametrize("kind", REFUSED)
async def test_a_refusal_names_its_cause_and_has_a_request_id(server, kind):
    data, status, cause = REFUSED[kind]
    reply = await server.ask(data)
    assert reply.status == status
    assert cause in json.loads(reply.body)["error"]["message"]
    assert len(reply.headers["x-request-id"]) == 32


@pytest.mark.parametrize("header", ["expect: miracles", "content-encoding: br"])
async def test_a_refusal_on_anthropics_route_has_its_shape_and_its_header(server, header):
    reply = await server.ask(post(header, "x-request-id: a", path="/llm/v1/messages"))
    assert reply.status in (415, 417) and json.loads(reply.body)["type"] == "error"
    assert reply.headers["request-id"] == "a"


async def test_compressed_input_that_gives_no_output_has_the_body_limit_too(server):
    compressed = deflated_after_empty_blocks(MAX_BODY_BYTES)
    body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(compressed), compressed)
    headers = (KEY, "transfer-encoding: chunked", "content-encoding: deflate")
    assert (await server.ask(request("POST /v1/completions", *headers, body=body))).status == 413


async def test_other_tasks_run_while_input_that_gives_no_output_is_decompressed():
    async def receive():
        return {"type": "http.request", "body": deflated_after_empty_blocks(2**18), "more_body": False}

    reading = asyncio.create_task(decode_body(receive, Headers({"content-encoding": "deflate"}))())
    num_turns = 0
    while not reading.done():
        await asyncio.sleep(0)
        num_turns += 1
    assert reading.result()["body"] == BODY
    assert num_turns >= 32


async def test_a_stream_to_an_http_1_0_client_has_no_chunks_and_ends_with_the_connection(server):
    connection = await server.send(post(body=b'{"prompt": "a", "stream": true}').replace(b"HTTP/1.1", b"HTTP/1.0"))
    assert "transfer-encoding" not in (await answer(connection)).headers
    events = await asyncio.wait_for(connection.reader.read(), 20)
    assert events.startswith(b"data: {") and events.endswith(b"}\n\ndata: [DONE]\n\n")


async def test_expect_gets_continue_or_else_a_final_answer_that_closes(server):
    connection = await server.send(post("expect: 100-continue", *H2C).removesuffix(BODY))
    assert (await answer(connection)).status == 100
    connection.writer.write(BODY)
    reply = await answer(connection)
    assert reply.status == 200 and "connection" not in reply.headers
    reply = await server.ask(post("expect: 100-continue", key="a: b").removesuffix(BODY))
    assert (reply.status, reply.headers["connection"]) == (401, "close")
    assert (await server.ask(post("expect: 100-continue").replace(b"HTTP/1.1", b"HTTP/1.0"))).status == 200


async def test_head_has_the_headers_of_get_and_no_body(server):
    connection = await server.send(request("HEAD /v1/models", KEY))
    head = await answer(connection, has_body=False)
    connection.writer.write(request("GET /v1/models", KEY))
    reply = await answer(connection)
    assert (head.status, int(head.headers["content-length"])) == (200, len(reply.body))


async def test_options_for_the_server_and_a_page_with_a_slash(server):
    assert "POST" in (await server.ask(request("OPTIONS *"))).headers["allow"]
    reply = await server.ask(request("GET /llm/docs/"))
    assert (reply.status, reply.headers["location"]) == (308, "../docs")
    assert server.url.endswith("/llm")


@pytest.mark.parametrize("given", ["007", "Root=1-a;b", "a" * 128])
async def test_a_clients_request_id_reaches_the_answer_the_record_and_errors(server, given):
    header = f"X-Request-Id: {given}"
    assert (await server.ask(post(header))).headers["x-request-id"] == given
    assert server.cluster.last_request.origin.http_request_id == given
    for refused in (post(header, key="a: b"), post(header, *["a: b"] * 300)):
        assert (await server.ask(refused)).headers["x-request-id"] == given


@pytest.mark.parametrize("given", ["", "a outcome=stop", "é", "a" * 129])
async def test_a_request_id_that_the_log_cannot_hold_is_replaced(server, given):
    chosen = (await server.ask(post(f"x-request-id: {given}"))).headers["x-request-id"]
    assert len(chosen) == 32 and server.cluster.last_request.origin.http_request_id == chosen


async def test_every_name_is_listed_and_served_and_answers_have_the_first(server):
    listed = json.loads((await server.ask(request("GET /v1/models/", KEY))).body)["data"]
    assert [card["id"] for card in listed] == ["first", "second", "/folder/"]
    assert json.loads((await server.ask(request("GET /v1/models//folder/", KEY))).body)["id"] == "/folder/"
    assert json.loads((await server.ask(post(body=b'{"model": "second", "prompt": "a"}'))).body)["model"] == "first"
    assert server.cluster.last_request.origin.model_name == "first"
    assert (await server.ask(post(body=b'{"model": "third", "prompt": "a"}'))).status == 404


@pytest.mark.parametrize("given", ["/v1", "/llm/v1", "admin/x", "/a b", "/a/../b", "/a//b", "http://x/llm", "/a" * 200])
async def test_a_root_path_that_is_no_plain_path_or_hides_a_route_is_refused(given):
    with pytest.raises(UserError, match="--root-path must"):
        parse_root_path(given)


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")
async def test_the_ipv6_wildcard_serves_both_families_and_an_idle_connection_is_closed():
    async with listening(create_app(ScriptedCluster([]), None), host="::", http_timeout_keep_alive=1) as server:
        assert (await server.ask(request("GET /health"), host="::1")).status == 200
        assert server.is_dual_stack
        connection = await server.send(request("GET /health"), host="127.0.0.1")
        assert (await answer(connection)).status == 200
        assert await asyncio.wait_for(connection.reader.read(), 15) == b""
