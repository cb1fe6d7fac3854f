"""One Nova server: its hypervisor, its console and its metadata service."""

import json
import re
import secrets
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Protocol
from uuid import uuid4

from rig.guest.channels import GuestOff
from rig.http import Reply, Request, Server
from standins.openstack.keystone import AGENCY, PROJECT, REGION

CONSOLE_LIMIT = 100 << 10


@dataclass(frozen=True)
class Times:
    """Nova's own are 60 s and 15 s and 15 s."""

    cut: float = 8  # from a stop to the power cut
    cache: float = 0.5  # the metadata service's
    notice_off: float = 0.5  # from a guest's own power-off to SHUTOFF


class Machine(Protocol):
    @property
    def running(self) -> bool: ...
    def console(self) -> str: ...
    def press_power_button(self) -> object: ...
    def cut_power(self) -> None: ...


class HostMachine:
    """For an agent on the host, which has no systemd to power it off: the request for that counts as the deed."""

    def __init__(self, device: Path) -> None:
        self.device = device
        self.device.touch()
        self.agent: Any = None
        self.powered = True

    @property
    def running(self) -> bool:
        return self.powered and not (self.agent and '"do":"poweroff"' in self.agent.log())

    def console(self) -> str:
        return self.device.read_text(errors="replace")

    def print(self, text: str) -> None:
        with self.device.open("a") as device:
            device.write(text)

    def cut_power(self) -> None:
        self.powered = False

    press_power_button = cut_power


class Instance:
    def __init__(self, machine: Any, times: Times) -> None:
        self.id = str(uuid4())
        self.name = "member"
        self.machine = machine
        self.times = times
        self.metadata: dict[str, str] = {}
        self.volumes: set[str] = set()
        self.events: list[tuple[float, str]] = []
        self.actions = [("create", datetime.now(UTC) - timedelta(minutes=1))]
        self.shelved = False
        self.locked = False
        self.stopping = False
        self.service = Server(self._serve_guest)
        self._cached: tuple[float, dict[str, str]] = (float("-inf"), {})
        self._off_since: float | None = None

    def note(self, event: str) -> None:
        self.events.append((time.monotonic(), event))

    def when(self, event: str) -> float:
        return next(at for at, name in self.events if name == event)

    @property
    def status(self) -> str:
        if self.shelved:
            return "SHELVED_OFFLOADED"
        if self.machine.running:
            self._off_since = None
            return "ACTIVE"
        self._off_since = self._off_since or time.monotonic()
        return "SHUTOFF" if time.monotonic() - self._off_since >= self.times.notice_off else "ACTIVE"

    def stop(self) -> None:
        """Presses the power button, and cuts the power if the guest takes too long."""

        def wait_then_cut() -> None:
            began = time.monotonic()
            while self.machine.running and not self.service.closing.wait(0.1):
                if time.monotonic() > began + self.times.cut:
                    self.cut()
            self._off_since, self.stopping = time.monotonic() - self.times.notice_off, False

        self.stopping = True
        self.note("stop")
        with suppress(GuestOff):
            self.machine.press_power_button()
        threading.Thread(target=wait_then_cut, daemon=True).start()

    def cut(self) -> None:
        if self.machine.running:
            self.note("power cut")
            self.machine.cut_power()

    def console(self, lines: int | None) -> str:
        text = self.machine.console()[-CONSOLE_LIMIT:]
        text = re.sub(r"[^\t\n -~]", lambda found: "\ufffd" if found[0] > "\x7f" else "", text)
        return text if lines is None else "\n".join(text.split("\n")[-lines:] if lines else [])

    def answers(self) -> list[Any]:
        return [json.loads(line) for line in re.findall(r"^lameduck:\d+:\w+ (\{.*\})$", self.console(None), re.M)]

    def _serve_guest(self, request: Request) -> Reply:
        if request.path == "/openstack/latest/securitykey":
            return Reply.json({"credential": {**AGENCY, "expires_at": "2099-01-01T00:00:00.000000Z"}})
        if request.path != "/openstack/latest/meta_data.json":
            return Reply(404)
        if request.at - self._cached[0] >= self.times.cache:
            self._cached = (request.at, dict(self.metadata))
        document = {"uuid": self.id, "name": self.name, "project_id": PROJECT, "availability_zone": f"{REGION}-01"}
        meta = {"meta": self._cached[1]} if self._cached[1] else {}
        return Reply.json({**document, "random_seed": secrets.token_hex(8), **meta})
