"""Octavia's real API, on SQLite. It carries no traffic: its driver does nothing, and the rig plays that part."""

import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

from rig import tools
from rig.process import Process, free_port
from rig.servers import call

PYTHON = "/usr/bin/python3"
CREATE_TABLES = """
import sys, sqlalchemy
from octavia.db import base_models, models
# The migrations, which need another database, would fill the tables that these keys refer to.
for table in base_models.BASE.metadata.tables.values():
    for key in table.foreign_key_constraints:
        key._create_rule = lambda _: False
base_models.BASE.metadata.create_all(sqlalchemy.create_engine(sys.argv[1]))
"""


class Octavia:
    """It has one pool, and the same methods as the stand-in."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True)
        self._database, port = directory / "octavia.db", free_port()
        self.url = f"http://127.0.0.1:{port}"
        (directory / "octavia.conf").write_text(
            f"[database]\nconnection = sqlite:///{self._database}\n"
            f"[api_settings]\nbind_host = 127.0.0.1\nbind_port = {port}\nauth_strategy = noauth\n"
            "pagination_max_limit = 1\n"
            "enabled_provider_drivers = noop_driver:none\ndefault_provider_driver = noop_driver\n"
            "[controller_worker]\nnetwork_driver = network_noop_driver\n"
        )
        subprocess.run([PYTHON, "-c", CREATE_TABLES, f"sqlite:///{self._database}"], check=True, capture_output=True)
        serve = [PYTHON, "-c", "from octavia.cmd.api import main; main()", "--config-file", "octavia.conf"]
        self.process = Process(serve, directory / "octavia.log", tools.environment(directory), directory)
        try:
            self.process.wait_listening(port, timeout=180)
            balancer = self._create("loadbalancers", "loadbalancer", vip_subnet_id=str(uuid4()), project_id="shop")
            self.id = self._create(
                "pools", "pool", loadbalancer_id=balancer, protocol="HTTP", lb_algorithm="ROUND_ROBIN"
            )
        except BaseException:
            self.close()
            raise

    def _create(self, path: str, kind: str, **fields: Any) -> str:
        made = call("POST", f"{self.url}/v2/lbaas/{path}", {kind: fields}, {"Content-Type": "application/json"})
        self.settle()
        return str(made[kind]["id"])

    def add_member(self, address: str, port: int, weight: int) -> str:
        return self._create(f"pools/{self.id}/members", "member", address=address, protocol_port=port, weight=weight)

    def weights(self) -> list[int]:
        return [weight for [weight] in self._sql("select weight from member order by rowid")]

    def is_pending(self) -> bool:
        return bool(self._sql("select id from member where provisioning_status != 'ACTIVE'"))

    def settle(self) -> None:
        self._sql(*(f"update {it} set provisioning_status = 'ACTIVE'" for it in ("load_balancer", "pool", "member")))

    def _sql(self, *statements: str) -> list[Any]:
        with closing(sqlite3.connect(self._database, timeout=60)) as database, database:
            return [row for statement in statements for row in database.execute(statement)]

    def close(self) -> None:
        self.process.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
