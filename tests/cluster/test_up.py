"""How `pdctl up` starts, restarts nodes, ends, and answers ordinary mistakes."""

import os
import re
import signal
import socket

import psutil
import pytest

from pdserve.common.runtime.local_token import find_routers
from tests.reference.checkpoints import write_tiny
from tests.support.client import wait_until
from tests.support.cluster import TINY_FLAGS, Process, pdctl, up
from tests.support.refusals import refused_pdctl
from tests.support.simulated import SIM_FLAGS


def all_gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return wait_until(lambda: not any(map(alive, processes)), 20, "every child to end")


def test_a_dead_node_is_restarted_in_its_last_role(tmp_path, tiny_model, sim_oracle, prompt):
    with up(tmp_path, tiny_model, *SIM_FLAGS, command="serve") as cluster:
        old = cluster.node("mixed")
        cluster.set_role(old["id"], "decode")
        answer = cluster.ask(prompt(20), 300).started()
        os.kill(old["pid"], signal.SIGKILL)
        assert sim_oracle.agrees(answer.prompt, answer.result())
        assert cluster.node("decode")["id"] != old["id"]


@pytest.mark.slow
def test_a_restarted_node_serves_the_model_that_was_started_or_nothing(tmp_path, oracle, prompt):
    model = write_tiny(tmp_path / "model")
    with up(tmp_path, model, *TINY_FLAGS, command="serve") as cluster:
        weights = (model / "model.safetensors").read_bytes()
        write_tiny(model, seed=1, rope_theta=123.0)
        os.kill(cluster.node("mixed")["pid"], signal.SIGKILL)
        cluster.process.expect("have changed since the first node loaded them", 60)
        assert all(node["state"] != "ready" for node in cluster.nodes().values())

        (tmp_path / "restored").write_bytes(weights)
        (tmp_path / "restored").replace(model / "model.safetensors")  # config.json stays altered.
        tokens = prompt(20)
        assert oracle.agrees(tokens, cluster.ask(tokens).result())


@pytest.mark.parametrize(
    ("ending", "backend"),
    [
        (signal.SIGTERM, "sim"),
        (signal.SIGKILL, "sim"),
        # This case also shows that Paddle leaves no file and no warning.
        pytest.param(signal.SIGINT, "paddle", marks=pytest.mark.slow),
    ],
)
def test_it_leaves_nothing_behind_and_finishes_its_streams_if_it_can(tmp_path, tiny_model, prompt, ending, backend):
    (scratch := tmp_path / "scratch").mkdir()
    env = {"TMPDIR": str(scratch), "XDG_RUNTIME_DIR": str(scratch)}
    flags, sabotage = {"paddle": (TINY_FLAGS, "slow"), "sim": (SIM_FLAGS, "")}[backend]
    with up(tmp_path, tiny_model, *flags, command="serve", env=env, sabotage=sabotage) as cluster:
        children = psutil.Process(cluster.process.popen.pid).children(recursive=True)
        answer = cluster.ask(prompt(20), 300).started()
        cluster.process.popen.send_signal(ending)
        if ending != signal.SIGKILL:
            assert len(answer.result()) == 300
            assert cluster.process.popen.wait() == 0
        assert len(children) == 2 and all_gone(children)
        log = cluster.process.log
        if ending == signal.SIGKILL:  # The kernel closes its sockets before it signals the children.
            log = re.sub(r"WARNING (\S+: cannot watch /pdserve/)", r"\1", log)
        assert "Traceback" not in log and "WARNING" not in log
        assert cluster.url not in [router.url for router in find_routers()]
        assert not list(scratch.iterdir())


def test_ctrl_c_during_start_up_is_quiet(tmp_path, tiny_model):
    process = Process(tmp_path, ["up", "--port=0", f"--model={tiny_model}", *TINY_FLAGS])
    parent = psutil.Process(process.popen.pid)
    children = wait_until(lambda: len(found := parent.children(recursive=True)) == 4 and found)
    process.popen.send_signal(signal.SIGINT)
    assert process.popen.wait() == 0 and all_gone(children)
    assert "Traceback" not in process.log


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--prefill=0 --decode=0", "a cluster needs a node"),
        ("--model=/no/such/folder", "is not a folder"),
        ("--block-size=0", "--block-size must be from 1 to 1024, not 0"),
        ("--gpu-memory-utilization=nan", "--gpu-memory-utilization must be"),
        ("--backend=tpu", "must be one of auto, paddle, cuda"),
        ("--ssl-certfile=a", "go together"),
        ("--backend=cuda", "the cuda backend needs"),
        ("--max-model-len=5000 --prefill=1", "above the model's limit, 4096"),
        ("--backend=sim --max-model-len=100 --num-gpu-blocks-override=2", "does not fit the KV pool"),
        ("--swap-space=1e9", "no room for --swap-space"),
        ("--max-nodes=1 --mixed=1", "less than the 2 nodes"),
        ("--dtype=bfloat16", "float32 only"),
        ("--cache-transfer-protocol=pigeon", "pigeon"),
    ],
)
def test_a_mistake_is_named(tiny_model, flags, words):
    run = refused_pdctl(
        "up", "--port=0", "--prefill=0", f"--model={tiny_model}", *flags.split(), CUDA_VISIBLE_DEVICES=""
    )
    (line,) = (line for line in run.stderr.splitlines() if "error" in line)
    assert run.returncode == 1 and words in line and "Traceback" not in run.stderr


def test_a_port_in_use_and_an_unsupported_model_get_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert (
            pdctl("up", f"--port={port}").stderr
            == f"error: cannot listen on 127.0.0.1:{port}: Address already in use\n"
        )
    (line,) = refused_pdctl("serve", write_tiny(tmp_path, model_type="mamba"), "--port=0").stderr.splitlines()
    assert "'mamba') is not supported" in line
