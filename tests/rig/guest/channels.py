"""The three sockets into a QEMU process: its monitor, the guest agent and the evidence port."""

import itertools
import json
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from rig.wait import TIMEOUT, until


class GuestOff(Exception):
    """The guest has no power."""


def _lines(connection: socket.socket) -> Iterator[bytes]:
    with suppress(ConnectionResetError), connection, connection.makefile("rb") as file:
        yield from file


class Commands:
    """QEMU's JSON protocol, which its monitor and its guest agent both speak."""

    def __init__(self, connection: socket.socket, on_event: Callable[[Any], None] = lambda _: None) -> None:
        self._connection = connection
        self._on_event = on_event
        self._ids = itertools.count()
        self._waiting: dict[int, queue.SimpleQueue[Any]] = {}
        self._sending = threading.Lock()
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()

    def call(self, command: str, arguments: Any = None, timeout: float = TIMEOUT) -> Any:
        number = next(self._ids)
        replies = self._waiting[number] = queue.SimpleQueue()
        try:
            self.send(command, arguments, number)
            reply = replies.get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError(f"no answer to {command} in {timeout:g} s") from None
        finally:
            del self._waiting[number]
        if reply is None:
            raise GuestOff(f"the guest went off during {command}")
        if "error" in reply:
            raise RuntimeError(f"{command}: {reply['error']['desc']}")
        return reply["return"]

    def send(self, command: str, arguments: Any = None, number: int = -1) -> None:
        message = json.dumps({"execute": command, "arguments": arguments or {}, "id": number})
        try:
            with self._sending:
                self._connection.sendall(message.encode() + b"\n")
        except OSError as error:
            raise GuestOff(f"the guest is off, so cannot {command}") from error

    def _read(self) -> None:
        for line in _lines(self._connection):
            try:
                message = json.loads(line)
            except ValueError:
                continue  # a reply cut short by a reboot
            if "event" in message:
                self._on_event(message)
            elif replies := self._waiting.get(message.get("id")):
                replies.put(message)
        for replies in list(self._waiting.values()):
            replies.put(None)


class Line(NamedTuple):
    at: float
    text: str


class Evidence:
    """What the guest wrote to /dev/ttyS1, with the host's time of arrival. It outlives the guest."""

    def __init__(self) -> None:
        self.lines: list[Line] = []

    def texts(self) -> list[str]:
        return [line.text for line in self.lines]

    def wait_for(self, text: str, timeout: float = TIMEOUT, count: int = 1) -> Line:
        """Returns the `count`th line that contains `text`."""
        found = until(lambda: [it for it in self.lines if text in it.text][count - 1 :], timeout, f"evidence {text!r}")
        return found[0]

    def collect(self, connection: socket.socket) -> None:
        for line in _lines(connection):
            self.lines.append(Line(time.monotonic(), line.decode(errors="replace").rstrip("\r\n")))
