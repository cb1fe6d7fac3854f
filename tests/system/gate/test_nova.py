"""The states of a server, in the ways that Nova and OTC show them."""

import signal
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from rig import binary
from rig.http import Reply
from rig.wait import until


def test_a_shelved_server_is_off_though_its_console_is_refused(server, gate):
    server.forced_status = "SHELVED_OFFLOADED"
    done = gate("--if-off", "proceed")
    assert done.returncode == 0 and "WITHOUT A DRAIN" in done.stderr


def test_otcs_own_word_for_a_missing_server(cloud, server, gate):
    missing = Reply.json({"error": {"code": "Ecs.0114", "message": "The ECS does not exist."}}, 404)
    cloud.inject(missing, times=None, when=lambda request: server.id in request.path)
    assert gate().returncode == 0


def test_without_a_console_a_stopped_server_passes_only_if_it_drained_since_it_last_started(
    cloud, server, protect, gate
):
    cloud.has_console = False
    agent = protect(f'report = ["metadata"]\nagency = true\nauth_url = "{cloud.url}"')
    agent.cli("drain", "--kind", "terminate", check=True)
    until(lambda: '"drained"' in server.metadata.get("lameduck.report", ""))
    agent.stop()
    server.machine.cut_power()
    until(lambda: server.status == "SHUTOFF")
    later = datetime.now(UTC) + timedelta(seconds=5)
    server.actions.append(("stop", later))
    assert gate().returncode == 0
    server.actions += [("start", later), ("stop", later)]
    assert gate().returncode == 3


@pytest.mark.parametrize("status", ["PAUSED", "ERROR", "BUILD"])
def test_a_server_that_cannot_answer_is_not_blamed_on_its_agent(server, gate, status):
    server.forced_status = status
    done = gate("--ack-timeout", "1s", "--timeout", "10s")
    last_line = done.stderr.splitlines()[-1]
    assert done.returncode == 3 and f"status is {status}" in last_line and "not installed" not in last_line


@pytest.mark.parametrize("flavor", ["physical.o2.medium", "ironic-gold"])
def test_bare_metal_is_drained_and_left_on(cloud, server, protect, gate, flavor):
    server.flavor = flavor
    cloud.extra_specs["ironic-gold"] = {"resources:CUSTOM_GOLD": "1", "resources:VCPU": "0"}
    agent = protect()
    done = gate()
    assert done.returncode == 0 and "bare metal" in done.stdout
    assert agent.status()["run"]["state"] == "drained" and server.machine.running


@pytest.mark.parametrize("refusal", [Reply.json({"error": {"code": "Ecs.0321"}}, 400), Reply(401)], ids=["otc", "rule"])
def test_a_refused_console_falls_back_to_the_metadata(cloud, server, protect, gate, refusal):
    cloud.inject(refusal, times=None, when=lambda request: b"os-getConsoleOutput" in request.body)
    protect(f'report = ["metadata"]\nagency = true\nauth_url = "{cloud.url}"')
    assert gate("--then", "hold").returncode == 0


def test_a_post_that_another_writer_undoes_is_repeated_before_the_agent_counts_as_silent(cloud, server, protect, gate):
    cloud.inject(Reply.json({"metadata": {}}), when=lambda request: request.path.endswith("/metadata"))
    protect()
    done = gate("--then", "hold", "--ack-timeout", "20s", "--if-silent", "proceed")
    assert done.returncode == 0 and "drained after" in done.stdout


LINK_LOCAL = """
import http.server, socket, subprocess, sys, threading
subprocess.run("ip link set lo up && ip address add fe80::1/64 dev lo nodad", shell=True, check=True)
asked = threading.Event()
class Server(http.server.HTTPServer):
    address_family = socket.AF_INET6
    def server_bind(self):
        self.socket.bind(("fe80::1", 80, 0, socket.if_nametoindex("lo")))
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        print(self.headers["Host"], self.path)
        asked.set()
threading.Thread(target=Server(None, Handler).serve_forever, daemon=True).start()
agent = subprocess.Popen(sys.argv[1:])
asked.wait(60)
agent.kill()
"""


def test_a_link_local_metadata_service_is_reached_through_its_zone(lameduck):
    console = lameduck.write("console", "")
    config = lameduck.config(f'[openstack]\nmetadata_url = "http://[fe80::1%25lo]"\nconsole = "{console}"')
    agent = [binary.path(), "agent", "--config", config]
    argv = ["unshare", "--map-root-user", "--net", sys.executable, "-c", LINK_LOCAL, *agent]
    done = subprocess.run(argv, env=lameduck.env, capture_output=True, text=True, timeout=120)
    assert "[fe80::1] /openstack/latest/meta_data.json" in done.stdout, done.stderr


def test_a_drained_from_before_a_boot_passes_no_gate_that_has_yet_to_read_it(cloud, server, protect, gate):
    agent = protect()
    cloud.inject(Reply(503), times=None, when=lambda request: b"os-getConsoleOutput" in request.body)
    waiting = gate("--then", "hold", "--ack-timeout", "10s", spawn=True)
    until(lambda: '"drained"' in server.machine.console())
    agent.kill9()
    server.machine.print("[    0.000000] Linux version 6.1.0\n")
    cloud.heal()
    assert waiting.wait() == 3


def test_a_boot_of_more_lines_than_one_read_voids_the_pass(server, protect, gate):
    server.machine.stops_slowly, server.password = True, "c2VjcmV0"
    agent, waiting = protect(), gate(spawn=True)
    until(lambda: server.machine.began_to_stop)
    agent.kill9()
    server.machine.print("[    0.000000] Linux version 6.1.0\n" + "[    0.5] pci 0000:00:01.0: reg\n" * 600)
    until(lambda: "poweroff" not in server.metadata["lameduck.request"])
    server.machine.cut_power()
    assert waiting.wait() == 3


def test_a_later_gate_finds_a_long_boot_and_erases_the_note(server, protect, gate):
    server.machine.stops_slowly = True
    agent, first = protect(), gate(spawn=True)
    until(lambda: server.machine.began_to_stop)
    first.signal(signal.SIGINT)
    first.wait()
    agent.kill9()
    server.machine.print("[    0.000000] Linux version 6.1.0\n" + "[    0.5] pci 0000:00:01.0: reg\n" * 600)
    second = gate(spawn=True)
    until(lambda: not server.password)
    server.machine.cut_power()
    assert second.wait() == 3


def test_a_receipt_from_a_later_boot_voids_the_gates_own_drained(cloud, server, protect, gate):
    server.machine.stops_slowly = True
    # A drain this long leaves no receipt of its own.
    steps = '[[step]]\nname = "slow"\nsleep = "11s"'
    agent, waiting = protect(steps), gate(spawn=True)
    until(lambda: server.machine.began_to_stop)
    cloud.inject(Reply(503), times=None)
    agent.kill9()
    protect(steps)
    until(lambda: server.password)
    server.machine.cut_power()
    until(lambda: server.status == "SHUTOFF")
    cloud.heal()
    assert waiting.wait() == 3
