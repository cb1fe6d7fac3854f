"""A real HAProxy in front of loopback web servers."""

import csv
import shutil
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from rig import tools
from rig.paths import socket_dir
from rig.process import Process, free_ports


class Haproxy:
    """The backends `web` (behind `url`) and `api` both hold `servers`, a port for each name. `more` ends the config.

    The frontend is called `web` too, as is common.
    The cookie `server=NAME` sticks to a server. `socket` and `tcp_socket` have level admin, `operator_socket` has not.
    """

    process: Process

    def __init__(self, directory: Path, servers: Mapping[str, int], more: str = "") -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._sockets = socket_dir()
        self.socket, self.operator_socket = self._sockets / "admin.sock", self._sockets / "operator.sock"
        self.port, admin_port = free_ports(2)
        self.url, self.tcp_socket = f"http://127.0.0.1:{self.port}", f"127.0.0.1:{admin_port}"
        lines = "\n".join(f"server {name} 127.0.0.1:{port} cookie {name}" for name, port in servers.items())
        self._config = directory / "haproxy.cfg"
        self._config.write_text(
            f"""
            global
                maxconn 200
                nbthread 1
                stats socket {self.socket} level admin
                stats socket {self.operator_socket} level operator severity-output string
                stats socket ipv4@{self.tcp_socket} level admin
            defaults
                mode http
                retries 0
                timeout connect 60s
                timeout client 300s
                timeout server 300s
            frontend web
                bind 127.0.0.1:{self.port}
                default_backend web
            backend web
                cookie server
                {lines}
            backend api
                {lines}
            {more}
        """.rstrip(" ")
        )
        self.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> None:
        self.process = Process([tools.program("haproxy"), "-db", "-f", self._config], self._config.with_suffix(".log"))
        # It binds every address before it answers on any.
        self.process.wait_listening(self.socket)
        self.command("show info")

    def close(self) -> None:
        self.process.stop()
        shutil.rmtree(self._sockets, ignore_errors=True)

    def command(self, line: str) -> str:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(self.socket))
            connection.sendall(f"{line}\n".encode())
            return connection.makefile().read()

    def status(self, server: str) -> str:
        """`ready`, `drain` or `maint`, for `BACKEND/SERVER`."""
        rows = csv.DictReader(self.command("show stat").removeprefix("# ").splitlines())
        status = next(row["status"] for row in rows if f"{row['pxname']}/{row['svname']}" == server)
        return {"no check": "ready"}.get(status, status.lower())
