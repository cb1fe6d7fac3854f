"""A stand-in cloud, and a server whose agent runs on the host."""

from collections.abc import Iterator

import pytest

from standins.openstack import Cloud, HostMachine


@pytest.fixture
def cloud() -> Iterator[Cloud]:
    with Cloud() as cloud:
        yield cloud


@pytest.fixture
def server(cloud, tmp_path):
    """It has no agent until `protect` is called."""
    return cloud.add(HostMachine(tmp_path / "ttyS0"))


@pytest.fixture
def protect(server, start_agent):
    """`protect(more)` starts the server's agent. `more` goes on after the keys of `[openstack]`."""

    def start(more: str = ""):
        table = f'metadata_url = "{server.service.url}"\nconsole = "{server.machine.device}"\ninterval = "0.3s"'
        server.machine.agent = start_agent(f"[openstack]\n{table}\n{more}")
        server.machine.agent.process.wait_for_log("watching for a gate's request")
        server.service.wait_for_request()
        return server.machine.agent

    return start


@pytest.fixture
def gate(lameduck, cloud, server):
    """Runs the gate against `server`, or with `spawn=True` starts it."""

    def run(*flags: str, spawn: bool = False, **variables: str):
        start = lameduck.spawn if spawn else lameduck.run
        return start("gate", "openstack", "--server", server.id, *flags, env=cloud.variables() | variables)

    return run
