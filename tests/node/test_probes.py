import socket

import pytest

from pdserve.common.errors import UserError
from pdserve.common.settings import NodeSettings
from pdserve.node.probes import serve_probes


async def test_a_port_in_use_is_named_once():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(UserError, match=rf"^cannot listen on 127\.0\.0\.1:{port}: Address already in use$"):
            await serve_probes(NodeSettings(node_host="127.0.0.1", http_port=port), list, 1)
