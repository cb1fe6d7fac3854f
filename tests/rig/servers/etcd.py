"""A real etcd cluster, whose members can be killed and started again."""

import base64
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from rig import tools
from rig.certs import Authority
from rig.process import Argument, Process, free_ports
from rig.servers import call
from rig.wait import until


def encode(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def prefix_range(prefix: str) -> dict[str, str]:
    return {"key": encode(prefix), "range_end": encode(prefix[:-1] + chr(ord(prefix[-1]) + 1))}


class EtcdMember:
    process: Process

    def __init__(self, port: int, url: str, argv: list[Argument], log: Path) -> None:
        self.port, self.url = port, url
        self._argv, self._log = argv, log
        self.start()

    def start(self, *flags: str) -> None:
        """Starts it, or starts it again with the same ports and data."""
        self.process = Process([*self._argv, *flags], self._log)

    def kill(self) -> None:
        self.process.kill9()


class Etcd:
    """With an authority, it serves TLS and asks clients for a certificate. `flags` go to every member."""

    def __init__(
        self, directory: Path, members: int = 1, authority: Authority | None = None, flags: tuple[str, ...] = ()
    ) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        ports = free_ports(2 * members)
        peers = {f"m{number}": f"http://127.0.0.1:{port}" for number, port in enumerate(ports[members:])}
        shared: list[Argument] = ["--initial-cluster", ",".join(f"{name}={url}" for name, url in peers.items())]
        self._tls = None
        self._headers: dict[str, str] = {}
        if authority:
            identity = authority.issue()
            self._tls = authority.client_context(identity)
            shared += ["--cert-file", identity.cert, "--key-file", identity.key]
            shared += ["--trusted-ca-file", authority.cert, "--client-cert-auth"]
        self._directory, self._peers = directory, peers
        self.members: list[EtcdMember] = []
        for (name, peer), port in zip(peers.items(), ports, strict=False):
            url = f"{'https' if authority else 'http'}://127.0.0.1:{port}"
            self.members.append(self._start_member(name, port, url, peer, [*shared, *flags]))
        self.urls = [member.url for member in self.members]
        self.url, self.port = self.urls[0], ports[0]
        try:
            self.wait_ready()
        except BaseException:
            self.close()
            raise

    def _start_member(self, name: str, port: int, url: str, peer: str, flags: Sequence[Argument]) -> EtcdMember:
        argv: list[Argument] = [tools.program("etcd"), "--name", name, "--data-dir", self._directory / name]
        argv += ["--listen-client-urls", url, "--advertise-client-urls", url]
        argv += ["--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer]
        return EtcdMember(port, url, [*argv, *flags], self._directory / f"{name}.log")

    def wait_ready(self) -> None:
        """Waits until every running member knows a leader."""
        until(lambda: all(self._status(member).get("leader") for member in self._running()), what="etcd to elect")

    def leader(self) -> EtcdMember:
        def leads(member: EtcdMember) -> bool:
            status = self._status(member)
            return bool(status) and status.get("leader") == status["header"]["member_id"]

        return until(lambda: next(filter(leads, self._running()), None), what="etcd to have a leader")

    def api(self, path: str, body: Any = None, member: EtcdMember | None = None) -> Any:
        """Calls the JSON gateway of the first running member, as root once auth is on."""
        return call("POST", (member or self._running()[0]).url + path, body or {}, self._headers, self._tls)

    def get(self, prefix: str) -> dict[str, str]:
        """Every key that starts with `prefix`, and its value."""
        found = self.api("/v3/kv/range", prefix_range(prefix)).get("kvs", [])
        return {base64.b64decode(kv["key"]).decode(): base64.b64decode(kv.get("value", "")).decode() for kv in found}

    def put(self, key: str, value: str) -> None:
        self.api("/v3/kv/put", {"key": encode(key), "value": encode(value)})

    def delete(self, key: str) -> None:
        self.api("/v3/kv/deleterange", {"key": encode(key)})

    def listed(self) -> list[str]:
        """The client URLs of the cluster's members."""
        members = self.api("/v3/cluster/member/list", member=self._running()[-1])["members"]
        return [url for member in members for url in member.get("clientURLs", [])]

    def add_member(self, is_learner: bool = False) -> None:
        """Adds a member to a cluster without TLS, and returns once it serves."""
        port, peer_port = free_ports(2)
        name, url, peer = f"m{len(self.members)}", f"http://127.0.0.1:{port}", f"http://127.0.0.1:{peer_port}"
        listed = self._add_peer(peer, is_learner)["members"]
        cluster = ",".join(f"{member.get('name', name)}={member['peerURLs'][0]}" for member in listed)
        joining = ["--initial-cluster", cluster, "--initial-cluster-state", "existing"]
        self.members.append(self._start_member(name, port, url, peer, joining))
        until(lambda: self._status(self.members[-1]).get("leader"), what=f"{name} to join")
        # A learner does not list its cluster.
        until(lambda: is_learner or url in self.listed(), what=f"{name} to be listed")

    def join_again(self, member: EtcdMember) -> None:
        """Adds a member that has left, with no data. It keeps its URLs, and gets a new ID."""
        name = f"m{self.members.index(member)}"
        shutil.rmtree(self._directory / name)
        self._add_peer(self._peers[name])
        member.start("--initial-cluster-state", "existing")
        until(lambda: self._status(member).get("leader") and member.url in self.listed(), what=f"{name} to join")

    def cut_power_and_remove(self, member: EtcdMember) -> None:
        member_id = self._status(member)["header"]["member_id"]
        member.kill()

        def is_removed() -> bool:
            """etcd never answers a call that it passed on to the dead leader."""
            with suppress(OSError):
                call("POST", f"{self._running()[0].url}/v3/cluster/member/remove", {"ID": member_id}, timeout=2)
            return member.url not in self.listed()

        until(is_removed, what="etcd to remove a member", interval=0.5)

    def _add_peer(self, url: str, is_learner: bool = False) -> Any:
        """etcd refuses until its members have been in touch for 5 s."""

        def add() -> Any:
            with suppress(OSError):
                return self.api("/v3/cluster/member/add", {"peerURLs": [url], "isLearner": is_learner})

        return until(add, what="etcd to add a member", interval=0.5)

    def write(self, number: int) -> None:
        """Tries each member in turn, for half a second each, as a client with several endpoints does."""
        for member in self._running():
            with suppress(OSError):
                call("POST", f"{member.url}/v3/kv/put", {"key": encode(f"/writes/{number}")}, timeout=0.5)
                return
        raise OSError("no member took the write")

    def written(self) -> set[int]:
        return {int(key.removeprefix("/writes/")) for key in self.get("/writes/")}

    def enable_auth(self, user: str, password: str, prefix: str) -> None:
        """Turns authentication on, with one user who may read and write under `prefix`."""
        root = {"name": "root", "password": "root-password"}
        for account in (root, {"name": user, "password": password}):
            self.api("/v3/auth/user/add", account)
            self.api("/v3/auth/role/add", {"name": account["name"]})
            self.api("/v3/auth/user/grant", {"user": account["name"], "role": account["name"]})
        self.api("/v3/auth/role/grant", {"name": user, "perm": {"permType": "READWRITE", **prefix_range(prefix)}})
        self.api("/v3/auth/enable")
        self._headers = {"Authorization": self.api("/v3/auth/authenticate", root)["token"]}

    def save_snapshot(self, file: Path) -> None:
        self._etcdctl("--endpoints", self.url, "snapshot", "save", file)

    def restore_snapshot(self, file: Path) -> None:
        """Stops every member, and starts it again on the data in `file`."""
        self.close()
        cluster = ",".join(f"{name}={url}" for name, url in self._peers.items())
        for member, (name, peer) in zip(self.members, self._peers.items(), strict=True):
            data = self._directory / name
            shutil.rmtree(data)
            place = ["--name", name, "--initial-cluster", cluster, "--initial-advertise-peer-urls", peer]
            self._etcdctl("snapshot", "restore", file, "--data-dir", data, *place)
            member.start()
        self.wait_ready()

    def _etcdctl(self, *args: str | Path) -> None:
        subprocess.run([tools.program("etcdctl"), *args], env=tools.environment(self._directory), check=True)

    def _running(self) -> list[EtcdMember]:
        return [member for member in self.members if member.process.running]

    def _status(self, member: EtcdMember) -> Any:
        with suppress(OSError):
            return self.api("/v3/maintenance/status", member=member)
        return {}

    def close(self) -> None:
        for member in self.members:
            member.process.stop(grace=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
