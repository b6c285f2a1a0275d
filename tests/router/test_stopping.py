"""A router whose requests outlast its drain timeout."""

import asyncio
import logging

import aiohttp

from pdserve.common.settings import RouterSettings
from pdserve.router.api.app import create_app
from pdserve.router.http.limits import HttpLimits
from pdserve.router.http.listener import HttpListener
from tests.router.api.scripted import events_of
from tests.router.rig import running_rig
from tests.router.text.tiny_tokenizers import load_tiny_model

BODY = {"prompt": "a", "max_tokens": 100}


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def errors_in(caplog):
    ours = [record for record in caplog.records if record.name.startswith(("uvicorn", "pdserve.router"))]
    return [record.getMessage() for record in ours if record.levelno >= logging.ERROR]


async def test_each_client_is_told_why_and_no_error_is_logged(tmp_path, caplog):
    model = load_tiny_model(tmp_path)
    listener = HttpListener(RouterSettings(port=0), limits=HttpLimits(final_error_timeout_s=3600))
    stop = asyncio.Event()

    async def get_model(name):
        await dispatcher.wait_for(lambda: name != "yet-to-come")
        return model

    async with running_rig() as rig, aiohttp.ClientSession(listener.url) as http:
        await rig.add()
        dispatcher = rig.dispatcher
        serving = asyncio.create_task(listener.serve(create_app(dispatcher, get_model), stop, 0, dispatcher.give_up))
        streamed = await http.post("/v1/completions", json={**BODY, "stream": True})
        await rig.step(2)
        others = asyncio.gather(http.post("/v1/completions", json={**BODY, "n": 2}), http.get("/v1/models/yet-to-come"))
        await until(lambda: len(dispatcher.streams) == 3 and dispatcher._awaiting_node)
        stop.set()

        *chunks, last = events_of(await streamed.text())
        assert len("".join(chunk["choices"][0]["text"] for chunk in chunks)) == 2
        assert [response.status for response in await others] == [503, 503]
        for reply in (last, *[await response.json() for response in await others]):
            assert reply["error"]["code"] == "unavailable" and "the router is stopping" in reply["error"]["message"]
        await serving
        assert not dispatcher.streams and not errors_in(caplog)


async def test_a_client_that_neither_sends_nor_reads_is_cut_off(caplog):
    limits = HttpLimits(final_error_timeout_s=0, handler_exit_timeout_s=3600)
    listener = HttpListener(RouterSettings(port=0), limits=limits)
    stop = asyncio.Event()
    began = asyncio.Event()
    told = []

    async def app(scope, receive, send):
        began.set()
        told.append((await receive())["type"])

    serving = asyncio.create_task(listener.serve(app, stop, 0, lambda: told.append("give up")))
    _, writer = await asyncio.open_connection("127.0.0.1", int(listener.url.rpartition(":")[2]))
    writer.write(b"POST / HTTP/1.1\r\nHost: test\r\nContent-Length: 5\r\n\r\n")
    await began.wait()
    stop.set()
    await serving
    writer.close()
    assert told == ["give up", "http.disconnect"] and not errors_in(caplog)
