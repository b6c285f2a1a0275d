"""Members that start after their model's branch on the hub has moved."""

import json

import pytest

from tests.reference.checkpoints import write_tiny
from tests.support.client import wait_until
from tests.support.cluster import TINY_FLAGS, pdctl
from tests.support.hub import NAME, running_hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with running_hub(tmp_path / "cache") as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        yield hub


@pytest.mark.slow
def test_members_join_on_the_commit_of_the_running_nodes(sim_cluster, hub, tmp_path):
    flags = [f"--model={NAME}"]
    old = hub.push(write_tiny(tmp_path / "repo"))
    first = sim_cluster.node("mixed", *flags)
    router = sim_cluster.serve(first)
    new = hub.push(write_tiny(tmp_path / "repo", rope_theta=123.0))
    pull_request = hub.push(write_tiny(tmp_path / "repo", rope_theta=456.0), to_main=False)
    # Records that no node confirms are in the majority, and must not count.
    record = json.loads(sim_cluster.etcd.control("get", f"/pdserve/default/members/{first.id}", "--print-value-only"))
    for name in ("false-1", "false-2"):
        forged = record | {"id": name, "revision": pull_request}
        sim_cluster.etcd.control("put", f"/pdserve/default/members/{name}", json.dumps(forged))

    joining = sim_cluster.node("mixed", *flags)
    rolled_out = sim_cluster.node("mixed", *flags, f"--revision={new}")
    for node in (joining, rolled_out):
        router.wait_for_state(node.id)
    nodes = router.nodes()
    assert [nodes[node.id]["revision"] for node in (first, joining, rolled_out)] == [old, old, new]
    assert [node["id"] for node in nodes.values() if node["standby"]] == [rolled_out.id]

    sim_cluster.node("mixed", *flags, "--count=2").expect(f"at commit {old}")
    given = sim_cluster.router(f"--model={NAME}")
    wait_until(lambda: [node["revision"] for node in given.nodes().values() if node["state"] == "ready"] == [old] * 4)


def test_up_refuses_a_broken_chat_template_before_it_fetches_weights(hub, tmp_path):
    (write_tiny(tmp_path / "repo") / "chat_template.jinja").write_text("{% if %}")
    hub.push(tmp_path / "repo")
    assert "the chat template does not compile" in pdctl("serve", NAME, "--port=0", *TINY_FLAGS).stderr
    assert hub.downloaded_weights() == []
