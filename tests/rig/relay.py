"""A TCP relay on loopback, to cut one client off from a server that others still reach."""

import socket
import threading
from contextlib import suppress
from typing import Self

from rig.wait import TIMEOUT


class Relay:
    def __init__(self, port: int) -> None:
        self._target = ("127.0.0.1", port)
        self._is_cut = False
        self._is_stalled = False
        self._marks: tuple[bytes, ...] = ()
        self._healed = threading.Event()
        self.is_holding = False
        self._open: set[socket.socket] = set()
        self._lock = threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def cut(self) -> None:
        """Ends every connection, and each new one until `heal`."""
        with self._lock:
            self._is_cut = True
            _shut_down(*self._open)

    def stall(self) -> None:
        """Drops all data until `heal`, and leaves the connections open."""
        self._is_stalled = True

    def hold(self, *marks: bytes) -> None:
        """Keeps the first data that has all of `marks` back until `heal`, and sets `is_holding` then."""
        self._healed.clear()
        self._marks = marks

    def heal(self) -> None:
        self._healed.set()
        self._is_cut = self._is_stalled = False

    def close(self) -> None:
        self.cut()
        _shut_down(self._listener)
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with suppress(OSError), client, socket.create_connection(self._target) as server:
            with self._lock:
                if self._is_cut:
                    return
                self._open |= {client, server}
            replies = threading.Thread(target=self._copy, args=(server, client), daemon=True)
            replies.start()
            self._copy(client, server)
            replies.join()
            with self._lock:
                self._open -= {client, server}

    def _copy(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if self._marks and all(mark in data for mark in self._marks):
                    self._marks, self.is_holding = (), True
                    self._healed.wait(TIMEOUT)
                if not self._is_stalled:
                    sink.sendall(data)
        _shut_down(source, sink)


def _shut_down(*sockets: socket.socket) -> None:
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
