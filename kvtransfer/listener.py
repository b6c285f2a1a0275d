"""Accepts borrowers' connections and gives each a thread."""

import logging
import os
import select
import socket
import threading
from collections.abc import Callable, Sequence

from kvtransfer.channel import Channel
from kvtransfer.errors import TransferError, explain

log = logging.getLogger("kvtransfer")

# At most this many connections may be waiting to prove that they know the token.
_MAX_UNAUTHENTICATED = 256
_ACCEPT_RETRY_S = 0.1


class Listener:
    def __init__(
        self,
        sockets: Sequence[socket.socket],
        authenticate: Callable[[Channel], None],
        serve: Callable[[Channel], None],
    ) -> None:
        self._sockets = {listening.fileno(): listening for listening in sockets}
        self._authenticate = authenticate
        self._serve = serve
        self._unauthenticated_slots = threading.Semaphore(_MAX_UNAUTHENTICATED)
        self._lock = threading.Lock()
        self._thread_by_channel: dict[Channel, threading.Thread] = {}
        self._closing = threading.Event()
        self._wakeup_fd = os.eventfd(0)
        self._acceptor = threading.Thread(target=self._accept_loop, name="kvtransfer-accept", daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        """Returns once no thread is reading the pool for a borrower any more."""
        self._closing.set()
        os.eventfd_write(self._wakeup_fd, 1)
        self._acceptor.join()
        os.close(self._wakeup_fd)
        for listening in self._sockets.values():
            listening.close()
        with self._lock:
            threads = list(self._thread_by_channel.values())
            for channel in self._thread_by_channel:
                channel.shutdown()
        for thread in threads:
            thread.join()

    def _accept_loop(self) -> None:
        poller = select.poll()
        poller.register(self._wakeup_fd, select.POLLIN)
        for listening in self._sockets.values():
            listening.setblocking(False)
            poller.register(listening, select.POLLIN)
        while True:
            ready = poller.poll()
            if self._closing.is_set():
                return
            try:
                for fd, _ in ready:
                    self._accept(self._sockets[fd])
            except OSError as error:  # The cause, such as a lack of descriptors, may pass.
                log.warning("Could not accept a borrower: %s", explain(error))
                self._closing.wait(_ACCEPT_RETRY_S)

    def _accept(self, listening: socket.socket) -> None:
        connection, _ = listening.accept()
        channel = Channel(connection)
        if not self._unauthenticated_slots.acquire(blocking=False):
            channel.close()
            return
        thread = threading.Thread(target=self._handle_connection, args=(channel,), name="kvtransfer-lend", daemon=True)
        with self._lock:
            self._thread_by_channel[channel] = thread
        thread.start()

    def _handle_connection(self, channel: Channel) -> None:
        try:
            try:
                self._authenticate(channel)
            finally:
                self._unauthenticated_slots.release()
            self._serve(channel)
        except (TransferError, ConnectionError) as error:
            log.debug("A borrower left: %s", explain(error))
        except Exception as error:
            log.warning("Dropped a borrower: %s", explain(error))
        finally:
            with self._lock:
                del self._thread_by_channel[channel]
                channel.close()
