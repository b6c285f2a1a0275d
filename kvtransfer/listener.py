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

_MAX_STRANGERS = 256  # connections that have yet to prove the token
_ACCEPT_RETRY_S = 0.1


class Listener:
    def __init__(
        self, sockets: Sequence[socket.socket], admit: Callable[[Channel], None], serve: Callable[[Channel], None]
    ) -> None:
        self._sockets = {listening.fileno(): listening for listening in sockets}
        self._admit = admit
        self._serve = serve
        self._strangers = threading.Semaphore(_MAX_STRANGERS)
        self._lock = threading.Lock()
        self._served: dict[Channel, threading.Thread] = {}
        self._closing = threading.Event()
        self._wake = os.eventfd(0)
        self._acceptor = threading.Thread(target=self._accept_all, name="kvtransfer-accept", daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        """Returns once no thread reads the pool for a borrower."""
        self._closing.set()
        os.eventfd_write(self._wake, 1)
        self._acceptor.join()
        os.close(self._wake)
        for listening in self._sockets.values():
            listening.close()
        with self._lock:
            threads = list(self._served.values())
            for channel in self._served:
                channel.hang_up()
        for thread in threads:
            thread.join()

    def _accept_all(self) -> None:
        poller = select.poll()
        poller.register(self._wake, select.POLLIN)
        for listening in self._sockets.values():
            listening.setblocking(False)
            poller.register(listening, select.POLLIN)
        while (ready := poller.poll()) and not self._closing.is_set():
            try:
                for fd, _ in ready:
                    self._accept(self._sockets[fd])
            except OSError as error:  # out of descriptors, say, which passes
                log.warning("Could not accept a borrower: %s", explain(error))
                self._closing.wait(_ACCEPT_RETRY_S)

    def _accept(self, listening: socket.socket) -> None:
        channel = Channel(listening.accept()[0])
        if not self._strangers.acquire(blocking=False):
            channel.close()
            return
        thread = threading.Thread(target=self._attend, args=(channel,), name="kvtransfer-lend", daemon=True)
        with self._lock:
            self._served[channel] = thread
        thread.start()

    def _attend(self, channel: Channel) -> None:
        try:
            try:
                self._admit(channel)
            finally:
                self._strangers.release()
            self._serve(channel)
        except (TransferError, ConnectionError) as error:
            log.debug("A borrower left: %s", explain(error))
        except Exception as error:
            log.warning("Dropped a borrower: %s", explain(error))
        finally:
            with self._lock:
                del self._served[channel]
                channel.close()
