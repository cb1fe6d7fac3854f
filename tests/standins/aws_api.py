"""The parts of Auto Scaling and Elastic Load Balancing that moto lacks: hooks that hold, and targets that drain.

Only the access key and its token are checked here. Signatures are checked against moto.
"""

import threading
import time
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl
from xml.sax.saxutils import escape

from rig.http import Reply, Request, Server
from standins.aws_imds import REGION, Imds

TARGET_STATE = "autoscaling/target-lifecycle-state"
TARGET_GROUP = f"arn:aws:elasticloadbalancing:{REGION}:123456789012:targetgroup/web/73e2d6bc24d8a067"


class Refusal(Exception):
    def __init__(self, code: str, message: str, status: int = 400) -> None:
        body = xml({"ErrorResponse": {"Error": {"Type": "Sender", "Code": code, "Message": message}}})
        self.reply = Reply(status, body)


def xml(value: Any, item: str = "member") -> str:
    if isinstance(value, dict):
        return "".join(f"<{name}>{xml(inner, item)}</{name}>\n" for name, inner in value.items())
    if isinstance(value, list):
        return "".join(xml({item: inner}, item) for inner in value)
    return escape(str(value))


def form(request: Request) -> dict[str, str]:
    return dict(parse_qsl(request.body.decode()))


class QueryApi(Server):
    """Each action is a method of the same name. It accepts the credentials that `imds` now gives."""

    service: str
    version: str

    def __init__(self, imds: Imds) -> None:
        self.imds = imds
        self.denied: set[str] = set()
        self.state = threading.RLock()
        super().__init__()

    def calls(self, action: str) -> list[dict[str, str]]:
        return [fields for fields in map(form, self.requests) if fields.get("Action") == action]

    def handle(self, request: Request) -> Reply:
        fields = form(request)
        action = fields["Action"]
        assert fields["Version"] == self.version
        assert f"/{REGION}/{self.service}/aws4_request" in request.headers["Authorization"]
        try:
            self._authorize(request, action)
            with self.state:
                return Reply(200, self.render(action, getattr(self, action)(fields) or {}))
        except Refusal as refusal:
            return refusal.reply

    def render(self, action: str, result: dict[str, Any]) -> str:
        return xml({f"{action}Response": {f"{action}Result": result, "ResponseMetadata": {"RequestId": "1"}}})

    def _authorize(self, request: Request, action: str) -> None:
        key, token = self.imds.credentials["AccessKeyId"], self.imds.credentials["Token"]
        if f"Credential={key}/" not in request.headers["Authorization"]:
            raise Refusal("ExpiredToken", "The security token included in the request is expired", 403)
        if request.headers["X-Amz-Security-Token"] != token:
            raise Refusal("InvalidClientTokenId", "The security token included in the request is invalid", 403)
        if action in self.denied:
            raise Refusal("AccessDenied", f"User is not authorized to perform: {self.service}:{action}", 403)


@dataclass
class Hook:
    heartbeat_timeout: int = 3600
    global_timeout: int | None = None
    transition: str = "autoscaling:EC2_INSTANCE_TERMINATING"
    grace: float = 0  # how late a heartbeat may be, since a busy host can stall for longer than a short hook lasts
    beats: list[float] = field(default_factory=list)
    began: float | None = None
    result: str | None = None

    @property
    def limit(self) -> int:
        return self.global_timeout or min(172800, 100 * self.heartbeat_timeout)

    @property
    def outcome(self) -> str | None:
        """CONTINUE, ABANDON or "timed out", once it no longer holds the instance."""
        if self.result or self.began is None:
            return self.result
        end = min(max([self.began, *self.beats]) + self.heartbeat_timeout + self.grace, self.began + self.limit)
        return "timed out" if time.monotonic() > end else None

    @property
    def holding(self) -> bool:
        return self.began is not None and self.outcome is None


class AutoScaling(QueryApi):
    service, version = "autoscaling", "2011-01-01"

    def __init__(self, imds: Imds) -> None:
        self.hooks = {"lameduck": Hook()}
        self._phase = "InService"
        imds.items[TARGET_STATE] = "InService"
        super().__init__(imds)

    def scale_in_to_warm_pool(self, state: str = "Warmed:Stopped") -> None:
        self.hooks = {name: Hook() for name in self.hooks}
        self.begin_wait()
        self._phase = "Warmed:Pending:Wait"
        self.imds.items[TARGET_STATE] = state

    def scale_in(self, wait: bool = True) -> None:
        """Without `wait`, it stays in `Terminating`, as while load balancers drain, until `begin_wait`."""
        self._phase = "Terminating"
        if wait:
            self.begin_wait()
        self.imds.items[TARGET_STATE] = "Terminated"

    def begin_wait(self) -> None:
        with self.state:
            self._phase = "Terminating:Wait"
            for hook in self.hooks.values():
                hook.began = time.monotonic() if hook.transition.endswith("TERMINATING") else None

    def DescribeAutoScalingInstances(self, fields: dict[str, str]) -> dict[str, Any]:
        over = self._phase.endswith("Wait") and not any(hook.holding for hook in self.hooks.values())
        member = {"AutoScalingGroupName": "web & co", "LifecycleState": "Terminating:Proceed" if over else self._phase}
        return {"AutoScalingInstances": [member] if fields["InstanceIds.member.1"] == self.imds.instance else []}

    def DescribeLifecycleHooks(self, fields: dict[str, str]) -> dict[str, Any]:
        assert fields["AutoScalingGroupName"] == "web & co"
        return {
            "LifecycleHooks": [
                {
                    "LifecycleHookName": name,
                    "LifecycleTransition": hook.transition,
                    "HeartbeatTimeout": hook.heartbeat_timeout,
                    "GlobalTimeout": hook.limit,
                }
                for name, hook in self.hooks.items()
            ]
        }

    def RecordLifecycleActionHeartbeat(self, fields: dict[str, str]) -> None:
        self._holding(fields).beats.append(time.monotonic())

    def CompleteLifecycleAction(self, fields: dict[str, str]) -> None:
        assert fields["LifecycleActionResult"] in ("CONTINUE", "ABANDON")
        self._holding(fields).result = fields["LifecycleActionResult"]

    def _holding(self, fields: dict[str, str]) -> Hook:
        assert (fields["AutoScalingGroupName"], fields["InstanceId"]) == ("web & co", self.imds.instance)
        hook = self.hooks.get(fields["LifecycleHookName"])
        if not (hook and hook.holding):
            raise Refusal("ValidationError", f"No active Lifecycle Action found with instance ID {self.imds.instance}")
        return hook


class LoadBalancing(QueryApi):
    """A deregistered target drains until `finish_draining`."""

    service, version = "elasticloadbalancing", "2015-12-01"

    def __init__(self, imds: Imds) -> None:
        self.arn = TARGET_GROUP
        self.targets: dict[tuple[str, int], str] = {}
        self.quic_server_id: str | None = None
        super().__init__(imds)

    def finish_draining(self) -> None:
        with self.state:
            self.targets = {target: state for target, state in self.targets.items() if state != "draining"}

    def DescribeTargetHealth(self, fields: dict[str, str]) -> dict[str, Any]:
        def describe(target: tuple[str, int]) -> dict[str, Any]:
            state = self.targets.get(target)
            health = {"State": state} if state else {"State": "unused", "Reason": "Target.NotRegistered"}
            quic = {"QuicServerId": self.quic_server_id} if self.quic_server_id else {}
            return {"Target": {"Id": target[0], "Port": target[1], **quic}, "TargetHealth": health}

        return {"TargetHealthDescriptions": [describe(target) for target in self._named(fields) or self.targets]}

    def DeregisterTargets(self, fields: dict[str, str]) -> None:
        self.targets |= {target: "draining" for target in self._named(fields) if target in self.targets}

    def RegisterTargets(self, fields: dict[str, str]) -> None:
        if fields.get("Targets.member.1.QuicServerId") != self.quic_server_id:
            raise Refusal("ValidationError", "QuicServerId is required for QUIC, and refused for other protocols")
        self.targets |= dict.fromkeys(self._named(fields), "initial")

    def _named(self, fields: dict[str, str]) -> list[tuple[str, int]]:
        if fields["TargetGroupArn"] != self.arn:
            raise Refusal("TargetGroupNotFound", "One or more target groups not found")
        ids = {key.removesuffix("Id"): value for key, value in fields.items() if key.endswith(".Id")}
        known = {self.imds.instance, *(name for name, _ in self.targets)}
        if unknown := [name for name in ids.values() if name.startswith("i-") and name not in known]:
            raise Refusal("InvalidTarget", f"The following targets are not valid instances: '{unknown[0]}'")
        return [(name, int(fields.get(f"{prefix}Port", 80))) for prefix, name in ids.items()]
