"""OTC's Auto Scaling API, which checks AK/SK signatures, with IAM's catalog and the metadata service of one machine."""

import hashlib
import hmac
import re
import threading
import uuid
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote, unquote

from rig.http import Reply, Request, Server
from standins.otc_group import Group, Machine, Refused

PROJECT = "0605767aa580d5762fd0c003c7ae1234"
ACCESS_KEY, SECRET_KEY = "STANDINACCESSKEY", "stand-in-secret-key"


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _error(status: int, code: str, message: str) -> Reply:
    return Reply.json({"error": {"code": code, "message": message}}, status)


class OtcScaling(Server):
    """`group` is named `web`, and `me` is its first machine. `denied` holds the callback results that IAM refuses."""

    def __init__(self, size: int = 3) -> None:
        self.group = Group("web", size)
        self.groups = [Group("web-canary", 1), self.group]
        self.me = self.group.machines[0]
        self.has_agency = True
        self.denied: set[str] = set()
        self.callbacks: list[str] = []
        self.state = threading.RLock()
        self.rotate_agency_keys()
        super().__init__()

    def rotate_agency_keys(self) -> None:
        self._agency = {name: uuid.uuid4().hex for name in ("access", "secret", "securitytoken")}

    def clouds_yaml(self, secret: str = SECRET_KEY) -> str:
        return f"clouds:\n  otc:\n    auth: {{ ak: {ACCESS_KEY}, sk: {secret}, auth_url: '{self.url}/v3' }}\n"

    def scale_in(self) -> None:
        with self.state:
            self.group.remove([self.me.id])

    def handle(self, request: Request) -> Reply:
        if request.path == "/openstack/latest/meta_data.json":
            return Reply.json({"uuid": self.me.id, "project_id": PROJECT, "availability_zone": "eu-de-01", "name": "x"})
        if request.path == "/openstack/latest/securitykey":
            keys = {**self._agency, "expires_at": _time(datetime.now().timestamp() + 3600)}
            return Reply.json({"credential": keys}) if self.has_agency else Reply(401, "no agency")
        if not self._is_signed(request):
            return Reply.json({"error_code": "APIGW.0301", "error_msg": "Incorrect IAM authentication"}, 401)
        if request.path == "/v3/auth/catalog":
            endpoint = {"interface": "public", "region": "eu-de", "url": f"{self.url}/autoscaling-api/v1/$(tenant_id)s"}
            return Reply.json({"catalog": [{"type": "asv1", "endpoints": [endpoint]}]})
        if not request.path.startswith(prefix := f"/autoscaling-api/v1/{PROJECT}/"):
            return _error(400, "AS.0008", "Incorrect ProjectID.")
        with self.state:
            for group in self.groups:
                group.advance()
            try:
                return self._route(request, *request.path.removeprefix(prefix).split("/"))
            except Refused as refusal:
                return _error(400, *refusal.args)

    def _route(self, request: Request, resource: str, group_id: str = "", *rest: str) -> Reply:
        if (request.method, resource, group_id) == ("GET", "scaling_group", ""):
            # The search by name is fuzzy.
            found = [group for group in self.groups if request.query.get("scaling_group_name", "") in group.name]
            return self._page(request, "scaling_groups", [self._group(group) for group in found])
        group = next((group for group in self.groups if group.id == group_id), None)
        if not group:
            raise Refused("AS.2007", "The AS group does not exist.")
        body = request.json() if request.body else {}
        match request.method, resource, "/".join(rest):
            case "GET", "scaling_group", "":
                return Reply.json({"scaling_group": self._group(group)})
            case "PUT", "scaling_group", "":
                sizes = {"min": group.min, "desire": group.desired, "max": group.max}
                group.resize(*(body.get(f"{name}_instance_number", now) for name, now in sizes.items()))
                return Reply.json({"scaling_group_id": group.id})
            case "GET", "scaling_group_instance", "list":
                return self._page(request, "scaling_group_instances", [self._instance(it) for it in group.machines])
            case "POST", "scaling_group_instance", "action":
                assert (body["action"], body["instance_delete"]) == ("REMOVE", "yes")
                group.remove(body["instances_id"])
            case "GET", "scaling_lifecycle_hook", "list":
                keys = "default_result", "lifecycle_hook_name", "lifecycle_hook_type", "default_timeout"
                hooks = [(group.default_result, name, *hook) for name, hook in group.hooks.items()]
                return Reply.json({"lifecycle_hooks": [dict(zip(keys, hook, strict=True)) for hook in hooks]})
            case "GET", "scaling_instance_hook", "list":
                return Reply.json({"instance_hanging_info": self._holds(group, request.query.get("instance_id"))})
            case "PUT", "scaling_instance_hook", "callback":
                if body["lifecycle_action_result"] in self.denied:
                    return _error(400, "AS.0031", "Policy does not allow this action to be performed.")
                hook, result = body["lifecycle_hook_name"], body["lifecycle_action_result"]
                group.call_back(body["instance_id"], hook, result, body.get("lifecycle_action_key"))
                self.callbacks.append(body["lifecycle_action_result"])
            case "GET", "scaling_activity_log", "":
                return self._page(request, "scaling_activity_log", group.activities)
            case "GET", "scaling_group_tag", "tags":
                return Reply.json({"tags": [{"key": key, "value": value} for key, value in group.tags.items()]})
            case "POST", "scaling_group_tag", "tags/action":
                self._tag(group, body["action"], **body["tags"][0])
            case _:
                return _error(404, "AS.0007", "The requested resource could not be found.")
        return Reply(204)

    def _tag(self, group: Group, action: str, key: str, value: str = "") -> None:
        if not re.fullmatch(r"[\w@-]{1,36}", key) or not re.fullmatch(r"[\w@-]{0,43}", value):
            raise Refused("AS.7046", "The tags in the resource is invalid.")
        if action == "delete":
            group.tags.pop(key, None)
        elif len(group.tags.keys() | {key}) > 10:
            raise Refused("AS.7045", "The number of tags exceeded.")
        else:
            group.tags[key] = value

    def _page(self, request: Request, key: str, items: list[dict[str, Any]]) -> Reply:
        start, limit = int(request.query.get("start_number", 0)), int(request.query.get("limit", 20))
        if limit > 100:
            raise Refused("AS.4001", "The value of parameter limit is invalid.")
        page = {"total_number": len(items), "start_number": start, "limit": limit}
        return Reply.json({**page, key: items[start : start + limit]})

    def _group(self, group: Group) -> dict[str, Any]:
        return {
            "scaling_group_id": group.id,
            "scaling_group_name": group.name,
            "scaling_group_status": group.status,
            "scaling_configuration_id": group.configuration,
            "min_instance_number": group.min,
            "desire_instance_number": group.desired,
            "max_instance_number": group.max,
            "is_scaling": group.is_scaling,
            "detail": None,
        }

    def _instance(self, machine: Machine) -> dict[str, Any]:
        return {
            "instance_id": machine.id,
            "instance_name": machine.name,
            "life_cycle_state": machine.state,
            "health_status": machine.health,
            "scaling_configuration_id": machine.configuration,
            "protect_from_scaling_down": machine.protected,
            "create_time": _time(machine.added),
        }

    def _holds(self, group: Group, instance: str | None) -> list[dict[str, Any]]:
        return [
            {
                "instance_id": machine.id,
                "lifecycle_hook_name": name,
                "lifecycle_action_key": hold.key,
                "lifecycle_hook_status": hold.status,
                "timeout": _time(hold.end),
            }
            for machine in group.machines
            for name, hold in machine.holds.items()
            if instance in (None, machine.id)
        ]

    def _is_signed(self, request: Request) -> bool:
        """The scoped form of SDK-HMAC-SHA256, which OTC's own SDK sends."""
        pattern = r"SDK-HMAC-SHA256 Credential=(\w+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
        if not (parts := re.fullmatch(pattern, request.headers.get("Authorization", ""))):
            return False
        access, scope, names, signature = parts.groups()
        token = request.headers.get("X-Security-Token")
        known = {(ACCESS_KEY, None): SECRET_KEY}
        known[self._agency["access"], self._agency["securitytoken"]] = self._agency["secret"]
        canonical = [
            request.method,
            quote(unquote(request.path)).rstrip("/") + "/",
            "&".join(f"{quote(key, '')}={quote(value, '')}" for key, value in sorted(request.query.items())),
            "".join(f"{name}:{request.headers.get(name, '').strip()}\n" for name in names.split(";")),
            names,
            hashlib.sha256(request.body).hexdigest(),
        ]
        digest = hashlib.sha256("\n".join(canonical).encode()).hexdigest()
        key = f"SDK{known.get((access, token), uuid.uuid4().hex)}".encode()
        for part in [*scope.split("/"), f"SDK-HMAC-SHA256\n{request.headers['X-Sdk-Date']}\n{scope}\n{digest}"]:
            key = hmac.digest(key, part.encode(), "sha256")
        return key.hex() == signature
