"""Compute Engine's metadata server: long polls, and guest attributes with their rate limit."""

import hashlib
import json
import re
import threading
import time
from datetime import UTC, datetime
from typing import Any

from rig.http import Reply, Request, Server

NAME = "web-1"
PREFIX = "/computeMetadata/v1/instance/"


class Metadata(Server):
    def __init__(self) -> None:
        self.guest_attributes: dict[str, str] = {}
        self.guest_attributes_enabled = True
        self.writes: list[float] = []
        self.throttled = 0
        # A long poll may come back early with nothing new.
        self.longest_wait = 60.0
        self._values: dict[str, Any] = {"name": NAME, "preempted": "FALSE", "maintenance-event": "NONE"}
        self._changed = threading.Condition()
        super().__init__()

    def set(self, key: str, value: Any) -> None:
        """None removes the key."""
        with self._changed:
            self._values[key] = value
            self._changed.notify_all()

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def shut_down(self, target: str = "DELETED", seconds: int = 600, state: str = "PENDING_STOP") -> None:
        details = {"stopState": state, "targetState": target, "requestTimestamp": datetime.now(UTC).isoformat()}
        self.set("shutdown-details/", details | ({"maxDuration": str(seconds)} if state == "PENDING_STOP" else {}))

    def reported_state(self) -> str | None:
        """The state of the run in lameduck's guest attribute."""
        found = re.search(r"^lameduck:\S+ (.*)", self.guest_attributes.get("lameduck/report", ""), re.MULTILINE)
        return json.loads(found[1])["state"] if found else None

    def handle(self, request: Request) -> Reply:
        if request.headers.get("Metadata-Flavor") != "Google" or "X-Forwarded-For" in request.headers:
            return Reply(403, "Missing Metadata-Flavor:Google header.")
        key, query = request.path.removeprefix(PREFIX), request.query
        if key.startswith("guest-attributes/"):
            return self._guest_attribute(key.removeprefix("guest-attributes/"), request)
        assert key.endswith("/") == (query.get("recursive") == "true")
        with self._changed:
            if query.get("wait_for_change") == "true" and self.get(key) is not None:
                last = query.get("last_etag", self._etag(key))
                self._changed.wait_for(
                    lambda: self._etag(key) != last, min(int(query["timeout_sec"]), self.longest_wait)
                )
            value, etag = self.get(key), self._etag(key)
        if value is None:
            return Reply(404, "<!DOCTYPE html><title>Error 404 (Not Found)!!1</title>")
        return Reply(200, value if isinstance(value, str) else json.dumps(value), {"ETag": etag})

    def _etag(self, key: str) -> str:
        return hashlib.sha256(json.dumps(self.get(key)).encode()).hexdigest()[:16]

    def _guest_attribute(self, key: str, request: Request) -> Reply:
        if not self.guest_attributes_enabled:
            return Reply(403, "Guest attributes endpoint access is disabled.")
        if not re.fullmatch(r"[\w-]{1,128}/[\w-]{1,128}", key, re.ASCII) or len(request.body) > 256 << 10:
            return Reply(400)
        now = time.monotonic()
        if sum(now - at < 60 for at in self.writes) >= 10 or sum(now - at < 1 for at in self.writes) >= 3:
            self.throttled += 1
            return Reply(429)
        self.writes.append(now)
        if request.method == "PUT":
            self.guest_attributes[key] = request.body.decode()
        return Reply(200, self.guest_attributes[key]) if key in self.guest_attributes else Reply(404)
