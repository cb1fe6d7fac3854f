"""One instance in the Compute Engine API, joined to its metadata server."""

import re
import threading
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from rig.http import Reply, Request, Server
from standins.gcp import NAME, Metadata

PROJECT, ZONE = "shop", "europe-west1-b"
TOKEN = "ya29.stand-in"


def problem(status: int, message: str, reason: str = "") -> Reply:
    return Reply.json({"error": {"code": status, "message": message, "errors": [{"reason": reason}]}}, status)


class Compute(Server):
    def __init__(self, metadata: Metadata) -> None:
        self.metadata = metadata
        self.id = "9223372036854775999"
        self.items = {"startup-script": "#!/bin/sh\necho 'é'\n"}
        self.power: Callable[[], str] = lambda: "RUNNING"
        self.started = datetime.now(UTC) - timedelta(minutes=1)
        # How a change of metadata ends, which only its operation tells.
        self.failure: dict[str, str] | None = None
        self._version = 0
        self._state = threading.Lock()
        super().__init__()

    def handle(self, request: Request) -> Reply:
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return problem(401, "Request had invalid authentication credentials.", "authError")
        _, compute, version, _, project, _, zone, kind, name, *verb = request.path.split("/")
        assert (compute, version) == ("compute", "v1")
        if project != PROJECT:
            return problem(404, f"The resource 'projects/{project}' was not found", "notFound")
        if kind == "operations":
            error = {"error": {"errors": [self.failure]}} if self.failure else {}
            return Reply.json({"name": name, "status": "DONE", **error})
        if zone != ZONE or name not in (NAME, self.id):
            return problem(404, f"The resource 'projects/{project}/zones/{zone}/instances/{name}' was not found")
        with self._state:
            match request.method, verb:
                case "GET", []:
                    return Reply.json(self._describe())
                case "POST", ["setMetadata"]:
                    return self._set_metadata(request.json())
                case "GET", ["getGuestAttributes"] if self.power() != "RUNNING":
                    return problem(400, f"The resource 'instances/{name}' is not ready", "resourceNotReady")
                case "GET", ["getGuestAttributes"]:
                    key = request.query["variableKey"]
                    if key not in self.metadata.guest_attributes:
                        return problem(404, f"The resource '{key}' of type 'Guest Attribute' was not found.")
                    return Reply.json({"variableKey": key, "variableValue": self.metadata.guest_attributes[key]})
        raise AssertionError(request.target)

    def _describe(self) -> dict[str, Any]:
        items = [{"key": key, "value": value} for key, value in self.items.items()]
        metadata = {"fingerprint": str(self._version), "items": items}
        started = self.started.isoformat()
        names = {"id": self.id, "name": NAME}
        return names | {"status": self.power(), "lastStartTimestamp": started, "metadata": metadata}

    def _set_metadata(self, body: Any) -> Reply:
        if body["fingerprint"] != str(self._version):
            return problem(412, "Supplied fingerprint does not match current metadata fingerprint.", "conditionNotMet")
        items = {item["key"]: item["value"] for item in body["items"]}
        if len(items) != len(body["items"]) or not all(re.fullmatch(r"[a-zA-Z0-9_-]{1,128}", key) for key in items):
            return problem(400, "Invalid value for field 'metadata'", "invalid")
        if not self.failure:
            for key in self.items | items:
                self.metadata.set(f"attributes/{key}", items.get(key))
            self.items, self._version = items, self._version + 1
        return Reply.json({"name": f"operation-{self._version}", "status": "RUNNING"})
