"""Serving while etcd is down, and after it has lost everything."""

import json
import time

import pytest

from pdserve.common.registry.membership import LEASE_TTL_S
from tests.support.client import wait_until
from tests.support.cluster import Cluster, pdctl
from tests.support.etcd import Etcd
from tests.support.simulated import SIM_FLAGS


def test_the_cluster_serves_through_an_outage_and_registers_again_as_it_stands(sim_cluster, sim_oracle, prompt):
    etcd = sim_cluster.etcd
    first, second = sim_cluster.node("decode"), sim_cluster.node("prefill")
    router = sim_cluster.serve(first, second)
    router.set_role(first.id, "prefill")
    router.set_role(second.id, "decode")
    wait_until(lambda: all(node["role"] == node["reported_role"] for node in router.nodes().values()))

    def serves_through_both():
        tokens = prompt(40)
        with router.measuring() as work:
            assert sim_oracle.agrees(tokens, router.ask(tokens).result())
        return work[first.id][0] == 39

    etcd.kill()
    time.sleep(LEASE_TTL_S + 1)
    assert serves_through_both()
    assert "registry" in pdctl("drain", first.id, f"--url={router.url}").stderr

    etcd.wipe()
    etcd.start()
    assert serves_through_both()
    wait_until(lambda: len(roles_in(etcd)) == 2)
    newcomer = sim_cluster.serve(first, second)
    assert roles_in(etcd) == {name: node["role"] for name, node in newcomer.nodes().items()}
    assert roles_in(etcd) == {first.id: "prefill", second.id: "decode"}
    assert router.count("resumed") == 0


@pytest.mark.slow
def test_a_router_alone_keeps_the_shared_token_through_a_loss_of_data(tmp_path, tiny_model, prompt):
    with Etcd(tmp_path) as etcd, Cluster(tmp_path, etcd, tiny_model, shared_flags=(), node_flags=SIM_FLAGS) as cluster:
        router = cluster.router()
        etcd.kill()
        etcd.wipe()
        etcd.start()
        router.wait_for_state(cluster.node("mixed").id)
        assert router.ask(prompt(4)).result()


def test_records_that_cannot_be_read_are_passed_over(sim_cluster, prompt):
    etcd = sim_cluster.etcd
    etcd.control("put", "/pdserve/default/members/broken", "{")
    etcd.control("put", "/pdserve/default/roles/later", json.dumps({"role": "decode", "version": 2}))
    node = sim_cluster.node("mixed")
    router = sim_cluster.serve(node)
    assert router.ask(prompt(4)).result() and list(router.nodes()) == [node.id]
    assert "it has format 2, not 1" in router.process.log


def roles_in(etcd):
    lines = etcd.control("get", "--prefix", "/pdserve/default/roles/").splitlines()
    return {
        key.rpartition("/")[2]: json.loads(value)["role"] for key, value in zip(lines[::2], lines[1::2], strict=True)
    }
