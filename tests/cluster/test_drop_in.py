"""A real model on a prefill and a decode node, started with FastDeploy's flags, behind two workers that speak TLS."""

import json
import os
import pty
import select
import signal
import ssl
from typing import Literal

import openai
import pydantic
import pytest

from pdserve.common.settings import DEFAULT_MODEL
from tests.support.certificates import make_certificates
from tests.support.client import wait_until
from tests.support.cluster import PDCTL, Process, pdctl
from tests.support.etcd import Etcd
from tests.support.processes import start_child

pytestmark = pytest.mark.slow

QUESTION = "What is the capital of France? Answer with one short sentence."


class Capital(pydantic.BaseModel):
    city: Literal["Rome", "Paris"]


@pytest.fixture(scope="module")
def access(tmp_path_factory):
    """The variables with which pdctl reaches the router."""
    folder = tmp_path_factory.mktemp("drop-in")
    tls, started = make_certificates(folder), []
    (folder / "flags.yaml").write_text(f"model: {DEFAULT_MODEL}\nmax_model_len: 1K\nnum_gpu_blocks_override: 256\n")
    with Etcd(folder) as etcd:
        try:
            shared = [f"--etcd={etcd.endpoint}", "--cluster-token=shared"]
            flags = ["--backend=paddle", "--config", folder / "flags.yaml", "--engine-worker-queue-port", "8182"]
            for role in ("prefill", "decode"):
                started.append(Process(folder, ["serve", "--splitwise-role", role, *flags, *shared]))
            flags = [
                "--workers=2",
                "--api-key=sk-a",
                f"--ssl-certfile={tls.cert_file}",
                f"--ssl-keyfile={tls.key_file}",
            ]
            started.append(router := Process(folder, ["router", "--port=0", *flags, *shared]))
            for line in ("worker 2 is serving", *(f"{node.id} is ready" for node in started[:2])):
                router.expect(line)
            access = {"PDCTL_URL": router.expect(r"on (https\S+)")[1], "PDCTL_CA_FILE": tls.ca_file}
            nodes = json.loads(pdctl("status", "--json", **access).stdout)["nodes"]
            assert [(node["role"], node["max_model_len"]) for node in nodes] == [("prefill", 1024), ("decode", 1024)]
            yield access | {"PDCTL_API_KEY": "sk-a"}
            assert "Traceback" not in router.log
        finally:
            for process in started:
                process.kill()


def test_the_official_client_holds_a_conversation_with_a_schema_and_a_call(access):
    http = openai.DefaultHttpxClient(verify=ssl.create_default_context(cafile=access["PDCTL_CA_FILE"]))
    responses = openai.OpenAI(base_url=f"{access['PDCTL_URL']}/v1", api_key="sk-a", http_client=http).responses
    greedy = {"model": "default", "temperature": 0, "max_output_tokens": 60}
    first = responses.create(input=QUESTION, **greedy)
    assert "Paris" in first.output_text
    again = {"input": "Give that city as JSON.", "previous_response_id": first.id, **greedy}
    with responses.stream(text_format=Capital, **again) as stream:
        second = stream.get_final_response()
    assert second.output_parsed == Capital(city="Paris") and second.usage.input_tokens_details.cached_tokens
    (call,) = responses.parse(tools=[openai.pydantic_function_tool(Capital)], tool_choice="required", **again).output
    assert isinstance(call.parsed_arguments, Capital)


def test_a_batch_is_answered(access, tmp_path):
    body = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 10}
    lines = [{"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body} for name in "abcdef"]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    result = pdctl("run-batch", "-i", tmp_path / "in", "-o", "/dev/stdout", **access)
    assert result.returncode == 0 and ["Paris" in line for line in result.stdout.splitlines()] == [True] * 6


def test_in_a_terminal_ctrl_c_stops_the_answer_and_the_chat_goes_on(access):
    ours, theirs = pty.openpty()
    chat = start_child([*PDCTL, "chat", "--temperature=0"], stdin=theirs, stdout=theirs, env=os.environ | access)
    screen = bytearray()

    def shown():
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 4096))
        return screen

    try:
        wait_until(lambda: shown().endswith(b"> "))
        os.write(ours, b"Write a very long story.\n")
        wait_until(lambda: len(shown().partition(b"story.")[2]) > 12)
        chat.send_signal(signal.SIGINT)
        wait_until(lambda: shown().endswith(b"\n> "))
        os.write(ours, f"{QUESTION}\n".encode())
        wait_until(lambda: b"Paris" in shown() and screen.endswith(b"\n> "))
        os.write(ours, b"\x04")
        assert chat.wait(30) == 0
    finally:
        chat.kill()
        os.close(ours)
        os.close(theirs)
