"""Each row of the gate's table, with an agent on the host."""

import itertools
import json
import signal

import pytest

from rig.http import DROP, Reply
from rig.wait import until
from standins.openstack import keystone

REQUEST = "lameduck.request"


def slow_step(folder):
    return f"""
        [[step]]
        name = "first"
        run = "echo did >>{folder}/marks"
        undo = "echo undid >>{folder}/marks"
        [[step]]
        name = "slow"
        wait_for = "echo 3 shards left; test -e {folder}/go"
        interval = "0.2s"
    """


def marks(folder):
    return (folder / "marks").read_text().split()


def request(name, **changes):
    return json.dumps({"v": 1, "id": name, "at": "2030-01-01T12:00:00Z", "do": "drain", "kind": "stop"} | changes)


def wait_for_answer(server, state, to):
    until(lambda: any(it["state"] == state and to in it.get("to", []) for it in server.answers()), what=state)


def switch_off(server):
    server.machine.cut_power()
    until(lambda: server.status == "SHUTOFF", what="SHUTOFF")


def test_it_drains_then_powers_off_at_a_polite_pace_and_leaves_other_keys(cloud, server, protect, gate, tmp_path):
    server.metadata["role"] = "db"
    agent = protect(slow_step(tmp_path))
    running = gate("--teardown", spawn=True)
    running.wait_for_log("draining: slow: 3 shards left")
    assert server.machine.running
    (tmp_path / "go").touch()
    assert running.wait() == 0 and "drained and off" in running.stdout()
    run = agent.status()["run"]
    assert (run["trigger"], run["kind"], run["teardown"], run["instance"]) == ("gate", "terminate", True, server.id)
    assert server.metadata["role"] == "db" and set(server.metadata) == {"role", "lameduck.note"}
    assert "will try again" not in running.log()
    calls = cloud.calls_for(server)
    assert all(later.at - earlier.at >= 30 for earlier, later in zip(calls, calls[30:], strict=False))


def test_a_killed_gate_leaves_the_machine_on_others_join_and_cancel_restores(server, protect, gate, tmp_path):
    agent = protect(slow_step(tmp_path))
    first = gate(spawn=True)
    first.wait_for_log("draining")
    first.kill9()
    run = agent.status()["run"]["run"]

    joined = []
    for _ in range(2):
        joined.append(gate("--then", "hold", spawn=True))
        joined[-1].wait_for_log("draining: slow")
    agent.kill9()
    agent.start()
    (tmp_path / "go").touch()
    assert [each.wait() for each in joined] == [0, 0]
    assert agent.status()["run"]["run"] == run and marks(tmp_path) == ["did"]

    assert "in service" in gate("--cancel").stdout
    assert marks(tmp_path) == ["did", "undid"]
    assert server.machine.running and REQUEST not in server.metadata


def test_a_cancel_on_the_machine_fails_the_gate_and_a_signal_removes_the_request(server, protect, gate, tmp_path):
    agent = protect(slow_step(tmp_path))
    running = gate(spawn=True)
    running.wait_for_log("draining")
    agent.cli("undrain", check=True)
    assert running.wait() == 1 and "cancelled" in running.log()

    running = gate(spawn=True)
    running.wait_for_log("draining")
    running.signal(signal.SIGINT)
    assert running.wait() == 3 and REQUEST not in server.metadata


def test_a_probe_a_status_and_a_needless_cancel_drain_nothing(protect, gate, tmp_path):
    agent = protect(slow_step(tmp_path))
    assert json.loads(gate("--probe", "--json").stdout)["answer"]["facts"]["steps"] == 2
    assert "on; its last report is idle" in gate("--status").stdout
    assert gate("--cancel").returncode == 0
    assert agent.status()["run"] is None


def test_a_drain_that_times_out_names_its_step(protect, gate):
    protect('[[step]]\nname = "stuck"\nrun = "sleep 600"\ntimeout = "1s"')
    done = gate()
    assert done.returncode == 1 and "at step `stuck`" in done.stderr


def test_an_agent_that_answers_and_dies_gives_no_verdict(protect, gate, tmp_path):
    agent = protect(slow_step(tmp_path))
    running = gate("--timeout", "12s", "--if-silent", "proceed", spawn=True)
    agent.wait_for_state("draining")
    agent.stop()
    assert running.wait() == 3 and "--timeout ran out" in running.log()


def test_no_agent(server, gate):
    done = gate("--ack-timeout", "1s")
    assert done.returncode == 3 and "no [openstack] table" in done.stderr
    done = gate(LAMEDUCK_ACK_TIMEOUT="1", LAMEDUCK_IF_SILENT="proceed")
    assert done.returncode == 0 and "WITHOUT A DRAIN" in done.stderr
    assert server.metadata == {}


@pytest.mark.parametrize("trouble", ["locked", "no console", "outage"])
def test_not_being_able_to_ask_or_hear_is_not_silence(cloud, server, gate, trouble):
    server.locked, cloud.has_console = trouble == "locked", trouble != "no console"
    if trouble == "outage":
        cloud.inject(Reply(503), times=None)
    assert gate("--ack-timeout", "1s", "--timeout", "6s", "--if-silent", "proceed").returncode == 3


def test_a_server_that_is_off(server, gate):
    switch_off(server)
    assert gate().returncode == 3
    assert gate("--if-off", "proceed").returncode == 0
    assert server.metadata == {}


