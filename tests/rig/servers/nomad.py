"""A real Nomad agent, server and client in one, with ACLs and the raw_exec driver."""

import itertools
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from rig import tools
from rig.process import Process, free_ports
from rig.servers import call, unprivileged
from rig.wait import until

NAME = "worker-1"
# The policy in docs/steps/nomad.md.
NODE_POLICY = 'agent { policy = "read" }\nnode { policy = "write" }\n'
POLICY = NODE_POLICY + 'namespace "*" { capabilities = ["read-job"] }'
# These would call cloud metadata addresses and the host's own services.
FINGERPRINTERS_OFF = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"


class Nomad:
    def __init__(self, directory: Path) -> None:
        self.home = unprivileged.directory()
        self.port, rpc, serf, nothing = free_ports(4)
        self.url = f"http://127.0.0.1:{self.port}"
        self.token = ""
        self._policies = itertools.count()
        settings = {
            "name": NAME,
            "data_dir": str(self.home / "data"),
            "bind_addr": "127.0.0.1",
            "advertise": {"http": "127.0.0.1", "rpc": "127.0.0.1", "serf": "127.0.0.1"},
            "ports": {"http": self.port, "rpc": rpc, "serf": serf},
            "disable_update_check": True,
            "log_level": "INFO",
            "acl": {"enabled": True},
            "consul": {
                "address": f"127.0.0.1:{nothing}",
                "auto_advertise": False,
                "server_auto_join": False,
                "client_auto_join": False,
            },
            "server": {"enabled": True, "bootstrap_expect": 1, "heartbeat_grace": "5m"},
            "client": {
                "enabled": True,
                "network_interface": "lo",
                "cpu_total_compute": 4000,
                "max_kill_timeout": "5m",
                "gc_disk_usage_threshold": 100,
                "options": {"fingerprint.denylist": FINGERPRINTERS_OFF, "driver.allowlist": "raw_exec"},
            },
        }
        (self.home / "nomad.json").write_text(json.dumps(settings))
        # The cache may be below a home directory that is closed to others.
        program = shutil.copy(tools.program("nomad"), self.home / "nomad")
        # Without -dev, a client that is up before its server waits 15 s or more to try again.
        argv = unprivileged.command(program, "agent", "-dev", "-config", self.home)
        self.process = Process(argv, directory / "nomad.log", tools.environment(self.home), self.home)
        try:
            self.process.wait_listening(self.port)
            self.token = until(lambda: self._try("POST", "/v1/acl/bootstrap"), what="Nomad to elect")["SecretID"]
            ready = until(lambda: [n for n in self.api("GET", "/v1/nodes") if n["Status"] == "ready"], what="a client")
            self.node_id: str = ready[0]["ID"]
        except BaseException:
            self.close()
            raise

    def api(self, method: str, path: str, body: Any = None) -> Any:
        """Calls the HTTP API with the management token."""
        return call(method, self.url + path, body, {"X-Nomad-Token": self.token})

    def _try(self, method: str, path: str) -> Any:
        with suppress(OSError):
            return self.api(method, path)
        return None

    def node(self) -> Any:
        return self._try("GET", f"/v1/node/{self.node_id}")

    def create_token(self, rules: str) -> str:
        """The secret of a new token that has only these HCL rules."""
        name = f"policy-{next(self._policies)}"
        self.api("POST", f"/v1/acl/policy/{name}", {"Name": name, "Rules": rules})
        return str(self.api("POST", "/v1/acl/token", {"Type": "client", "Policies": [name]})["SecretID"])

    def run_job(
        self, name: str, kind: str = "service", namespace: str = "default", slow: bool = False, **more: Any
    ) -> None:
        """Returns once its task runs. A `slow` one outlives the signal to stop, until `release`."""
        started, released = self.home / f"{name}.started", self.home / f"{name}.released"
        for file in (started, released):
            file.unlink(missing_ok=True)
        script = f"{'trap : TERM; ' if slow else ''}touch {started}; until [ -e {released} ]; do sleep 0.2; done"
        task = {
            "Name": "main",
            "Driver": "raw_exec",
            "Config": {"command": "/bin/sh", "args": ["-c", script]},
            "KillSignal": "SIGTERM",
            "KillTimeout": 300 * 10**9,
            "Resources": {"CPU": 10, "MemoryMB": 32},
            "LogConfig": {"Disabled": True},
        }
        group = {"Name": "main", "Tasks": [task], "Update": {"MaxParallel": 0} if kind == "service" else None}
        job = {"ID": name, "Type": kind, "Namespace": namespace, "TaskGroups": [group], **more}
        self.api("POST", f"/v1/namespace/{namespace}", {"Name": namespace})
        self.api("POST", "/v1/jobs", {"Job": job})
        until(lambda: started.exists() and name in self.running(), what=f"the job {name} to run", interval=0.1)

    @contextmanager
    def second_client(self, log: Path) -> Iterator[tuple[str, Process]]:
        """Another client of this server, with its URL."""
        home, (port, rpc, serf) = unprivileged.directory(), free_ports(3)
        settings = json.loads((self.home / "nomad.json").read_text())
        settings["client"]["servers"] = [f"127.0.0.1:{settings['ports']['rpc']}"]
        settings |= {"name": "worker-2", "data_dir": str(home / "data"), "server": {"enabled": False}}
        settings["ports"] = {"http": port, "rpc": rpc, "serf": serf}
        settings["plugin"] = {"raw_exec": {"config": {"enabled": True}}}
        (home / "nomad.json").write_text(json.dumps(settings))
        argv = unprivileged.command(self.home / "nomad", "agent", "-config", home / "nomad.json")
        process = Process(argv, log, tools.environment(home), home)
        try:
            until(lambda: [node["Status"] for node in self.api("GET", "/v1/nodes")] == ["ready"] * 2, 60)
            yield f"http://127.0.0.1:{port}", process
        finally:
            process.stop(grace=0)
            shutil.rmtree(home, ignore_errors=True)

    def release(self, name: str) -> None:
        (self.home / f"{name}.released").touch()

    def running(self) -> set[str]:
        """The jobs that have a running allocation on the node."""
        allocations = self.api("GET", f"/v1/node/{self.node_id}/allocations")
        return {allocation["JobID"] for allocation in allocations if allocation["ClientStatus"] == "running"}

    def reset(self) -> None:
        """No jobs, and the node eligible."""
        for job in self.api("GET", "/v1/jobs?namespace=*"):
            self.api("DELETE", f"/v1/job/{job['ID']}?purge=true&namespace={job['Namespace']}")
            self.release(job["ID"])
        until(lambda: not self.running(), what="the jobs to end", interval=0.1)
        self.api("POST", f"/v1/node/{self.node_id}/drain", {"DrainSpec": None, "MarkEligible": True})

    def close(self) -> None:
        self.process.stop(grace=0)
        shutil.rmtree(self.home, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
