"""What the systemd tests do to a guest."""

import json
from collections.abc import Callable
from typing import Any

import pytest

from rig.guest import Guest
from rig.wait import until

SERVICE = """\
[Unit]
{unit}
[Service]
ExecStart=/bin/sleep infinity
ExecStopPost=/bin/sh -c 'echo %N stopped >/dev/ttyS1'
{service}
[Install]
WantedBy=multi-user.target
"""


@pytest.fixture
def add_service() -> Callable[..., None]:
    """Starts a service, as if at boot, that writes "NAME stopped" as evidence."""

    def add(guest: Guest, name: str, unit: str = "", service: str = "") -> None:
        guest.write(f"/etc/systemd/system/{name}.service", SERVICE.format(unit=unit, service=service))
        guest.run(f"systemctl enable --now {name}")

    return add


@pytest.fixture
def wait_for_protection() -> Callable[..., Any]:
    """Waits until `status` gives these values for its protection, and returns that."""

    def wait(guest: Guest, **wanted: Any) -> Any:
        def protection() -> Any:
            found = json.loads(guest.run("lameduck status --json", check=False).stdout or "{}").get("protection")
            return found if found and wanted.items() <= found.items() else None

        return until(protection, what=f"protection with {wanted}", interval=0.5)

    return wait
