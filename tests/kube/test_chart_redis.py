"""When the chart runs a Redis, how much memory it and the routers get, and its command with a real Redis."""

import os
import subprocess
from pathlib import Path

import pytest
import redis

from tests.kube.rendering import container_of, render, router_pod
from tests.support.client import wait_until
from tests.support.etcd import BIN
from tests.support.ports import free_port
from tests.support.processes import start_child

REDIS = ("Deployment", "llm-pdserve-redis")
MIB = 2**20


def redis_container(objects):
    return container_of(objects[REDIS]["spec"]["template"])


def start_redis(password, port, folder):
    container = redis_container(render())
    # Redis would otherwise replace the command line that it was started with.
    flags = ["--bind", "127.0.0.1", "--port", str(port), "--set-proc-title", "no"]
    variables = {"PATH": f"{BIN}{os.pathsep}{os.defpath}", "REDIS_PASSWORD": password}
    command = [*container["command"], *container["args"], *flags]
    return start_child(command, env=variables, cwd=folder, stderr=subprocess.PIPE, text=True)


def asks_for_a_password(port):
    try:
        redis.Redis("127.0.0.1", port, retry=None).ping()
    except redis.ConnectionError as error:
        return isinstance(error, redis.AuthenticationError)
    raise AssertionError("Redis answered without a password")


@pytest.mark.parametrize("values", ["", "router.replicas=1", "redis.enabled=false"])
def test_routers_share_the_charts_redis_by_default_and_whenever_there_are_several(values):
    objects = render(f"--set={values}")
    variables = {each["name"]: each for each in container_of(router_pod(objects))["env"]}
    assert variables["PDCTL_REDIS"]["value"] == "redis://:$(REDIS_PASSWORD)@llm-pdserve-redis.default.svc:6379/0"
    assert redis_container(objects)["env"] == [variables["REDIS_PASSWORD"]]
    assert ("NetworkPolicy", "llm-pdserve-redis") in objects


@pytest.mark.parametrize(
    ("values", "urls"),
    [
        ("redis.enabled=false,router.replicas=1", 0),
        ("redis.externalUrl.existingSecret=mine", 1),
        ("router.extraEnv[0].name=PDCTL_REDIS,router.extraEnv[0].value=redis://mine", 1),
        ("router.extraArgs={--redis=redis://mine}", 0),
    ],
)
def test_the_chart_runs_no_redis_beside_the_users_own_or_for_one_router_that_declines(values, urls):
    objects = render(f"--set={values}")
    assert not [key for key in objects if key[1] == "llm-pdserve-redis"]
    names = [each["name"] for each in container_of(router_pod(objects))["env"]]
    assert [name for name in names if "REDIS" in name] == ["PDCTL_REDIS"] * urls


@pytest.mark.parametrize(
    ("values", "max_memory", "requested"),
    [
        ("", "480mb", "640Mi"),
        ("redis.maxMemory=3gb", "3072mb", "4096Mi"),
        ("redis.resources.requests.memory=1Gi", "480mb", "1Gi"),
        ("redis.resources.limits.memory=256Mi", "192mb", "256Mi"),
        ("redis.resources=null", "480mb", "640Mi"),
    ],
)
def test_redis_evicts_before_its_pod_runs_out_of_memory(values, max_memory, requested):
    container = redis_container(render(f"--set={values}"))
    assert container["args"][container["args"].index("--maxmemory") + 1] == max_memory
    assert container["resources"]["requests"]["memory"] == requested


@pytest.mark.parametrize(
    ("values", "requested"),
    [
        ("", "1024Mi"),
        ("router.workers=3", "3072Mi"),
        ("router.workers=3,router.media.reserveMemory=true", "6144Mi"),
        ("router.resources.requests.memory=700Mi", "700Mi"),
        ("router.resources.limits.memory=8Gi", "1024Mi"),
        ("router.resources.limits.memory=0.75Gi", "768Mi"),
        ("router.resources.limits.memory=1G", "953Mi"),
        ("router.resources.limits.memory=536870912", "512Mi"),
    ],
)
def test_a_router_requests_a_gibibyte_for_each_worker_within_its_limit(values, requested):
    requests = container_of(router_pod(render(f"--set={values}")))["resources"]["requests"]
    assert requests == {"cpu": "500m", "memory": requested}


def test_redis_needs_the_password_and_never_has_it_on_its_command_line(tmp_path):
    password = "it's$HOME&`id`+=="
    port = free_port()
    process = start_redis(password, port, tmp_path)
    try:
        wait_until(lambda: asks_for_a_password(port), what="Redis")
        client = redis.Redis.from_url(f"redis://:{password}@127.0.0.1:{port}/0")
        settings = client.config_get("maxmemory", "maxmemory-policy", "save")
        assert settings == {"maxmemory": str(480 * MIB), "maxmemory-policy": "allkeys-lru", "save": ""}
        command_line = Path(f"/proc/{process.pid}/cmdline").read_text()
        assert command_line.startswith("redis-server")
        assert password not in command_line
    finally:
        process.kill()
        process.communicate()


@pytest.mark.parametrize("password", ["", " ", "secret\n", 'a"b', "a\\b", "a/b", "a%41"])
def test_redis_does_not_start_with_a_password_that_is_blank_or_that_routers_would_misread(password, tmp_path):
    process = start_redis(password, free_port(), tmp_path)
    try:
        assert "redis.password is blank, or holds" in process.communicate(timeout=60)[1]
        assert process.returncode == 1
    finally:
        process.kill()
