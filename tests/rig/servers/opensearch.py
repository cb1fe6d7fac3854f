"""A real OpenSearch cluster. This build has no security plugin, so it takes no credentials."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from rig import tools
from rig.process import Process, free_ports
from rig.servers import call, unprivileged
from rig.wait import until

JAVA_OPTIONS = """
-Xms384m
-Xmx384m
-XX:+UseSerialGC
-XX:TieredStopAtLevel=1
-Djava.io.tmpdir=${OPENSEARCH_TMPDIR}
-javaagent:agent/opensearch-agent.jar
--add-modules=jdk.incubator.vector
"""


class OpenSearch:
    """`names[0]` is the only cluster manager. `urls` is by name."""

    def __init__(self, directory: Path, names: tuple[str, ...]) -> None:
        self._home, self._logs = unprivileged.directory(), directory
        ports = free_ports(2 * len(names))
        self.urls = {name: f"http://127.0.0.1:{port}" for name, port in zip(names, ports, strict=False)}
        self.url = self.urls[names[0]]
        self.processes: dict[str, Process] = {}
        try:
            for name, http, transport in zip(names, ports, ports[len(names) :], strict=False):
                settings = {
                    "node.name": name,
                    "node.roles": ["data", "cluster_manager"] if name == names[0] else ["data"],
                    "network.host": "127.0.0.1",
                    "http.port": http,
                    "transport.port": transport,
                    "discovery.seed_hosts": [f"127.0.0.1:{ports[len(names)]}"],
                    "cluster.initial_cluster_manager_nodes": [names[0]],
                    "cluster.routing.allocation.disk.threshold_enabled": False,
                }
                self._install(self._home / name, settings)
                self.start(name)
            for process, port in zip(self.processes.values(), ports, strict=False):
                process.wait_listening(port, timeout=600)
            until(lambda: len(self.ids()) == len(names), 300, "the nodes to join", interval=0.5)
        except BaseException:
            self.close()
            raise

    def _install(self, home: Path, settings: dict[str, Any]) -> None:
        """Gives the node a home of its own, with the one module that it cannot do without."""
        installed = tools.program("opensearch").resolve().parents[1]
        for part in ("bin", "agent", "config", "modules/transport-netty4"):
            shutil.copytree(installed / part, home / part)
        (home / "lib").symlink_to(installed / "lib")
        for part in ("plugins", "logs", "tmp"):
            (home / part).mkdir()
        (home / "config/opensearch.yml").write_text(json.dumps(settings))
        (home / "config/jvm.options").write_text(JAVA_OPTIONS)
        for path in (home, *home.rglob("*")):
            if not path.is_symlink():
                unprivileged.hand_over(path)

    def start(self, name: str, *arguments: str) -> None:
        """Starts a node that is not running, and does not wait for it."""
        home = self._home / name
        java = {"JAVA_HOME": str(tools.program("java").resolve().parents[1]), "OPENSEARCH_TMPDIR": str(home / "tmp")}
        argv = unprivileged.command(home / "bin/opensearch", *arguments)
        self.processes[name] = Process(argv, self._logs / f"{name}.log", tools.environment(home) | java, home)

    def api(self, method: str, path: str, body: Any = None) -> Any:
        return call(method, self.url + path, body, {"Content-Type": "application/json"})

    def ids(self) -> dict[str, str]:
        """By name."""
        with suppress(OSError):
            return {node["name"]: node["id"] for node in self.api("GET", "/_cat/nodes?format=json&full_id&h=name,id")}
        return {}

    def shards(self) -> dict[str, int]:
        """How many each node holds."""
        return {row["node"]: int(row["shards"]) for row in self.api("GET", "/_cat/allocation?format=json")}

    def translogs(self, name: str) -> list[Path]:
        """The files without which that node cannot open its shards."""
        return list((self._home / name).glob("data/**/translog/*"))

    def close(self) -> None:
        for process in self.processes.values():
            process.stop(grace=0)
        shutil.rmtree(self._home, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
