"""Routers with several workers, keys and a Redis, in front of simulated nodes."""

import base64
import contextlib
import functools
import re
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.reference.checkpoints import write_tiny_multimodal
from tests.reference.media import image_file
from tests.support.client import wait_until
from tests.support.cluster import up
from tests.support.redis import PASSWORD, RedisServer
from tests.support.refusals import refused_pdctl

KEYS = "version: 1\nkeys: [{key: sk-limited, requests_per_minute: 4}, {key: sk-one}, {key: sk-two}]"


def worker_of(router, starts=1):
    def pids():
        found = re.findall(r"worker 2 is serving, as process (\d+)", router.process.log)
        return found[starts - 1 :]

    return psutil.Process(int(wait_until(pids, what="the worker")[0]))


def through(router, worker, number, act):
    """Has one of the two processes accept what `act` opens, by stopping the other for that moment."""
    first = psutil.Process(router.process.popen.pid)
    accepting, other = (first, worker) if number == 1 else (worker, first)
    held = {each.raddr for each in accepting.net_connections()}
    other.suspend()
    try:
        wait_until(lambda: other.status() == psutil.STATUS_STOPPED)
        result = (pool := ThreadPoolExecutor(1)).submit(act)
        pool.shutdown(wait=False)
        wait_until(lambda: result.done() or {each.raddr for each in accepting.net_connections()} - held)
    finally:
        other.resume()
    return result.result(60)


def metric(router, name, **labels):
    text = urllib.request.urlopen(f"{router.url}/metrics").read().decode()
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


def test_workers_are_one_router_to_operators_and_end_with_it(tmp_path, tiny_model):
    flags = [tiny_model, "--backend=sim", "--workers=2", "-dp", "2", "--trust-remote-code"]
    with up(tmp_path, *flags, command="serve") as router:
        worker = worker_of(router)
        assert len(router.nodes()) == 2

        def ask(number, tokens):
            return through(router, worker, number, lambda: router.ask([5, 6, 7], tokens).started())

        ask(2, 3).result()  # The first process has no series for this model yet.
        assert metric(router, "vllm:e2e_request_latency_seconds_bucket", le="+Inf") == 1
        answers = [ask(number, 400) for number in (1, 2, 2)]
        status = through(router, worker, 2, lambda: router.admin.call("status"))
        assert status["router"]["streams"] == sum(node["streams"]["decoding"] for node in status["nodes"]) == 3
        assert metric(router, "pdserve:leader") == 1 and metric(router, "pdserve:nodes", state="ready") == 2
        router.set_role(status["nodes"][0]["id"], "decode")
        assert all(answer.result() for answer in answers)
        assert metric(router, "vllm:generation_tokens_total") == 1203
        assert metric(router, "pdserve:role_changes_total") == 1

        worker.kill()
        worker = worker_of(router, starts=2)
        assert metric(router, "vllm:generation_tokens_total") == 1203
        last, everyone = ask(2, 200), psutil.Process(router.process.popen.pid).children(recursive=True)
        router.process.popen.send_signal(signal.SIGTERM)
        assert len(last.result()) == 200 and router.process.popen.wait(30) == 0
        assert not psutil.wait_procs(everyone, 10)[1] and "Traceback" not in router.process.log


@pytest.mark.slow
def test_routers_and_their_workers_share_limits_and_responses_and_outlast_redis(cluster, tmp_path):
    (tmp_path / "keys.yaml").write_text(KEYS)
    with RedisServer(tmp_path) as redis:
        flags = [f"--api-keys-file={tmp_path / 'keys.yaml'}", f"--redis={redis.url}", "--log-level=debug"]
        node = cluster.node("mixed", "--backend=sim")
        a, b = (cluster.serve(node, flags=[*flags, f"--workers={workers}"], sabotage="patient") for workers in (2, 1))
        worker = worker_of(a)
        # Each client keeps the connection that it has made to one process.
        clients = [openai.OpenAI(base_url=f"{each.url}/v1", api_key="sk-one", max_retries=0) for each in (a, a, b)]
        for number in (1, 2):
            through(a, worker, number, clients[number - 1].models.list)

        def create(client, key="sk-one", **fields):
            return client.with_options(api_key=key).responses.create(input="t5", max_output_tokens=2, **fields)

        def is_admitted(client):
            try:
                return bool(create(client, "sk-limited"))
            except openai.RateLimitError:
                return False

        def found(client, response_id):
            with contextlib.suppress(openai.NotFoundError):
                return client.responses.retrieve(response_id)

        assert [is_admitted(client) for client in clients * 2] == [True] * 4 + [False] * 2
        first = create(clients[1])
        second = create(clients[2], previous_response_id=first.id)
        assert second.usage.input_tokens == first.usage.input_tokens + 5
        assert clients[0].responses.retrieve(second.id) == second
        with pytest.raises(openai.NotFoundError):
            clients[2].with_options(api_key="sk-two").responses.retrieve(first.id)
        stored = b"".join(name + redis.client.dump(name) for name in redis.client.scan_iter())
        assert first.id.encode() in stored and not re.search(b"sk-(limited|one|two)", stored)

        with redis.frozen():
            assert clients[0].responses.retrieve(create(clients[1]).id).output_text
        redis.kill()
        alone = create(clients[1], previous_response_id=first.id)
        assert not is_admitted(clients[0]) and clients[0].responses.retrieve(alone.id) == alone
        redis.start()
        assert wait_until(lambda: found(clients[2], alone.id)) == alone  # Each router finds Redis at its own next beat.
        assert not any(re.search(f"sk-(limited|one|two)|{PASSWORD}", each.process.log) for each in (a, b))

        a.process.popen.kill()
        wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE, 10, "the worker's end")


def test_a_bad_keys_file_stops_the_start_before_any_download():
    result = refused_pdctl("serve", "no/such-model", "--api-keys-file=/no/keys.yaml")
    assert result.stderr == "error: cannot read /no/keys.yaml: No such file or directory\n"


@pytest.mark.slow
def test_a_node_fetches_an_image_from_the_worker_that_has_it(tmp_path):
    model = write_tiny_multimodal(tmp_path / "model", "qwen3_vl")
    with up(tmp_path, str(model), "--backend=sim", "--workers=2", command="serve") as router:
        worker = worker_of(router)

        def ask(seed):
            url = "data:image/png;base64," + base64.b64encode(image_file(seed, height=32, width=32)).decode()
            message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
            with openai.OpenAI(base_url=f"{router.url}/v1", api_key="none", max_retries=0) as client:
                return client.chat.completions.create(model="default", messages=[message], max_tokens=1)

        for number in (1, 2):
            reply = through(router, worker, number, functools.partial(ask, number))
            assert reply.usage.prompt_tokens_details.image_tokens == 16
        assert [node["media_items_encoded"] for node in router.settled().values()] == [2]
