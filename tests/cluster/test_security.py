"""Every door is shut to a caller without its key."""

import json
import ssl
import urllib.error
import urllib.request
from pathlib import Path

import grpc
import pytest

from pdserve.common.wire import node_pb2_grpc
from tests.reference.checkpoints import write_tiny, write_tokenizer
from tests.support.certificates import make_certificates
from tests.support.client import wait_until
from tests.support.cluster import Cluster, pdctl, up
from tests.support.etcd import Etcd
from tests.support.simulated import SIM_FLAGS


def fetch(url, token=None, body=None, context=None):
    headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {token}"} if token else {})}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context))
    try:
        return opener.open(urllib.request.Request(url, body and json.dumps(body).encode(), headers)).status
    except urllib.error.HTTPError as error:
        return error.code


@pytest.fixture(scope="module")
def router(tmp_path_factory, tiny_model):
    with up(tmp_path_factory.mktemp("default"), tiny_model, *SIM_FLAGS, command="serve") as endpoint:
        yield endpoint
        assert "Traceback" not in endpoint.process.log


def test_the_banner_names_the_bound_address_and_says_that_no_key_guards_it(router):
    router.process.expect(rf"bound to {router.url.removeprefix('http://')}, .* No API key guards it", timeout_s=10)


def test_the_admin_api_always_needs_its_token(router):
    assert fetch(f"{router.url}/admin/status") == fetch(f"{router.url}/admin/drain", "guess", {"node": "n"}) == 401
    assert "needs its admin token" in pdctl("status", f"--url={router.url}", "--admin-token=guess").stderr


@pytest.mark.parametrize("metadata", [(), (("signature-bin", b"guess"),)])
def test_every_call_to_a_node_needs_the_cluster_token(router, metadata):
    node = router.node("mixed")
    metadata = (*metadata, ("node-bin", node["id"].encode()), ("address-bin", node["address"].encode()))
    with grpc.insecure_channel(node["address"], [("grpc.enable_http_proxy", 0)]) as channel:
        stub = node_pb2_grpc.NodeStub(channel)
        for call in (stub.Watch, stub.Generate, stub.Borrow):
            with pytest.raises(grpc.RpcError) as refusal:
                next(call(iter(()), metadata=metadata))
            assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_a_node_with_another_token_or_tokenizer_is_never_used(sim_cluster, tmp_path):
    write_tokenizer(other := write_tiny(tmp_path / "other"), 200)
    stranger, foreigner = (sim_cluster.node("mixed", flag) for flag in ("--cluster-token=other", f"--model={other}"))
    router = sim_cluster.router(f"--model={sim_cluster.model}")
    router.wait_for_state(foreigner.id, "incompatible")
    wait_until(lambda: "cluster token" in router.nodes().get(stranger.id, {}).get("detail", ""))
    assert "tokenizer" in router.nodes()[foreigner.id]["detail"]
    assert fetch(f"{router.url}/health") == 503


@pytest.mark.slow
def test_tls_on_http_grpc_and_etcd(tmp_path, tiny_model):
    files = make_certificates(tmp_path)
    flags = [
        f"--{use}-{kind}-file={getattr(files, f'{kind}_file')}"
        for use in ("etcd", "grpc")
        for kind in ("ca", "cert", "key")
    ]
    with Etcd(tmp_path, tls=files) as etcd, Cluster(tmp_path, etcd, tiny_model, flags, SIM_FLAGS) as cluster:
        nodes = [cluster.node("prefill"), cluster.node("decode")]
        plain = cluster.serve(*nodes)
        secure = cluster.router(f"--ssl-certfile={files.cert_file}", f"--ssl-keyfile={files.key_file}", "--api-key=k")
        context, body = ssl.create_default_context(cafile=files.ca_file), {"prompt": [5] * 40}
        for node in nodes:
            secure.process.expect(f"{node.id} is ready")
        assert pdctl("status", f"--url={secure.url}", f"--ca-file={files.ca_file}").stdout.count("ready") == 2
        assert [fetch(f"{secure.url}/v1/completions", key, body, context) for key in (None, "k")] == [401, 200]
        assert plain.settled()[nodes[1].id]["kv_bytes_received"] > 0
        assert "CERTIFICATE_VERIFY_FAILED" in pdctl("status", f"--url={secure.url}").stderr

        anonymous = grpc.ssl_channel_credentials(Path(files.ca_file).read_bytes())
        address, options = plain.node("decode")["address"], [("grpc.enable_http_proxy", 0)]
        for channel in (grpc.insecure_channel(address, options), grpc.secure_channel(address, anonymous, options)):
            with channel, pytest.raises(grpc.RpcError) as refusal:
                next(node_pb2_grpc.NodeStub(channel).Watch(iter(())))
            assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE
