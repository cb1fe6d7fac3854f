"""`connections`, against real sockets."""

import socket
import struct
import time

import pytest

from rig.last_step import WITNESS, drain_and_count, example, run, step, wait_for_detail, waits_with
from rig.process import free_port
from rig.wait import until


@pytest.fixture
def connect(cleanup):
    """Returns a listener's port and an established client of it."""

    def connect(listen="127.0.0.1", to="127.0.0.1"):
        listener = cleanup.enter_context(socket.socket(socket.AF_INET6 if ":" in listen else socket.AF_INET))
        # The step counts both families, so the port must be nobody else's in either.
        port = free_port()
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((listen, port))
        listener.listen()
        client = cleanup.enter_context(socket.create_connection((to, port)))
        cleanup.enter_context(listener.accept()[0])
        return port, client

    return connect


def test_the_example_waits_until_the_client_hangs_up(start_agent, connect, tmp_path):
    port, client = connect()
    agent = start_agent(example("connections.toml", {"8080": port, "/run/app-draining": tmp_path / "flag", "7s": "1s"}))
    agent.cli("drain", "--no-wait", check=True)
    wait_for_detail(agent, f"1 connection on port {port}, from 127.0.0.1:{client.getsockname()[1]}")
    client.close()
    assert agent.wait_for_state("drained")["steps"][-1]["detail"] == f"0 connections on port {port}"


@pytest.mark.parametrize(("listen", "to", "peer"), [("::1", "::1", "[::1]"), ("::ffff:127.0.0.1", *["127.0.0.1"] * 2)])
def test_ipv6_sockets_count(lameduck, connect, listen, to, peer):
    port, _ = connect(listen, to)
    waits_with(lameduck, step(f"connections = {{ port = [{free_port()}, {port}] }}"), f"from {peer}:")


@pytest.mark.parametrize("allowance", ["at_most = 1", 'ignore = ["127.0.0.1"]'])
def test_some_connections_may_remain(lameduck, connect, allowance):
    port, _ = connect()
    assert run(lameduck, step(f"connections = {{ port = {port}, {allowance} }}"))[0] == "done"


def test_a_port_that_nothing_listens_on_is_named(lameduck):
    port = free_port()
    assert f"nothing listens on port {port}" in run(lameduck, step(f"connections = {{ port = {port} }}"))[1]


@pytest.mark.parametrize("port", ["0", "[]", "65536", '"http"'])
def test_a_bad_port_is_a_config_error(lameduck, port):
    done = lameduck.run("check", "-c", lameduck.config(step(f"connections = {{ port = {port} }}")))
    assert done.returncode == 2
    assert "config.toml:4" in done.stderr


def test_a_client_that_comes_after_the_drain_is_waited_for(start_agent):
    with socket.create_server(("127.0.0.1", free_port())) as listener:
        agent = start_agent(step(f"connections = {{ port = {listener.getsockname()[1]} }}") + WITNESS)
        assert [drain_and_count(agent), drain_and_count(agent)] == [1, 1]
        with socket.create_connection(listener.getsockname()):
            drain = agent.spawn("drain")
            until(lambda: agent.status()["run"]["steps"][0]["state"] == "running", interval=0.2)
            assert drain.running
        assert (drain.wait(), drain_and_count(agent)) == (0, 2)


@pytest.fixture
def exchange(cleanup):
    """Returns a port, and both ends of a connection on which the client has sent a request."""
    listener = cleanup.enter_context(socket.create_server(("127.0.0.1", free_port())))
    client = cleanup.enter_context(socket.create_connection(listener.getsockname()))
    server = cleanup.enter_context(listener.accept()[0])
    client.sendall(b"GET")
    server.recv(3)
    return listener.getsockname()[1], client, server


def test_a_reply_that_a_slow_client_has_yet_to_get_is_waited_for(start_agent, exchange):
    port, client, server = exchange
    server.setblocking(False)
    size = server.send(b"x" * 2_000_000)
    server.close()
    agent = start_agent(step(f"connections = {{ port = {port} }}"))
    agent.cli("drain", "--no-wait", check=True)
    wait_for_detail(agent, "1 connection")
    assert len(client.makefile("rb").read()) == size
    agent.wait_for_state("drained")


def test_a_client_that_has_closed_its_half_is_waited_for(start_agent, exchange):
    port, client, server = exchange
    client.shutdown(socket.SHUT_WR)
    agent = start_agent(step(f"connections = {{ port = {port} }}"))
    agent.cli("drain", "--no-wait", check=True)
    wait_for_detail(agent, "1 connection")
    server.close()
    agent.wait_for_state("drained")


@pytest.mark.parametrize("request_bytes", [b"GET", b""])
def test_short_requests_hold_it_and_bare_port_checks_do_not(lameduck, request_bytes):
    with socket.create_server(("127.0.0.1", free_port())) as listener:
        config = step(f'connections = {{ port = {listener.getsockname()[1]}, quiet = "3s" }}')
        drain = lameduck.spawn("run", "-c", lameduck.config(config))
        end = time.monotonic() + (5 if request_bytes else 60)
        while drain.running and time.monotonic() < end:
            with socket.create_connection(listener.getsockname()) as client, listener.accept()[0] as server:
                # A reset leaves no trace in the kernel's table.
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                client.sendall(request_bytes)
                server.recv(len(request_bytes))
                client.close()
            time.sleep(0.1)
        assert drain.running == bool(request_bytes)
        assert drain.wait() == 0


def test_a_check_watches_for_the_whole_of_quiet(start_agent):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        agent = start_agent(step(f'connections = {{ port = {listener.getsockname()[1]}, quiet = "9s" }}'))
        agent.cli("drain", check=True)
        agent.cli("drain", "--no-wait", check=True)
        time.sleep(6)
        with socket.create_connection(listener.getsockname()):
            wait_for_detail(agent, "1 connection")
            assert agent.status()["run"]["state"] == "draining"


def test_a_server_that_has_closed_only_its_half_is_waited_for(start_agent, cleanup):
    port = free_port()
    listener = cleanup.enter_context(socket.create_server(("127.0.0.1", port)))
    cleanup.enter_context(socket.create_connection(("127.0.0.1", port)))
    served = cleanup.enter_context(listener.accept()[0])
    served.shutdown(socket.SHUT_WR)
    agent = start_agent(step(f"connections = {{ port = {port} }}"))
    agent.cli("drain", "--no-wait", check=True)
    wait_for_detail(agent, f"1 connection on port {port}")
    served.close()
    agent.wait_for_state("drained")


def test_a_request_right_after_the_handshake_is_not_idle(start_agent, cleanup):
    server = cleanup.enter_context(socket.create_server(("127.0.0.1", free_port())))
    cleanup.enter_context(socket.create_connection(server.getsockname())).sendall(b"GET /")
    assert cleanup.enter_context(server.accept()[0]).recv(99)
    agent = start_agent(
        step(f'connections = {{ port = {server.getsockname()[1]}, idle_after = "1s" }}', 'timeout = "3s"')
    )
    assert agent.cli("drain").returncode != 0
