"""Members that are gRPC servers in the test's own process, on loopback."""

import contextlib

from pdserve.common.registry.records import Fingerprint, Member
from pdserve.common.settings import ClusterSettings
from pdserve.common.wire import node_pb2_grpc
from pdserve.common.wire.channels import Credentials

TOKEN = "the-secret-of-the-cluster"
CREDENTIALS = Credentials(ClusterSettings(), TOKEN)


def record(node_id, address):
    return Member(
        id=node_id,
        address=address,
        host="host",
        pod=None,
        pid=1,
        backend="sim",
        gpus=[],
        model="model",
        served_model_name="model",
        revision="",
        tokenizer="tokenizer",
        fingerprint=Fingerprint(weights="weights", config="config", kv_dtype="float32", block_size=16),
        max_model_len=1024,
        kv_blocks=64,
        kv_block_bytes=64,
    )


@contextlib.asynccontextmanager
async def serving(servicer, node_id="node", port=0):
    """Yields the servicer, with its record as `member`."""
    server, port = CREDENTIALS.listen("127.0.0.1", port)
    servicer.member = record(node_id, f"127.0.0.1:{port}")
    node_pb2_grpc.add_NodeServicer_to_server(servicer, server)
    await server.start()
    try:
        yield servicer
    finally:
        await server.stop(None)
