"""Azure's Resource Manager for one machine, with its login service and the storage of its serial log.

test_gate_azure.py reads it with Microsoft's own clients, which are generated from the API's specification.
"""

import hashlib
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from rig.http import Reply, Request, Server
from standins.azure import Azure

SUBSCRIPTION, GROUP, SET, MEMBER = "5f0c5b2e-7a51-4a6e-9d53-0d4b6c1a9e10", "shop", "web", "1"
TENANT, CLIENT, SECRET, ASSERTION = "tenant-1", "client-1", "very-secret", "ci-token"
_COMPUTE = f"/subscriptions/{SUBSCRIPTION}/resourceGroups/{GROUP}/providers/Microsoft.Compute"
PAGE = 512


def problem(status: int, code: str) -> Reply:
    return Reply.json({"error": {"code": code, "message": f"Refused with {code}."}}, status)


class Manager(Server):
    """A member of a scale set sees its user data at once, and its tags only after a boot."""

    def __init__(self, imds: Azure, console: Path, in_scale_set: bool = False) -> None:
        self.imds, self.console, self.in_scale_set = imds, console, in_scale_set
        place = f"virtualMachineScaleSets/{SET}/virtualMachines/{MEMBER}" if in_scale_set else "virtualMachines/web_1"
        self.id = f"{_COMPUTE}/{place}"
        self.tags = {"team": "shop"}
        self.user_data = ""
        self.power, self.exists, self.has_boot_diagnostics = "running", True, True
        self.token, self.signature = "token-1", "signature-1"
        self._version = 1
        super().__init__()

    def variables(self) -> dict[str, str]:
        login = {"ARM_TENANT_ID": TENANT, "ARM_CLIENT_ID": CLIENT, "ARM_CLIENT_SECRET": SECRET}
        return login | {"LAMEDUCK_ENDPOINT_URL": self.url, "LAMEDUCK_LOGIN_URL": self.url, "LAMEDUCK_PACE": "50ms"}

    def handle(self, request: Request) -> Reply:
        if request.path == f"/{TENANT}/oauth2/v2.0/token":
            return self._log_in(dict(parse_qsl(request.body.decode())))
        if request.path == "/serial.log":
            return self._serial_log(request)
        if request.headers.get("Authorization") != f"Bearer {self.token}":
            return problem(401, "ExpiredAuthenticationToken")
        if "api-version" not in request.query:
            return problem(400, "MissingApiVersionParameter")
        path = "/" + request.path.lstrip("/").lower()
        if (request.method, path) == ("POST", "/providers/microsoft.resourcegraph/resources"):
            # The graph goes on listing a machine for a while after its deletion.
            rows = [{"id": self.id}] if self.imds.compute["vmId"] in request.json()["query"] else []
            return Reply.json({"totalRecords": len(rows), "count": len(rows), "resultTruncated": "false", "data": rows})
        if not path.startswith(f"/subscriptions/{SUBSCRIPTION}/"):
            return problem(404, "SubscriptionNotFound")
        if not self.exists or not path.startswith(self.id.lower()):
            return problem(404, "NotFound" if self.in_scale_set else "ResourceNotFound")
        match request.method, path.removeprefix(self.id.lower()):
            case "GET", "":
                return Reply.json(self._describe(request.query.get("$expand") == "userData"))
            case "PUT", "" if self.in_scale_set:
                return self._update(request)
            case "GET", "/instanceview":
                codes = ["ProvisioningState/succeeded", f"PowerState/{self.power}"]
                return Reply.json({"statuses": [{"code": code, "level": "Info"} for code in codes]})
            case "POST", "/retrievebootdiagnosticsdata" if self.has_boot_diagnostics:
                return Reply.json({"serialConsoleLogBlobUri": f"{self.url}/serial.log?sig={self.signature}"})
            case "POST", "/retrievebootdiagnosticsdata":
                return problem(409, "OperationNotAllowed")
            case "PATCH", "/providers/microsoft.resources/tags/default":
                return self._change_tags(request.json())
        return problem(405, "MethodNotAllowed")

    def _log_in(self, form: dict[str, str]) -> Reply:
        has_assertion = form.get("client_assertion") == ASSERTION and "jwt-bearer" in form["client_assertion_type"]
        is_asked_right = (form["grant_type"], form["scope"]) == ("client_credentials", f"{self.url}/.default")
        if is_asked_right and form["client_id"] == CLIENT and (form.get("client_secret") == SECRET or has_assertion):
            return Reply.json({"token_type": "Bearer", "expires_in": 3599, "access_token": self.token})
        return Reply.json({"error": "invalid_client", "error_description": f"Refused: {form}"}, 401)

    def _describe(self, with_user_data: bool) -> dict[str, Any]:
        properties: dict[str, Any] = {"vmId": self.imds.compute["vmId"], "hardwareProfile": {"vmSize": "Standard_B2s"}}
        if with_user_data and self.user_data:
            properties["userData"] = self.user_data
        common = {"id": self.id, "name": self.imds.compute["name"], "location": "westeurope", "tags": self.tags}
        return common | {"etag": f'"{self._version}"', "properties": properties}

    def _update(self, request: Request) -> Reply:
        if request.headers.get("If-Match", f'"{self._version}"') != f'"{self._version}"':
            return problem(412, "PreconditionFailed")
        model = request.json()
        if "location" not in model or "hardwareProfile" not in model["properties"]:
            return problem(400, "InvalidParameter")
        self._version += 1
        self.user_data = self.imds.compute["userData"] = model["properties"].get("userData", self.user_data)
        return Reply.json(self._describe(False))

    def _change_tags(self, body: Any) -> Reply:
        tags = body["properties"]["tags"]
        if any(len(value) > 256 for value in tags.values()):
            return problem(400, "InvalidTagValueLength")
        kept = {name: value for name, value in self.tags.items() if tags.get(name) != value}
        self.tags = {"Merge": self.tags | tags, "Delete": kept}[body["operation"]]
        if not self.in_scale_set:
            self.imds.compute["tagsList"] = [{"name": name, "value": value} for name, value in self.tags.items()]
        return Reply.json(
            {"id": f"{self.id}/providers/Microsoft.Resources/tags/default", "properties": {"tags": self.tags}}
        )

    def _serial_log(self, request: Request) -> Reply:
        if request.query.get("sig") != self.signature:
            return Reply(403, f"<Error>Signature did not match: {request.query.get('sig')}</Error>")
        log = self.console.read_bytes()
        version = f'"{hashlib.sha256(log).hexdigest()}"'
        if request.headers.get("If-None-Match") == version:
            return Reply(304)
        return Reply(200, log + bytes(-len(log) % PAGE), {"ETag": version})
