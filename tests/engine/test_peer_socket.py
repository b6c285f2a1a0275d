"""The connection between two of a node's processes."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from pdserve.engine.peer_socket import PeerSocket, make_endpoints


def test_messages_from_many_threads_wait_in_order_for_a_peer_that_comes_late():
    early_end, late_end = make_endpoints()
    with closing(PeerSocket(early_end)) as early:

        def send_many(thread):
            for number in range(1000):
                early.send(b"%d %d" % (thread, number))

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(send_many, range(3)))
        with closing(PeerSocket(late_end)) as late:
            received = [late.receive(30).split() for _ in range(3000)]
            assert late.receive(0) is None
    for thread in (b"0", b"1", b"2"):
        assert [int(number) for sender, number in received if sender == thread] == list(range(1000))


@pytest.mark.parametrize("has_connected", [True, False])
def test_a_peer_that_has_ended_is_noticed_and_sending_to_it_does_not_block(has_connected):
    own_end, peer_end = make_endpoints()
    with closing(PeerSocket(own_end)) as own:
        if has_connected:
            with closing(PeerSocket(peer_end)) as peer:
                own.send(b"hello")
                assert peer.receive(30) == b"hello"
        else:
            os.close(peer_end.lifeline_fd)
        with pytest.raises(EOFError):
            own.receive(30)
        for _ in range(3000):
            own.send(b"lost")
    own.send(b"lost")


def test_a_process_of_another_user_is_turned_away(monkeypatch):
    own_end, peer_end = make_endpoints()
    other_user = os.geteuid() + 1
    with monkeypatch.context() as patch:
        # The socket is made to belong to another user, so this process is the stranger.
        patch.setattr(os, "geteuid", lambda: other_user)
        own = PeerSocket(own_end)
    with closing(own), zmq.Context.instance().socket(zmq.PAIR) as stranger, stranger.get_monitor_socket() as monitor:
        stranger.linger = 0
        stranger.connect(own_end.receive_address)
        stranger.send(b"hello")
        event = None
        while event not in (zmq.EVENT_DISCONNECTED, zmq.EVENT_HANDSHAKE_SUCCEEDED):
            event = recv_monitor_message(monitor)["event"]
        stranger.disable_monitor()
        assert event == zmq.EVENT_DISCONNECTED
        assert own.receive(0) is None
    os.close(peer_end.lifeline_fd)


def test_addresses_are_abstract_so_that_nothing_is_left_on_disk():
    for endpoint in make_endpoints():
        with closing(PeerSocket(endpoint)):
            name = endpoint.receive_address.removeprefix("ipc://")
            assert name.startswith("@") and name in Path("/proc/net/unix").read_text()
            assert not Path(name).exists()
