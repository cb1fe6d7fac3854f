"""`haproxy`, against real HAProxy."""

import http.client
import signal
import socket
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from rig import binary
from rig.http import Reply, Server
from rig.last_step import WITNESS, drain_and_count, example, run, step, wait_for_detail, waits_with
from rig.process import free_port
from rig.servers.haproxy import Haproxy
from rig.wait import until

HOST = socket.gethostname().split(".")[0]


class Web(Server):
    """Answers `/held` only once `release` is set."""

    def __init__(self):
        self.release = threading.Event()
        super().__init__()

    def handle(self, request):
        if request.path == "/held":
            self.release.wait(120)
        time.sleep(0.02)
        return Reply()


@pytest.fixture
def webs(cleanup):
    return {name: cleanup.enter_context(Web()) for name in ("web-1", HOST)}


@pytest.fixture
def start_balancer(cleanup, tmp_path, webs):
    ports = {name: web.port for name, web in webs.items()}
    return lambda name, more="": cleanup.enter_context(Haproxy(tmp_path / name, ports, more))


@pytest.fixture
def balancer(start_balancer):
    return start_balancer("lb-1")


@pytest.fixture
def hold(cleanup, webs):
    """Starts a request that stays in progress on web-1, and returns its connection."""

    def hold(balancer, port=None):
        connection = http.client.HTTPConnection("127.0.0.1", port or balancer.port, timeout=60)
        cleanup.callback(connection.close)
        connection.request("GET", "/held", headers={"Cookie": "server=web-1"})
        webs["web-1"].wait_for_request(lambda request: request.path == "/held")
        return connection

    return hold


def config(address, server="web/web-1", more="", *keys):
    return step(f'haproxy = {{ socket = "{address}", server = "{server}"{more} }}', *keys)


def test_no_request_fails_under_load(lameduck, start_balancer, webs):
    balancers = [start_balancer("lb-1"), start_balancer("lb-2")]
    stop, statuses = threading.Event(), []

    def load(balancer):
        connection = http.client.HTTPConnection("127.0.0.1", balancer.port, timeout=60)
        while not stop.is_set():
            connection.request("POST", "/", b"order")
            with connection.getresponse() as reply:
                statuses.append(reply.status)
        connection.close()

    addresses = {"lb-1.internal:9999": balancers[0].tcp_socket, "lb-2.internal:9999": balancers[1].socket}
    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(load, balancer) for balancer in balancers * 4]
        try:
            until(lambda: len(webs["web-1"].requests) > 50)
            assert run(lameduck, example("haproxy.toml", addresses)) == ("done", "in maintenance on 2 balancers")
            webs["web-1"].close()
            served = len(statuses)
            until(lambda: len(statuses) > served + 100)
        finally:
            stop.set()
    assert [client.exception() for client in clients] == [None] * 8
    assert set(statuses) == {200}
    assert [(lb.status("web/web-1"), lb.status("api/web-1")) for lb in balancers] == [("maint", "ready")] * 2


def test_it_waits_for_a_session_across_a_crash_and_undoes(start_agent, balancer, hold, webs):
    held = hold(balancer)
    agent = start_agent(config(balancer.socket))
    agent.cli("drain", "--no-wait", check=True)
    wait_for_detail(agent, f"1 session left on web/web-1 at {balancer.socket}")
    assert balancer.status("web/web-1") == "drain"
    agent.kill9()
    agent.start()
    webs["web-1"].release.set()
    assert held.getresponse().status == 200
    agent.wait_for_state("drained")
    assert balancer.status("web/web-1") == "maint"
    agent.cli("undrain", check=True)
    assert balancer.status("web/web-1") == "ready"


@pytest.mark.parametrize("state", ["drain", "maint"])
def test_an_operators_state_stays(start_agent, balancer, state):
    balancer.command(f"set server web/web-1 state {state}")
    agent = start_agent(config(balancer.socket, "web-1"))
    agent.cli("drain", check=True)
    assert (balancer.status("web/web-1"), balancer.status("api/web-1")) == ("maint", "maint")
    agent.cli("undrain", check=True)
    assert (balancer.status("web/web-1"), balancer.status("api/web-1")) == (state, "ready")


def test_maintenance_set_during_the_wait_stays(start_agent, balancer, hold):
    hold(balancer)
    agent = start_agent(config(balancer.socket))
    agent.cli("drain", "--no-wait", check=True)
    wait_for_detail(agent, "1 session left")
    balancer.command("set server web/web-1 state maint")
    agent.cli("undrain", check=True)
    assert balancer.status("web/web-1") == "maint"


def test_a_state_that_the_balancer_forgot_is_set_again(start_agent, balancer, hold):
    hold(balancer)
    agent = start_agent(config(balancer.socket))
    agent.cli("drain", "--no-wait", check=True)
    wait_for_detail(agent, "1 session left")
    balancer.command("set server web/web-1 state ready")
    until(lambda: balancer.status("web/web-1") == "drain")


def test_maintenance_waits_for_the_sessions_of_servers_that_track(start_agent, start_balancer, hold, webs):
    port, server = free_port(), f"server web-1 127.0.0.1:{webs['web-1'].port}"
    chain = f"""
        backend checked
            {server} check inter 1h
        backend between
            {server} track checked/web-1
        listen last
            bind 127.0.0.1:{port}
            {server} track between/web-1 on-marked-down shutdown-sessions
    """
    balancer = start_balancer("lb-1", chain)
    held = hold(balancer, port)
    agent = start_agent(config(balancer.socket, "web-1"))
    agent.cli("drain", "--no-wait", check=True)
    wait_for_detail(agent, "1 session left on last/web-1")
    assert [balancer.status(f"{name}/web-1") for name in ("web", "checked")] == ["maint", "drain"]
    webs["web-1"].release.set()
    assert held.getresponse().status == 200
    agent.wait_for_state("drained")
    agent.cli("undrain", check=True)
    assert balancer.status("last/web-1").startswith("up")


def test_a_disabled_backend_is_passed_over(lameduck, start_balancer, webs):
    balancer = start_balancer("lb-1", f"backend old\ndisabled\nserver web-1 127.0.0.1:{webs['web-1'].port}")
    assert run(lameduck, config(balancer.socket, "web-1")) == ("done", "in maintenance on 1 balancer")
    assert balancer.status("web/web-1") == "maint"


def test_cut_after_ends_a_session_that_never_would(lameduck, balancer, hold):
    held = hold(balancer)
    assert run(lameduck, config(balancer.socket, "web/web-1", ', cut_after = "1s"'))[0] == "done"
    assert not held.sock.recv(12).endswith(b"200")


def test_it_finds_this_machine_in_every_backend_and_can_repeat(lameduck, balancer):
    text = step(f'haproxy = {{ socket = "{balancer.socket}" }}')
    lameduck.run("run", "--dry-run", "-c", lameduck.config(text), check=True)
    assert balancer.status(f"web/{HOST}") == "ready"
    assert [run(lameduck, text)[0] for _ in range(2)] == ["done", "done"]
    assert [balancer.status(name) for name in (f"web/{HOST}", f"api/{HOST}", "web/web-1")] == [
        "maint",
        "maint",
        "ready",
    ]


def test_a_balancer_that_is_down_holds_up_no_other(start_agent, start_balancer):
    down, up = start_balancer("lb-1"), start_balancer("lb-2")
    down.process.stop()
    agent = start_agent(step(f'haproxy = {{ socket = ["{down.tcp_socket}", "{up.socket}"], server = "web-1" }}'))
    agent.cli("drain", "--no-wait", check=True)
    assert "check that it runs" in wait_for_detail(agent, f"cannot reach HAProxy at {down.tcp_socket}")["detail"]
    until(lambda: up.status("web/web-1") == "maint")
    down.start()
    agent.wait_for_state("drained")
    assert down.status("web/web-1") == "maint"


def test_a_wrong_name_lists_the_right_ones(lameduck, balancer):
    state, detail = run(lameduck, config(balancer.socket, "web/web1"))
    assert state == "failed"
    assert f'{balancer.socket} has no server "web/web1"; set `server` to one of: web/web-1' in detail


def test_a_socket_without_admin_level_fails_at_once(lameduck, balancer):
    state, detail = run(lameduck, config(balancer.operator_socket))
    assert state == "failed"
    assert str(balancer.operator_socket) in detail and "add `level admin`" in detail


def test_the_traffic_port_is_not_taken_for_an_empty_balancer(lameduck, balancer):
    state, detail = run(lameduck, config(f"127.0.0.1:{balancer.port}"))
    assert state == "failed"
    assert "set `socket` to a `stats socket`" in detail


def test_an_answer_that_is_cut_short_is_not_a_shorter_list(lameduck, balancer, cleanup):
    whole = balancer.command("show servers state")
    without_api = whole[: whole.rindex("\n", 0, whole.index(" api ")) + 1]

    class CutShort(socketserver.StreamRequestHandler):
        def handle(self):
            self.rfile.readline()
            self.wfile.write(without_api.encode())

    server = cleanup.enter_context(socketserver.TCPServer(("127.0.0.1", 0), CutShort))
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    cleanup.callback(server.shutdown)
    waits_with(lameduck, config(f"127.0.0.1:{server.server_address[1]}", "web-1"), "in the middle of an answer")


def test_a_name_cannot_carry_a_second_command(lameduck):
    done = lameduck.run("check", "-c", lameduck.config(config("admin.sock", "web/web-1; disable frontend web")))
    assert done.returncode == 2
    assert "write BACKEND/SERVER" in done.stderr


def test_a_server_that_was_made_ready_by_hand_is_drained_again(start_agent, start_balancer):
    stopped, balancer = start_balancer("lb-1"), start_balancer("lb-2")
    balancer.command("set server web/web-1 state drain")
    sockets = f'["{stopped.socket}", "{balancer.tcp_socket}"]'
    agent = start_agent(step(f'haproxy = {{ socket = {sockets}, server = "web/web-1" }}') + WITNESS)
    assert [drain_and_count(agent), drain_and_count(agent)] == [1, 1]
    stopped.process.stop()
    assert drain_and_count(agent) == 1

    # The balancer that is stopped does not excuse the other.
    balancer.command("set server web/web-1 state ready")
    agent.cli("drain", "--no-wait", check=True)
    until(lambda: balancer.status("web/web-1") == "maint")
    stopped.start()
    assert drain_and_count(agent) == 2
    agent.cli("undrain", check=True)
    assert [lb.status("web/web-1") for lb in (stopped, balancer)] == ["ready", "ready"]


def test_sessions_are_cut_before_a_machine_that_goes_regardless_runs_out_of_time(lameduck, balancer, hold):
    connection = hold(balancer)
    assert run(lameduck, config(balancer.socket, more=', cut_after = "5m"'), "--deadline", "8s")[0] == "done"
    with suppress(ConnectionError):
        assert connection.getresponse().status >= 500


def test_a_silent_balancer_does_not_cost_another_that_cut(lameduck, start_balancer, hold):
    silent, busy = start_balancer("lb-1"), start_balancer("lb-2")
    hold(busy)
    silent.process.signal(signal.SIGSTOP)
    sockets = f'["{silent.socket}", "{busy.socket}"]'
    text = f'[[step]]\nname = "it"\nhaproxy = {{ socket = {sockets}, server = "web/web-1", cut_after = "5m" }}'
    run(lameduck, text, "--deadline", "12s")
    silent.process.signal(signal.SIGCONT)
    assert busy.status("web/web-1") == "maint"


def test_one_balancers_refusal_does_not_end_the_wait_for_another(lameduck, start_balancer, hold, webs):
    refusing, busy = start_balancer("lb-1"), start_balancer("lb-2")
    hold(busy)
    text = step(f'haproxy = {{ socket = ["{refusing.operator_socket}", "{busy.socket}"], server = "web/web-1" }}')
    drain = lameduck.spawn("run", "--deadline", "2m", "-c", lameduck.config(text))
    drain.wait_for_log("1 session left")
    webs["web-1"].release.set()
    assert drain.wait() == 1 and "add `level admin`" in drain.stdout()


def test_one_socket_is_not_all_of_a_balancer_with_several_processes(lameduck, balancer, cleanup):
    """HAProxy 2.5 dropped `nbproc`, so a relay changes what a newer one says of itself. It cuts that off once."""
    to_cut = [b"show info\n"]

    class AsOneOfTwo(socketserver.StreamRequestHandler):
        def handle(self):
            command = self.rfile.readline()
            if command in to_cut:
                to_cut.clear()
                return
            with socket.socket(socket.AF_UNIX) as real:
                real.connect(str(balancer.socket))
                real.sendall(command)
                self.wfile.write(real.makefile("rb").read().replace(b"Nbproc: 1", b"Nbproc: 2"))

    relay = cleanup.enter_context(socketserver.ThreadingTCPServer(("127.0.0.1", 0), AsOneOfTwo))
    threading.Thread(target=relay.serve_forever, daemon=True).start()
    cleanup.callback(relay.shutdown)
    state, detail = run(lameduck, config(f"127.0.0.1:{relay.server_address[1]}"))
    assert state == "failed" and "has 2 processes, and `socket` reaches 1" in detail


def test_the_undo_reaches_a_socket_that_the_corrected_step_no_longer_names(start_agent, balancer):
    def config(sockets):
        return step(f'haproxy = {{ socket = [{sockets}], server = "web/web-1" }}', 'timeout = "2s"')

    agent = start_agent(config(f'"{balancer.socket}", "none.sock"'))
    assert agent.cli("drain").returncode == 1
    agent.reconfigure(config(f'"{balancer.tcp_socket}"'))
    agent.cli("drain", check=True)
    agent.cli("undrain", check=True)
    assert balancer.status("web/web-1") == "ready"


def test_an_agent_check_does_not_put_the_server_back(start_agent, start_balancer, cleanup, webs):
    asked = []

    class Ready(socketserver.BaseRequestHandler):
        def handle(self):
            asked.append(self.client_address)
            self.request.sendall(b"up ready 100%\n")

    checker = cleanup.enter_context(socketserver.TCPServer(("127.0.0.1", 0), Ready))
    threading.Thread(target=checker.serve_forever, daemon=True).start()
    cleanup.callback(checker.shutdown)
    options = f"agent-check agent-port {checker.server_address[1]} agent-inter 100ms"
    balancer = start_balancer("lb", f"backend app\n  server checked 127.0.0.1:{webs['web-1'].port} {options}\n")
    until(lambda: asked)

    agent = start_agent(step(f'haproxy = {{ socket = "{balancer.socket}", server = "app/checked" }}'))
    agent.cli("drain", check=True)
    time.sleep(1)
    assert balancer.status("app/checked") == "maint"
    asked.clear()
    agent.cli("undrain", check=True)
    until(lambda: asked and balancer.status("app/checked") == "ready")


def test_a_host_name_that_leads_to_two_balancers_fails(start_agent, cleanup, lameduck, tmp_path, webs):
    port = free_port()
    for host in ("127.0.0.2", "127.0.0.3"):
        more = f"global\n stats socket ipv4@{host}:{port} level admin\n"
        cleanup.enter_context(Haproxy(tmp_path / host, {"web-1": webs["web-1"].port}, more))
    hosts = lameduck.write("hosts", "127.0.0.2 lb.internal\n127.0.0.3 lb.internal\n127.0.0.4 lb.internal\n")
    inner = f'mount --bind {hosts} /etc/hosts && RESOLV_MULTI=on exec {binary.path()} "$@"'
    wrapper = lameduck.write("wrapper", f"#!/bin/sh\nexec unshare -rm sh -c '{inner}' - \"$@\"\n", 0o755)
    agent = start_agent(config(f"lb.internal:{port}"), program=wrapper)
    assert agent.cli("drain").returncode == 1
    assert "leads to 2 balancers" in agent.status()["run"]["steps"][0]["detail"]
