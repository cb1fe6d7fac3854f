"""Keystone v3's tokens and catalog, and OTC's signed requests."""

import hashlib
import hmac
import re
import secrets
from typing import Any
from urllib.parse import quote, unquote

from rig.http import Reply, Request

PROJECT = "0a1b2c3d4e5f60718293a4b5c6d7e8f9"
PROJECT_NAME = "eu-de_shop"
REGION = "eu-de"
USER, DOMAIN, PASSWORD = "operator", "Shop", "007e10"
CREDENTIAL_ID, CREDENTIAL_SECRET = "credential-1", "credential-secret"
ACCESS_KEY, SECRET_KEY = "OPERATORKEY", "operator-secret-key"
AGENCY = {"access": "AGENCYKEY", "secret": "agency-secret-key", "securitytoken": "agency-security-token"}
UNAUTHORIZED = Reply.json(
    {"error": {"code": 401, "message": "The request you have made requires authentication."}}, 401
)
SIGNED = re.compile(r"SDK-HMAC-SHA256 Credential=(\w+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)")


class Keystone:
    def __init__(self, url: str) -> None:
        self.tokens: set[str] = set()
        self.services = {
            "compute": f"{url}/compute/v2.1/{PROJECT}",
            "image": f"{url}/image",
            "network": f"{url}/network",
        }
        self.regions = [REGION]

    def issue(self) -> str:
        token = secrets.token_hex(16)
        self.tokens.add(token)
        return token

    def admits(self, request: Request) -> bool:
        return request.headers.get("X-Auth-Token") in self.tokens or (
            _is_signed(request) and request.headers.get("X-Project-Id") == PROJECT
        )

    def handle(self, request: Request) -> Reply:
        match request.method, request.path:
            case "POST", "/v3/auth/tokens":
                auth = request.json()["auth"]
                if not self._accepts(auth):
                    return UNAUTHORIZED
                scoped = "scope" in auth or "application_credential" in auth["identity"]
                return Reply.json(self._token(scoped), 201, {"X-Subject-Token": self.issue()})
            case "GET", "/v3/auth/tokens" if self.admits(request):
                return Reply.json(self._token(True), 200, {"X-Subject-Token": request.headers["X-Subject-Token"]})
            case "GET", "/v3/auth/catalog" if self.admits(request):
                return Reply.json({"catalog": self._catalog("$(tenant_id)s")})
            case "GET", "/v3/projects" if _is_signed(request):
                return Reply.json({"projects": [{"id": PROJECT}] if request.query["name"] == PROJECT_NAME else []})
        return UNAUTHORIZED

    def _accepts(self, auth: Any) -> bool:
        [method] = auth["identity"]["methods"]
        given = auth["identity"][method]
        if method == "application_credential":
            return "scope" not in auth and given == {"id": CREDENTIAL_ID, "secret": CREDENTIAL_SECRET}
        projects = [{"id": PROJECT}, {"name": PROJECT_NAME, "domain": {"name": DOMAIN}}]
        if "scope" in auth and auth["scope"]["project"] not in projects:
            return False
        if method == "token":
            return given["id"] in self.tokens
        return given == {"user": {"name": USER, "domain": {"name": DOMAIN}, "password": PASSWORD}}

    def _token(self, scoped: bool) -> Any:
        scope = {"project": {"id": PROJECT, "name": PROJECT_NAME}, "catalog": self._catalog(PROJECT)}
        return {"token": {"expires_at": "2099-01-01T00:00:00.000000Z", **(scope if scoped else {})}}

    def _catalog(self, project: str) -> Any:
        def endpoints(url: str) -> Any:
            url = url.replace(PROJECT, project)
            return [{"interface": "public", "region": name, "region_id": name, "url": url} for name in self.regions]

        return [{"type": kind, "name": kind, "endpoints": endpoints(url)} for kind, url in self.services.items()]


def _is_signed(request: Request) -> bool:
    """Checks the scoped form of the signature."""
    found = SIGNED.fullmatch(request.headers.get("Authorization", ""))
    if not found:
        return False
    access, scope, names, signature = found.groups()
    secret = {
        (ACCESS_KEY, None): SECRET_KEY,
        (AGENCY["access"], AGENCY["securitytoken"]): AGENCY["secret"],
    }.get((access, request.headers.get("X-Security-Token")))
    date = request.headers["X-Sdk-Date"]
    if not secret or scope != f"{date[:8]}///sdk_request" or not {"host", "x-sdk-date"} <= set(names.split(";")):
        return False
    canonical = [
        request.method,
        quote(unquote(request.path).rstrip("/") + "/"),
        "&".join(f"{quote(key, '')}={quote(value, '')}" for key, value in sorted(request.query.items())),
        "".join(f"{name}:{request.headers[name]}\n" for name in names.split(";")),
        names,
        hashlib.sha256(request.body).hexdigest(),
    ]
    key = f"SDK{secret}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    digest = hashlib.sha256("\n".join(canonical).encode()).hexdigest()
    return signature == hmac.digest(key, f"SDK-HMAC-SHA256\n{date}\n{scope}\n{digest}".encode(), "sha256").hex()
