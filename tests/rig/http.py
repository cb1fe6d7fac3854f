"""A loopback HTTP server to build stand-ins on: it records requests and can misbehave on demand."""

import json
import socket
import ssl
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from email.message import Message
from enum import Enum, auto
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import parse_qsl, urlsplit

from rig.wait import TIMEOUT, until


@dataclass(frozen=True)
class Request:
    method: str
    target: str  # as sent: the path and the query
    headers: Message  # names are case-insensitive
    body: bytes
    at: float  # time.monotonic()
    client_cert: Mapping[str, Any] | None

    @property
    def path(self) -> str:
        return urlsplit(self.target).path

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(urlsplit(self.target).query, keep_blank_values=True))

    def json(self) -> Any:
        return json.loads(self.body)


@dataclass(frozen=True)
class Reply:
    status: int = 200
    body: bytes | str | Iterator[bytes] = b""  # an iterator is streamed in chunks
    headers: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def json(cls, value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Self:
        return cls(status, json.dumps(value), {"Content-Type": "application/json", **(headers or {})})


class NoReply(Enum):
    HANG = auto()
    DROP = auto()


HANG = NoReply.HANG
DROP = NoReply.DROP
Handler = Callable[[Request], Reply | NoReply]


@dataclass
class _Fault:
    outcome: Reply | NoReply
    times: int | None
    when: Callable[[Request], bool]


class Server:
    """Listens at once, with a thread per connection. Pass a `handler`, or subclass and override `handle`."""

    def __init__(
        self, handler: Handler | None = None, tls: ssl.SSLContext | None = None, port: int = 0, host: str = "127.0.0.1"
    ) -> None:
        self.requests: list[Request] = []
        self.closing = threading.Event()  # long polls wait on this
        self._handler = handler
        self._faults: list[_Fault] = []
        self._errors: list[str] = []
        self._lock = threading.Lock()
        self._listener = _Listener(self, (host, port), tls)
        self.port: int = self._listener.server_port
        self.url = f"{'https' if tls else 'http'}://{host}:{self.port}"
        threading.Thread(target=self._listener.serve_forever, args=(0.05,), daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def handle(self, request: Request) -> Reply | NoReply:
        return self._handler(request) if self._handler else Reply()

    def inject(
        self, outcome: Reply | NoReply, times: int | None = 1, when: Callable[[Request], bool] = lambda _: True
    ) -> None:
        """Gives `outcome` to the next `times` matching requests (None: until `heal`). The handler never sees them."""
        with self._lock:
            self._faults.append(_Fault(outcome, times, when))

    def heal(self) -> None:
        with self._lock:
            self._faults.clear()

    def wait_for_request(self, when: Callable[[Request], bool] = lambda _: True, timeout: float = TIMEOUT) -> Request:
        return until(lambda: next(filter(when, self.requests), None), timeout, f"a request to {self.url}")

    def close(self) -> None:
        """Cuts every connection. Fails the test if the handler ever raised."""
        if self.closing.is_set():
            return
        self.closing.set()
        self._listener.shutdown()
        self._listener.server_close()
        for connection in list(self._listener.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        if self._errors:
            raise AssertionError(f"the handler of {self.url} raised:\n{self._errors[0]}")

    def _answer(self, request: Request) -> Reply | NoReply:
        with self._lock:
            self.requests.append(request)
            for fault in self._faults:
                if fault.times != 0 and fault.when(request):
                    if fault.times is not None:
                        fault.times -= 1
                    return fault.outcome
        try:
            return self.handle(request)
        except Exception:
            self._errors.append(traceback.format_exc())
            return Reply(500, "the stand-in raised an exception")


class _Listener(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, owner: Server, address: tuple[str, int], tls: ssl.SSLContext | None) -> None:
        super().__init__(address, _Connection)
        self.owner = owner
        self.tls = tls
        self.connections: set[socket.socket] = set()

    def finish_request(self, request: Any, client_address: Any) -> None:
        # Clients that hang up or refuse the certificate are what many tests are about.
        with suppress(OSError), self.tls.wrap_socket(request, server_side=True) if self.tls else request as connection:
            self.connections.add(connection)
            try:
                super().finish_request(connection, client_address)
            finally:
                self.connections.discard(connection)


class _Connection(BaseHTTPRequestHandler):
    server: _Listener
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self) -> None:
        owner = self.server.owner
        cert = self.connection.getpeercert() if self.server.tls else None
        outcome = owner._answer(Request(self.command, self.path, self.headers, self._body(), time.monotonic(), cert))
        if isinstance(outcome, Reply):
            self._send(outcome)
            return
        if outcome is HANG:
            owner.closing.wait()
        self.close_connection = True

    do_DELETE = do_GET = do_HEAD = do_OPTIONS = do_PATCH = do_POST = do_PUT = _serve

    def _body(self) -> bytes:
        if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline().split(b";")[0], 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def _send(self, reply: Reply) -> None:
        body = reply.body.encode() if isinstance(reply.body, str) else reply.body
        framing = {"Content-Length": str(len(body))} if isinstance(body, bytes) else {"Transfer-Encoding": "chunked"}
        (self.send_response_only if "Date" in reply.headers else self.send_response)(reply.status)
        for name, value in {**framing, **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        if isinstance(body, bytes):
            self.wfile.write(body)
            return
        for chunk in filter(None, body):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, format: str, *args: Any) -> None:
        """Silent: `Server.requests` is the log."""
