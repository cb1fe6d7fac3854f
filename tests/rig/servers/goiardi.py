"""goiardi, a real Chef server, with authentication on."""

import base64
import hashlib
import json
import textwrap
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from rig import tools
from rig.certs import Authority
from rig.process import Process, free_port
from rig.servers import call


class Goiardi:
    """`admin_key` belongs to the user `admin`. With an authority it speaks HTTPS."""

    def __init__(self, directory: Path, authority: Authority | None = None) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.url = f"{'https' if authority else 'http'}://127.0.0.1:{self.port}"
        self.admin_key = directory / "admin.pem"
        self._tls = authority.client_context() if authority else None
        options = ["--use-auth", "--ipaddress=127.0.0.1", f"--port={self.port}", f"--conf-root={directory}"]
        if authority:
            identity = authority.issue()
            options += ["--use-ssl", f"--ssl-cert={identity.cert}", f"--ssl-key={identity.key}"]
        self.process = Process([tools.program("goiardi"), *options], directory / "goiardi.log")
        self.process.wait_listening(self.port)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.process.stop()

    def register(self, name: str) -> str:
        """Creates a client and its node, as a first Chef run does. Returns the client's key."""
        key: str = self.call("POST", "/clients", {"name": name, "admin": False})["private_key"]
        self.call("POST", "/nodes", {"name": name, "json_class": "Chef::Node", "chef_type": "node", "run_list": []})
        return key

    def holds(self, name: str) -> list[str]:
        """Which of `nodes` and `clients` have this name."""
        return [collection for collection in ("nodes", "clients") if name in self.call("GET", f"/{collection}")]

    def call(self, method: str, path: str, value: Any = None) -> Any:
        """A request signed as the admin."""
        body = b"" if value is None else json.dumps(value).encode()
        signed = {
            "X-Ops-Content-Hash": base64.b64encode(hashlib.sha256(body).digest()).decode(),
            "X-Ops-Sign": "version=1.3",
            "X-Ops-Timestamp": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            "X-Ops-UserId": "admin",
            "X-Ops-Server-API-Version": "0",
        }
        text = "\n".join(f"{name}:{line}" for name, line in {"Method": method, "Path": path, **signed}.items())
        key = serialization.load_pem_private_key(self.admin_key.read_bytes(), None, unsafe_skip_rsa_key_validation=True)
        assert isinstance(key, rsa.RSAPrivateKey)
        signature = base64.b64encode(key.sign(text.encode(), padding.PKCS1v15(), hashes.SHA256())).decode()
        headers = {
            **signed,
            **{f"X-Ops-Authorization-{n}": piece for n, piece in enumerate(textwrap.wrap(signature, 60), 1)},
            "X-Ops-Sign": "algorithm=sha256;version=1.3",
            "Accept": "application/json",
            "Content-Type": "application/json",
        }
        return call(method, self.url + path, body or None, headers, self._tls)
