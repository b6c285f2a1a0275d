import contextlib
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvtransfer import TransferError, handshake
from kvtransfer.card import Card, unix_address
from tests.kvtransfer.rig import TOKEN


def relay(listening, card):
    """Joins one caller to the card's TCP port, and returns the bytes that passed."""
    passed = b""
    with listening.accept()[0] as caller, socket.create_connection((card.host, card.port)) as lender:
        other = {caller: lender, lender: caller}
        with contextlib.suppress(ConnectionError):
            while data := (source := select.select(list(other), [], [])[0][0]).recv(4096):
                other[source].sendall(data)
                passed += data
    return passed


def test_a_local_process_cannot_stand_in_for_a_remote_lender_by_relaying_to_it(new_agent):
    lender, _ = new_agent(["tcp"])  # Like a lender on another machine, it has no Unix socket here.
    card = Card.decode(lender.card)
    with socket.create_server(unix_address(card.id), family=socket.AF_UNIX) as listening, ThreadPoolExecutor() as pool:
        relaying = pool.submit(relay, listening, card)
        with pytest.raises(TransferError, match="different tokens"):
            handshake.connect(card, TOKEN, local=True, timeout_s=60).close()
        assert TOKEN.encode() not in relaying.result()
    handshake.connect(card, TOKEN, local=False, timeout_s=60).close()