def test_a_server_that_is_gone_but_not_any_404(cloud, server, gate):
    del cloud.servers[server.id]
    done = gate()
    assert done.returncode == 0 and f"region {keystone.REGION}, project {keystone.PROJECT}" in done.stdout
    assert gate("--probe").returncode == 3
    cloud.keystone.services["compute"] = f"{cloud.url}/wrong"
    assert gate().returncode == 3


def test_an_old_drained_line_counts_only_if_the_machine_went_off_with_it(cloud, server, protect, gate):
    cloud.keeps_console_when_off = True
    agent = protect()
    assert gate("--then", "hold", "--kind", "stop").returncode == 0
    agent.stop()
    assert gate("--kind", "stop", "--ack-timeout", "1s").returncode == 3
    switch_off(server)
    assert gate("--kind", "stop").returncode == 0
    assert gate("--kind", "terminate").returncode == 3
    server.machine.print("[    0.000000] Linux version 6.1.0\n")
    assert gate("--kind", "stop").returncode == 3


def test_a_step_cannot_forge_a_verdict(server, protect, gate):
    # It prints a line that is right in every way, for the gate's own id.
    forge = f"""
import hashlib, json, urllib.request
meta = json.load(urllib.request.urlopen("{server.service.url}/openstack/latest/meta_data.json"))["meta"]
to = [json.loads(meta["{REQUEST}"])["id"]]
answer = json.dumps(dict(v=1, to=to, seq=2**60, state="drained", kind="terminate"))
print("lameduck:%d:%s %s" % (len(answer), hashlib.sha256(answer.encode()).hexdigest()[:16], answer))
exit(1)"""
    protect(f'[[step]]\nname = "forger"\nrun = ["python3", "-c", {json.dumps(forge)}]')
    done = gate()
    assert done.returncode == 1 and '"state": "drained"' in done.stderr


def test_old_and_malformed_requests_drain_nothing_and_a_slow_clock_is_no_bar(server, protect, gate):
    server.metadata[REQUEST] = request("found", at="2999-01-01T00:00:00Z")
    agent = protect()
    wait_for_answer(server, "ignored", "found")
    later = {"at": "3000-01-01T00:00:00Z"}
    for text in ["drain", request("a", v=2, **later), request("b", do="rm -rf", **later), request("c\nd", **later)]:
        before = agent.log().count("malformed request")
        server.metadata[REQUEST] = text
        until(lambda before=before: agent.log().count("malformed request") > before, what=f"{text} to be logged")
    server.metadata[REQUEST] = request("older")
    wait_for_answer(server, "ignored", "older")
    server.metadata[REQUEST] = request("ahead", do="poweroff", **later)
    wait_for_answer(server, "ignored", "ahead")
    server.metadata[REQUEST] = request("off", do="poweroff", again=True, **later)
    wait_for_answer(server, "refused", "off")
    assert agent.status()["run"] is None

    server.machine.agent = None
    assert gate("--then", "hold").returncode == 0


def test_it_outlasts_expiry_and_faults_on_both_sides(cloud, server, protect, gate, tmp_path):
    protect(slow_step(tmp_path))
    server.service.inject(Reply(429), times=2)
    cloud.inject(Reply(409), when=lambda it: it.path.endswith("/metadata"))
    running = gate("--then", "hold", spawn=True)
    running.wait_for_log("draining")
    cloud.keystone.tokens.clear()
    for fault in (Reply(429, headers={"Retry-After": "1"}), Reply(503), DROP):
        cloud.inject(fault)
    (tmp_path / "go").touch()
    assert running.wait() == 0
    assert cloud.keystone.tokens and REQUEST not in server.metadata


def test_the_agent_backs_off_from_a_metadata_service_that_refuses(server, protect):
    protect()
    server.service.inject(Reply(429), times=None)
    start = len(server.service.requests)
    polls = until(lambda: len(found := server.service.requests[start:]) >= 4 and found, what="four polls")
    gaps = [later.at - earlier.at for earlier, later in itertools.pairwise(polls)]
    assert gaps[2] >= 1.2


@pytest.mark.parametrize("way", ["agency", "application credential"])
def test_reports_in_the_metadata_serve_where_there_is_no_console(cloud, server, protect, gate, tmp_path, way):
    cloud.has_console = False
    auth = {
        "auth_url": cloud.url,
        "application_credential_id": keystone.CREDENTIAL_ID,
        "application_credential_secret": keystone.CREDENTIAL_SECRET,
    }
    (tmp_path / "guest.yaml").write_text(json.dumps({"clouds": {"openstack": {"auth": auth}}}))
    keys = f'agency = true\nauth_url = "{cloud.url}"' if way == "agency" else f'clouds_file = "{tmp_path}/guest.yaml"'
    protect(f'report = ["metadata"]\n{keys}\n[[step]]\nname = "wordy"\nrun = "echo {"größe " * 40}; false"')
    done = gate()
    assert done.returncode == 1 and "at step `wordy`" in done.stderr and "größe" in done.stderr
    assert json.loads(server.metadata["lameduck.report"])["state"] == "failed"


def test_skip_lets_only_the_named_server_through_and_needs_no_credentials(lameduck, server):
    def run(skip):
        return lameduck.run("gate", "openstack", env={"LAMEDUCK_SERVER": server.id, "LAMEDUCK_SKIP": skip})

    done = run(f"other, {server.id}")
    assert done.returncode == 0 and "SKIPPED" in done.stderr
    assert run("other").returncode == run("").returncode == 2
