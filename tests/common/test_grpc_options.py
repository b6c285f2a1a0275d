"""gRPC passes over an option that it does not know, so a misspelt or withdrawn one would fail in silence."""

from pathlib import Path

from grpc._cython import cygrpc

from pdserve.common.registry import embedded, etcd_server
from pdserve.common.wire import channels
from pdserve.router.workers import private_socket


def test_the_installed_library_knows_every_option_that_we_set():
    library = Path(cygrpc.__file__).read_bytes()
    lists = (channels._CLIENT_OPTIONS, channels._SERVER_OPTIONS, embedded._SERVER_OPTIONS, etcd_server._CHANNEL_OPTIONS)
    lists += (private_socket._CLIENT_OPTIONS, private_socket._SERVER_OPTIONS)
    assert [name for options in lists for name, _ in options if f"{name}\0".encode() not in library] == []
