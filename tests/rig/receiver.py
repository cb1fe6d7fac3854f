"""The far end of a `[[callback]]`."""

import ssl
from contextlib import suppress
from itertools import groupby
from typing import Any

from rig.http import Reply, Request, Server
from rig.wait import TIMEOUT, until


class Receiver(Server):
    def __init__(self, tls: ssl.SSLContext | None = None, port: int = 0) -> None:
        # Only what was accepted. `requests` also has what an injected fault turned away.
        self.reports: list[Any] = []
        super().__init__(tls=tls, port=port)

    def handle(self, request: Request) -> Reply:
        # A body template need not give JSON.
        with suppress(ValueError):
            self.reports.append(request.json())
        return Reply()

    def states(self) -> list[str]:
        """The run states heard, in order, without repeats in a row."""
        return [state for state, _ in groupby(report["state"] for report in self.reports)]

    def wait_for_state(self, state: str, timeout: float = TIMEOUT) -> Any:
        """Returns the first report in that state."""
        return until(
            lambda: next((report for report in self.reports if report.get("state") == state), None),
            timeout,
            f"a callback that says {state}",
        )

    def failure_report(self) -> dict[str, str]:
        return {"callbacks": "\n".join(f"{it.at:.3f} {it.body.decode(errors='replace')}" for it in self.requests)}
