"""A throwaway certificate authority."""

import ssl
from dataclasses import dataclass
from pathlib import Path

import trustme

# The last is where a guest sees the host's forwarded ports.
LOCAL_NAMES = ("localhost", "127.0.0.1", "10.0.2.100")


@dataclass(frozen=True)
class Identity:
    cert: Path
    key: Path


class Authority:
    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._directory = directory
        self._ca = trustme.CA()
        self._issued = 0
        self.cert = directory / "ca.pem"
        self._ca.cert_pem.write_to_path(self.cert)

    def issue(self, *names: str, common_name: str | None = None, organization: str | None = None) -> Identity:
        """PEM files for a server or a client, valid for `names` (default: LOCAL_NAMES)."""
        leaf = self._ca.issue_cert(*(names or LOCAL_NAMES), common_name=common_name, organization_name=organization)
        self._issued += 1
        identity = Identity(self._directory / f"{self._issued}.pem", self._directory / f"{self._issued}.key")
        leaf.cert_chain_pems[0].write_to_path(identity.cert)
        identity.key.touch(mode=0o600)
        leaf.private_key_pem.write_to_path(identity.key)
        return identity

    def server_context(self, *names: str, require_client_cert: bool = False) -> ssl.SSLContext:
        identity = self.issue(*names)
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=self.cert)
        context.load_cert_chain(identity.cert, identity.key)
        if require_client_cert:
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    def client_context(self, identity: Identity | None = None) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.cert)
        if identity:
            context.load_cert_chain(identity.cert, identity.key)
        return context
