"""`pdctl chat` and `pdctl run-batch`, as processes, against the real API in front of a scripted cluster."""

import asyncio
import json
import signal
from asyncio.subprocess import PIPE

import pytest

from pdserve.cli.commands.batch.files import Results, read_requests
from pdserve.common.errors import UserError
from pdserve.router.accounts.accounts import LocalAccounts
from pdserve.router.api.app import create_app
from pdserve.router.streams.generation import OverloadedError
from tests.router.api.scripted import ScriptedCluster, serving
from tests.router.text.tiny_tokenizers import EOS, load_tiny_model
from tests.support.cluster import PDCTL
from tests.support.ports import free_port

HELLO = [b"Hel", b"lo", [EOS]]


@pytest.fixture
def cluster():
    return ScriptedCluster([HELLO])


@pytest.fixture
async def start(cluster, tmp_path):
    model = load_tiny_model(tmp_path)

    async def get_model(name):
        return model

    async with serving(create_app(cluster, get_model, accounts=LocalAccounts("sk-a"))) as url:
        yield lambda command, *flags: asyncio.create_subprocess_exec(
            *PDCTL, command, f"--url={url}/v1", "--api-key=sk-a", *flags, stdin=PIPE, stdout=PIPE, stderr=PIPE
        )


async def finish(starting, typed=b""):
    process = await starting
    out, errors = await process.communicate(typed)
    return process.returncode, out.decode(), errors.decode()


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


def line(custom_id, **fields):
    request = {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": {"prompt": custom_id}}
    return json.dumps(request | fields, ensure_ascii=False) + "\n"


def batch(folder, *lines):
    (folder / "in.jsonl").write_text("".join(lines))
    return "run-batch", "-i", folder / "in.jsonl", "-o", folder / "out.jsonl"


def results(folder):
    return [json.loads(each) for each in (folder / "out.jsonl").read_bytes().splitlines()]


async def test_chat_keeps_the_conversation_and_prints_no_terminal_codes(start, cluster):
    cluster.scripts = [[b"a\x1b[2J\nb", [EOS]]]
    assert await finish(start("chat", "--system-prompt=S"), b"One\n\nTwo\n") == (0, "a[2J\nb\n" * 2, "")
    assert bytes(cluster.last_request.prompt[1:]) == b"[system]S[user]One[assistant]a\x1b[2J\nb[user]Two[assistant]"
    status, _, errors = await finish(start("chat", "-q", "x" * 600))
    assert status == 1 and errors.startswith("error: This model's maximum context length")


async def test_chat_says_when_its_input_has_another_encoding(start, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "utf-8:strict")
    assert await finish(start("chat"), b"One\n\xe9\n") == (1, "Hello\n", "error: the message is not text in utf-8\n")


async def test_text_that_the_terminal_cannot_encode_is_escaped(start, cluster, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    cluster.scripts = [["café".encode(), [EOS]]]
    assert await finish(start("chat", "-q", "x")) == (0, "caf\\xe9\n", "")


async def test_a_batch_answers_each_route_and_a_rerun_sends_only_what_failed(start, cluster, tmp_path):
    chat = line(
        "chat", url="/v1/chat/completions", body={"messages": [{"role": "user", "content": "x"}], "stream": True}
    )
    good = [chat, line("a\u2028é"), line("response", url="/v1/responses", body={"input": "x"})]
    status, _, errors = await finish(start(*batch(tmp_path, *good, line("bad", body={}))))
    by_id = {result["custom_id"]: result for result in results(tmp_path)}
    assert status == 1 and "3 of 4 requests are answered" in errors and "'bad' got 400" in errors
    assert by_id["chat"]["response"]["body"]["choices"][0]["message"]["content"] == "Hello"
    assert by_id["a\u2028é"]["error"] is None and by_id["bad"]["response"]["status_code"] == 400

    assert (await finish(start(*batch(tmp_path, *good, line("bad")))))[0] == 0
    assert len(cluster.generations) == 4 and [result["error"] for result in results(tmp_path)] == [None] * 4


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
async def test_an_interrupted_batch_keeps_its_finished_lines_and_goes_on(start, cluster, tmp_path, how):
    command = batch(tmp_path, *(line(f"r{number}") for number in range(5)))
    cluster.scripts = [[]]
    process = await start(*command)
    await until(lambda: len(cluster.generations) == 5)
    for generation in cluster.generations[:3]:
        generation.steps.put_nowait([EOS])
    await until(lambda: (tmp_path / "out.jsonl").read_bytes().count(b"\n") == 3)
    with pytest.raises(UserError, match="another run is writing"):
        Results(tmp_path / "out.jsonl", [])
    process.send_signal(how)
    assert b"Traceback" not in (await process.communicate())[1] and process.returncode
    kept = results(tmp_path)
    with (tmp_path / "out.jsonl").open("a") as file:
        file.write('{"id": "batch_req_12')  # as a full disk would leave it
    cluster.scripts = [HELLO]
    assert (await finish(start(*command)))[0] == 0 and len(cluster.generations) == 7
    assert results(tmp_path)[:3] == kept and len({result["custom_id"] for result in results(tmp_path)}) == 5


async def test_a_batch_waits_out_a_429_and_stops_for_what_would_fail_every_line(start, cluster, tmp_path):
    command = batch(tmp_path, line("a"))
    for flag, cause in (("--api-key=no", "needs a valid key"), (f"--url=127.0.0.1:{free_port()}", "no router answers")):
        status, _, errors = await finish(start(*command, flag))
        assert status == 1 and cause in errors and results(tmp_path) == []

    def refuse_once(requests):
        del cluster.start
        raise OverloadedError

    cluster.start = refuse_once
    assert (await finish(start(*command)))[0] == 0 and results(tmp_path)[0]["response"]["status_code"] == 200


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_batch_saved_on_windows_is_the_same_batch(tmp_path, encoding, newline):
    (tmp_path / "a").write_text(line("é"))
    (tmp_path / "b").write_text("\n" + line("é") + " \n", encoding, newline=newline)
    assert read_requests(tmp_path / "a") == read_requests(tmp_path / "b")


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (line("a"), "also has the custom_id 'a'"),
        (line("b", url="/v1/embeddings"), "url must be one of"),
        (line("b", url="@elsewhere/v1/completions"), "url must be one of"),
        (line("b", method="GET"), "method must be POST"),
        (line("b", body=None), "body must be an object"),
        (line(None), "custom_id must be"),
        ('{"custom_id": \n', "each line must be one whole JSON object"),
    ],
)
def test_a_bad_line_is_named_before_anything_is_sent(tmp_path, second, cause):
    with pytest.raises(UserError, match=f"line 2: .*{cause}"):
        read_requests(batch(tmp_path, line("a"), second)[2])


def test_an_output_that_is_not_this_batchs_is_left_as_it_is(tmp_path):
    *_, source, _, output = batch(tmp_path, line("a"))
    earlier = Results(output, requests := read_requests(source))
    earlier.add(requests[0], 200, {})
    earlier.close()
    changed = read_requests(batch(tmp_path, line("a", body={"prompt": "another"}))[2])
    for path in (output, source):
        before = path.read_bytes()
        with pytest.raises(UserError, match="line 1, is no answer to one of these requests"):
            Results(path, changed)
        assert path.read_bytes() == before


async def test_complete_continues_each_line_on_its_own_with_no_template(start, cluster):
    assert await finish(start("complete", "--max-tokens=4"), b"One\n\nTwo\n") == (0, "Hell\n" * 2, "")
    assert [bytes(generation.request.prompt[1:]) for generation in cluster.generations] == [b"One", b"Two"]
