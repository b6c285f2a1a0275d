"""Installs the released commit, and records what it stores and the names that its docs promise.

    python -m tests.released.record EMPTY_FOLDER

The folder's path and the host's name end up in the records. The tests only read what this wrote, so it need not run
again until there is a new release. keys.yaml and config.yaml are written by hand, as that release's docs describe.
"""

import base64
import contextlib
import json
import re
import shutil
import sys
import time
from pathlib import Path

import yaml

from tests.released.installed import RELEASED_COMMIT, SAMPLES, check_out, install
from tests.support.client import wait_until
from tests.support.etcd import Etcd
from tests.support.redis import RedisServer
from tests.support.rules import write_byte_model

OPEN_KEY = "sk-sample-open"
LIMITED_KEY = "sk-sample-limited"


def value_paths(values, prefix=""):
    for name, value in values.items():
        yield prefix + name
        if isinstance(value, dict):
            yield from value_paths(value, f"{prefix}{name}.")


def write_json(name, value):
    (SAMPLES / name).write_text(json.dumps(value, indent=1) + "\n")


def record_names(pdctl, source):
    docs = "\n".join(page.read_text() for page in source.glob("docs/*.md"))
    commands = re.findall(r"^  ([a-z-]+)  ", pdctl.run("--help").partition("Commands:")[2], re.MULTILINE)
    flags = {}
    for command in commands:
        # A line of the help starts with an option's names, and two spaces part those from its description.
        options = re.findall(r"^  (-\S+(?: \S+)*)", pdctl.run(command, "--help"), re.MULTILINE)
        flags[command] = " ".join(sorted(re.findall(r"(?<![\w-])--?[a-z][\w-]*", " ".join(options))))
    metric_rows = "\n".join(re.findall(r"^\|.*", (source / "docs/monitoring.md").read_text(), re.MULTILINE))
    values = yaml.safe_load((source / "deploy/helm/values.yaml").read_text())
    names = {
        "flags": flags,
        "variables": sorted(set(re.findall(r"PDCTL_[A-Z][A-Z_]*", docs))),
        "routes": sorted(set(re.findall(r"`((?:GET|POST|DELETE) /[^`]*)`", docs))),
        "metrics": sorted(set(re.findall(r"`((?:vllm|pdserve):\w+)`", metric_rows))),
        "chart_values": list(value_paths(values)),
    }
    write_json("names.json", names)


def record_values_files(source):
    chart = source / "deploy/helm"
    (SAMPLES / "values").mkdir(exist_ok=True)
    for example in chart.glob("examples/*.yaml"):
        shutil.copy(example, SAMPLES / "values")
    # `helm get values --all` prints this for a release with default values.
    (SAMPLES / "values/all.yaml").write_text(yaml.safe_dump(yaml.safe_load((chart / "values.yaml").read_text())))


def record_stores(pdctl, model, folder):
    with contextlib.ExitStack() as stack:
        etcd = stack.enter_context(Etcd(folder / "etcd"))
        redis = stack.enter_context(RedisServer(folder))
        # With no token given, the members make one and keep it in etcd.
        cluster = [f"--etcd={etcd.endpoint}"]
        keys = f"--api-keys-file={SAMPLES / 'keys.yaml'}"
        router = stack.enter_context(pdctl.running("router", "--port=0", f"--redis={redis.url}", keys, *cluster))
        node = ["node", "--backend=sim", f"--model={model}", "--served-model-name=tiny", "--role=mixed", *cluster]
        for server in [stack.enter_context(pdctl.running(*node)) for _ in range(2)]:
            router.expect(server.expect(r"(node-\w+): serving as")[1])
        router.wait_until_healthy()
        pdctl.run("scale", "prefill=1", "decode=1", f"--url={router.url}")
        wait_until(lambda: "to prefill" in etcd.control("get", "/pdserve/default/events"), what="the events")

        def respond(key, **fields):
            status, response = router.call("POST", "/v1/responses", {"max_output_tokens": 16, **fields}, key)
            assert status == 200, response
            return response

        first = respond(OPEN_KEY, input="My name is Zoë.", instructions="Be brief.", metadata={"topic": "names"})
        second = respond(OPEN_KEY, input="What is my name?", previous_response_id=first["id"])
        third = respond(OPEN_KEY, input="Spell it.", previous_response_id=second["id"], store=False)
        deleted = respond(OPEN_KEY, input="Forget this.")
        assert router.call("DELETE", f"/v1/responses/{deleted['id']}", key=OPEN_KEY)[0] == 200
        respond(LIMITED_KEY, input="This uses the key's one request.", store=False)

        listing = json.loads(etcd.control("get", "--prefix", "/pdserve/", "-w", "json"))
        records = {
            base64.b64decode(kv["key"]).decode(): base64.b64decode(kv["value"]).decode() for kv in listing["kvs"]
        }
        write_json("etcd.json", records)
        entries = {
            "recorded_at": time.time(),
            "strings": {},
            "hashes": {},
            "responses": [first, second],
            "deleted": deleted["id"],
            "third_turn_input_tokens": third["usage"]["input_tokens"],
        }
        for name in redis.client.scan_iter():
            kind = redis.client.type(name)
            if kind == b"string":
                entries["strings"][name.decode()] = redis.client.get(name).decode()
            elif kind == b"hash":
                fields = redis.client.hgetall(name)
                entries["hashes"][name.decode()] = {field.decode(): value.decode() for field, value in fields.items()}
        write_json("redis.json", entries)


def main():
    folder = Path(sys.argv[1]).resolve()
    source = check_out(RELEASED_COMMIT, folder / "source")
    pdctl = install(source, folder / "installed")
    model = write_byte_model(folder / "tiny")
    record_names(pdctl, source)
    record_values_files(source)
    pdctl.run(
        "fit", f"--model={model}", "--backend=paddle", "--max-num-batched-tokens=64", "-o", SAMPLES / "profile.json"
    )
    with pdctl.running("serve", model, "--config", SAMPLES / "config.yaml") as server:
        server.wait_until_healthy()
    record_stores(pdctl, model, folder)


if __name__ == "__main__":
    main()
