"""The API: as much of Nova as Terraform's provider and the gate use."""

import re
import ssl
from typing import Any
from urllib.parse import unquote

from rig.http import Reply, Request, Server
from standins.openstack import keystone
from standins.openstack.server import Instance, Times

FAULTS = {400: "badRequest", 403: "forbidden", 404: "itemNotFound", 409: "conflictingRequest", 501: "notImplemented"}
KEY = re.compile(r"[A-Za-z0-9_:. -]{1,255}")
QUOTA = 128


def fault(status: int, message: str) -> Reply:
    return Reply.json({FAULTS[status]: {"code": status, "message": message}}, status)


class Cloud(Server):
    def __init__(self, times: Times | None = None, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(tls=tls)
        self.times = times or Times()
        self.keystone = keystone.Keystone(self.url)
        self.servers: dict[str, Instance] = {}
        self.has_console = True
        self._unclaimed: list[Instance] = []
        self._all: list[Instance] = []

    def add(self, machine: Any) -> Instance:
        """A server that exists already. The next `POST /servers` claims it too, since a guest is slow to make."""
        server = Instance(machine, self.times)
        self.servers[server.id] = server
        self._unclaimed.append(server)
        self._all.append(server)
        return server

    def variables(self) -> dict[str, str]:
        return {
            "OS_AUTH_URL": f"{self.url}/v3",
            "OS_USERNAME": keystone.USER,
            "OS_PASSWORD": keystone.PASSWORD,
            "OS_USER_DOMAIN_NAME": keystone.DOMAIN,
            "OS_PROJECT_ID": keystone.PROJECT,
            "OS_REGION_NAME": keystone.REGION,
        }

    def calls_for(self, server: Instance) -> list[Request]:
        return [request for request in self.requests if server.id in request.path]

    def close(self) -> None:
        for server in self._all:
            server.service.close()
        super().close()

    def handle(self, request: Request) -> Reply:
        if request.path.startswith("/v3/"):
            return self.keystone.handle(request)
        if not self.keystone.admits(request):
            return keystone.UNAUTHORIZED
        path = request.path.removeprefix(f"/compute/v2.1/{keystone.PROJECT}")
        match request.method, [unquote(part) for part in path.split("/")[1:]]:
            case "POST", ["servers"]:
                server = self._unclaimed.pop(0)
                server.name = request.json()["server"]["name"]
                return Reply.json({"server": {"id": server.id}}, 202)
            case _, ["servers", name, *rest] if name in self.servers:
                return self._handle_server(self.servers[name], request, rest)
            case _, ["servers", name, *_]:
                return fault(404, f"Instance {name} could not be found.")
            case "GET", ["flavors", name]:
                return Reply.json({"flavor": {"id": name, "name": name}})
            case "GET", [*_, "images", name]:
                return Reply.json({"id": name, "name": name, "image": {"id": name, "name": name}})
        return fault(404, "The resource could not be found.")

    def _handle_server(self, server: Instance, request: Request, path: list[str]) -> Reply:
        body = request.json() if request.body else {}
        if server.locked and request.method != "GET" and "os-getConsoleOutput" not in body:
            return fault(409, f"Instance {server.id} is locked")
        match request.method, path:
            case "GET", []:
                return Reply.json({"server": _describe(server)})
            case "DELETE", []:
                server.cut()
                server.note("delete")
                del self.servers[server.id]
                return Reply(204)
            case "POST", ["metadata" | "action"] if server.shelved:
                return fault(409, f"Instance {server.id} is not ready")
            case "GET", ["os-instance-actions"]:
                actions = [{"action": name, "start_time": f"{at:%Y-%m-%dT%H:%M:%S.%f}"} for name, at in server.actions]
                return Reply.json({"instanceActions": actions[::-1]})
            case "POST", ["metadata"]:
                return _merge(server, body["metadata"])
            case "DELETE", ["metadata", key] if key in server.metadata:
                del server.metadata[key]
                return Reply(204)
            case "POST", ["action"] if "os-stop" in body:
                if server.stopping or server.status != "ACTIVE":
                    return fault(409, f"Cannot 'stop' instance {server.id} while it is in vm_state stopped")
                server.stop()
                return Reply(202)
            case "POST", ["action"] if not self.has_console:
                return fault(501, "Unable to get console log, functionality not implemented")
            case "POST", ["action"]:
                # As on OTC, the length is mandatory.
                length = body["os-getConsoleOutput"].get("length")
                return Reply.json({"output": server.console(length)}) if length else fault(400, "length is required")
            case "GET", ["tags"]:
                return Reply.json({"tags": []})
            case "POST", ["os-volume_attachments"]:
                server.volumes.add(volume := body["volumeAttachment"]["volumeId"])
                return _attachment(server, volume)
            case "GET", ["os-volume_attachments", volume] if volume in server.volumes:
                return _attachment(server, volume)
            case "DELETE", ["os-volume_attachments", volume] if volume in server.volumes:
                server.volumes.remove(volume)
                server.note("detach")
                return Reply(202)
        return fault(404, "The resource could not be found.")


def _describe(server: Instance) -> Any:
    return {
        "id": server.id,
        "name": server.name,
        "status": "ACTIVE" if server.stopping else server.status,
        "OS-EXT-STS:task_state": "powering-off" if server.stopping else None,
        "metadata": dict(server.metadata),
        "addresses": {},
        "flavor": {"id": "small"},
        "image": {"id": "debian"},
    }


def _merge(server: Instance, items: dict[str, Any]) -> Reply:
    if not all(KEY.fullmatch(key) and isinstance(value, str) and len(value) <= 255 for key, value in items.items()):
        return fault(400, "Invalid input for field/attribute metadata.")
    if len(server.metadata | items) > QUOTA:
        return fault(403, f"Maximum number of metadata items exceeds {QUOTA}")
    server.metadata.update(items)
    return Reply.json({"metadata": dict(server.metadata)})


def _attachment(server: Instance, volume: str) -> Reply:
    attachment = {"id": volume, "volumeId": volume, "serverId": server.id, "device": "/dev/vdc"}
    return Reply.json({"volumeAttachment": attachment})
