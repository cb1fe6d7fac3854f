"""Gates that are killed and run again, on a Nova that does not show the console of a guest that is off."""

import math
import signal
import time

import pytest

from rig.http import Reply
from rig.wait import until
from standins.openstack import Times

NOTE = "lameduck.note"
WAIVERS = ["--ack-timeout", "0.1s", "--if-silent", "proceed", "--if-off", "proceed"]


def wait_for_polls(server):
    """Waits until the agent has seen the metadata as it is now."""
    polls = len(server.service.requests)
    until(lambda: len(server.service.requests) > polls + 4, what="the agent to poll")


@pytest.mark.parametrize("has_receipts", [True, False], ids=["by offer", "by request"])
def test_a_second_gate_joins_the_power_off_and_a_third_passes_until_the_server_starts(
    cloud, server, protect, gate, has_receipts
):
    cloud.shows_passwords = has_receipts
    server.machine.stops_slowly = True
    agent = protect()
    first = gate(spawn=True)
    until(lambda: server.machine.began_to_stop, what="the power-off to begin")
    first.signal(signal.SIGINT)
    assert first.wait() == 3 and "LAMEDUCK_" not in first.log()
    agent.stop()
    server.machine.print("[ ***  ] A stop job is running\n" * 500)

    second = gate(*WAIVERS, spawn=True)
    second.wait_for_log("waiting for the machine to stop its services")
    calls = len(cloud.calls_for(server))
    until(lambda: len(cloud.calls_for(server)) > calls + 5 or not second.running, what="the gate to wait")
    assert second.running
    server.times = Times(notice_off=math.inf)
    server.machine.cut_power()
    assert second.wait() == 0 and "drained and off" in second.stdout()
    assert "will try again" not in second.log() and "WARNING" not in second.log()

    server.times = Times()
    until(lambda: server.status == "SHUTOFF", what="SHUTOFF")
    assert gate().returncode == 0
    assert "off; its last report, for `terminate`, is drained" in gate("--status").stdout
    server.start()
    server.machine.cut_power()
    until(lambda: server.status == "SHUTOFF", what="SHUTOFF")
    assert gate().returncode == 3


def test_a_gate_that_is_killed_before_any_answer_is_followed_by_one_that_reads_the_receipt(server, protect, gate):
    agent = protect()
    server.times = Times(cache=math.inf)
    first = gate(spawn=True)
    until(lambda: "lameduck.request" in server.metadata, what="the request")
    first.kill9()
    server.times = Times()
    until(lambda: server.status == "SHUTOFF", what="SHUTOFF")
    assert '"do":"poweroff"' not in agent.log()
    assert gate().returncode == 0


def test_a_stored_password_is_left_alone(server, protect, gate):
    server.password = "c2VjcmV0"
    agent = protect()
    assert gate().returncode == 0
    assert '"do":"poweroff"' in agent.log() and server.password == "c2VjcmV0"


def test_after_ctrl_c_a_drain_that_ends_leaves_the_machine_on(server, protect, gate, tmp_path):
    agent = protect(f'[[step]]\nname = "slow"\nwait_for = "test -e {tmp_path}/go"\ninterval = "0.2s"')
    running = gate(spawn=True)
    agent.wait_for_state("draining")
    running.signal(signal.SIGINT)
    assert running.wait() == 3
    wait_for_polls(server)
    (tmp_path / "go").touch()
    agent.wait_for_state("drained")
    wait_for_polls(server)
    assert server.machine.running and server.password == ""


@pytest.mark.parametrize("by", ["gate", "undrain", "failure"])
def test_a_cancel_or_a_failure_voids_the_note_of_a_gate_whose_power_off_never_arrived(
    server, protect, gate, tmp_path, by
):
    slow = f'[[step]]\nname = "slow"\nwait_for = "test -e {tmp_path}/go"\ninterval = "0.2s"\n'
    agent = protect(slow + f'[[step]]\nname = "again"\nmax_age = "0s"\nrun = "test ! -e {tmp_path}/broken"')
    server.password = "in use, so that no offer is made"
    running = gate(spawn=True)
    agent.wait_for_state("draining")
    server.times = Times(cache=math.inf)
    (tmp_path / "go").touch()
    until(lambda: '"drained"' in server.metadata.get(NOTE, ""), what="the note")
    running.signal(signal.SIGINT)
    assert running.wait() == 3
    server.password, server.times = "", Times()
    wait_for_polls(server)

    if by == "gate":
        assert gate("--cancel").returncode == 0
        assert NOTE not in server.metadata
    else:
        (tmp_path / "broken").touch()
        assert agent.cli("undrain" if by == "undrain" else "drain").returncode == (by == "failure")
        wait_for_polls(server)
    server.machine.cut_power()
    until(lambda: server.status == "SHUTOFF", what="SHUTOFF")
    assert gate().returncode == 3


def test_ctrl_c_takes_back_a_post_that_lands_after_it(cloud, server, gate):
    server.times = Times(metadata_write=1)
    waiting = gate(spawn=True)
    cloud.wait_for_request(lambda request: request.method == "POST" and request.path.endswith("/metadata"))
    waiting.signal(signal.SIGINT)
    assert waiting.wait() == 3
    time.sleep(1)
    assert "lameduck.request" not in server.metadata


@pytest.mark.parametrize("hides_starts", [False, True])
def test_a_report_from_an_earlier_start_does_not_pass_a_machine_that_is_seen_stopping(
    cloud, server, protect, gate, hides_starts
):
    cloud.has_console = False
    agent = protect(f'report = ["metadata"]\nagency = true\nauth_url = "{cloud.url}"')
    assert gate("--then", "hold").returncode == 0
    agent.kill9()
    server.machine.cut_power()
    until(lambda: server.status == "SHUTOFF")
    time.sleep(1.5)
    server.start()
    if hides_starts:
        refusal = Reply.json({"forbidden": {"code": 403, "message": "Policy doesn't allow"}}, 403)
        cloud.inject(refusal, times=None, when=lambda request: request.path.endswith("os-instance-actions"))
    server.machine.press_power_button, server.times = lambda: None, Times(cut=6)
    server.stop()
    assert gate().returncode == 3


def test_a_short_drain_counts_that_follows_a_reboot_during_the_wait(server, protect, gate):
    waiting = gate(spawn=True)
    until(lambda: "lameduck.request" in server.metadata)
    server.record_action("reboot")
    protect()
    assert waiting.wait(90) == 0


def test_a_receipt_refutes_the_drained_of_a_gate_that_began_during_a_boot(cloud, server, protect, gate):
    server.machine.stops_slowly = True
    banner, steps = "[    0.000000] Linux version 6.1.0\n", '[[step]]\nname = "too long for an offer"\nsleep = "11s"'
    server.machine.print(banner)
    waiting = gate(spawn=True)
    cloud.wait_for_request(lambda request: b"os-getConsoleOutput" in request.body)
    agent = protect(steps)
    until(lambda: server.machine.began_to_stop, 60)
    cloud.inject(Reply(503), times=None)
    agent.kill9()
    server.machine.print(banner)
    protect(steps)
    until(lambda: server.password)
    server.machine.cut_power()
    until(lambda: server.status == "SHUTOFF")
    cloud.heal()
    assert waiting.wait() == 3


def undrain_behind_a_paused_gate(server, agent, gate):
    """Returns the gate, which has asked for the power-off. The password field is in use, so there is no receipt."""
    server.machine.stops_slowly, server.password = True, "c2VjcmV0"
    waiting = gate(spawn=True)
    until(lambda: server.machine.began_to_stop)
    waiting.signal(signal.SIGSTOP)
    until(lambda: agent.cli("undrain").returncode == 0)
    return waiting


def test_a_missing_console_does_not_hide_an_undrain_that_the_metadata_shows(cloud, server, protect, gate):
    agent = protect(reporting_in_metadata(cloud))
    waiting = undrain_behind_a_paused_gate(server, agent, gate)
    until(lambda: '"restored"' in server.metadata["lameduck.report"])
    agent.kill9()
    server.times = Times(notice_off=15)
    server.machine.cut_power()
    waiting.signal(signal.SIGCONT)
    assert waiting.wait() == 3


@pytest.mark.parametrize("how", ["as a second gate", "after a record that could not be read"])
def test_a_new_receipt_refutes_whatever_a_gate_has_read(cloud, server, protect, gate, how):
    server.machine.stops_slowly = True
    agent = protect('[[step]]\nname = "too long for an offer"\nsleep = "11s"')
    if how != "as a second gate":
        cloud.inject(Reply(503), times=None, when=lambda request: "os-server-password" in request.path)
    waiting = gate(spawn=True)
    until(lambda: server.machine.began_to_stop, 60)
    if how == "as a second gate":
        waiting.signal(signal.SIGINT)
        waiting.wait()
        server.metadata_api_is_down, calls = True, len(cloud.requests)
        waiting = gate(spawn=True)
        until(lambda: sum(b"os-getConsoleOutput" in request.body for request in cloud.requests[calls:]) > 1)
    cloud.inject(Reply(503), times=None)
    until(lambda: agent.cli("undrain").returncode == 0)
    server.metadata.pop("lameduck.request", None)
    server.metadata_api_is_down = False
    until(lambda: server.password, 40)
    agent.kill9()
    server.machine.cut_power()
    until(lambda: server.status == "SHUTOFF")
    cloud.heal()
    assert waiting.wait() == 3


def test_a_record_that_can_never_be_read_does_not_block_a_pass(cloud, protect, gate):
    protect('[[step]]\nname = "work"\nrun = "true"')
    cloud.inject(Reply(500), times=None, when=lambda request: "os-server-password" in request.path)
    assert gate().returncode == 0


def reporting_in_metadata(cloud, action='run = "true"'):
    return f'report = ["metadata"]\nagency = true\nauth_url = "{cloud.url}"\n[[step]]\nname = "work"\n{action}'


@pytest.mark.parametrize("notice_off", [0, 8])
def test_a_receipt_refutes_a_drained_that_an_outage_has_left_in_the_metadata(cloud, server, protect, gate, notice_off):
    server.machine.stops_slowly = True
    agent, first = protect(reporting_in_metadata(cloud, 'sleep = "11s"')), gate(spawn=True)
    until(lambda: server.machine.began_to_stop and '"drained"' in server.metadata["lameduck.report"], 60)
    first.signal(signal.SIGINT)
    first.wait()
    cloud.inject(Reply(503), times=None)
    until(lambda: agent.cli("undrain").returncode == 0)
    until(lambda: server.password, 40)
    agent.kill9()
    server.times = Times(notice_off=notice_off)
    server.machine.cut_power()
    until(lambda: notice_off or server.status == "SHUTOFF")
    cloud.heal()
    assert [gate().returncode for _ in range(2)] == [3, 3]


def test_a_later_report_that_cannot_be_dated_voids_the_gates_own_drained(cloud, server, protect, gate):
    server.machine.stops_slowly, server.password = True, "c2VjcmV0"
    cloud.inject(Reply(403), times=None, when=lambda request: request.path.endswith("os-instance-actions"))
    agent, waiting = protect(reporting_in_metadata(cloud)), gate(spawn=True)
    until(lambda: server.machine.began_to_stop)
    waiting.signal(signal.SIGSTOP)
    agent.kill9()
    agent.start_after_boot()
    until(lambda: '"idle"' in server.metadata["lameduck.report"], 90)
    agent.kill9()
    server.machine.cut_power()
    until(lambda: server.status == "SHUTOFF")
    waiting.signal(signal.SIGCONT)
    assert waiting.wait() == 3


def test_a_drained_that_is_stuck_in_the_metadata_does_not_outrank_the_console(cloud, server, protect, gate, tmp_path):
    agent = protect(reporting_in_metadata(cloud, f'wait_for = "test ! -e {tmp_path}/busy"'))
    assert gate("--then", "hold").returncode == 0
    until(lambda: '"drained"' in server.metadata["lameduck.report"])
    cloud.inject(Reply(503), times=None, when=lambda request: b"lameduck.report" in request.body)
    assert gate("--cancel").returncode == 0
    (tmp_path / "busy").touch()
    waiting = gate(spawn=True)
    waiting.wait_for_log("draining")
    agent.kill9()
    server.machine.cut_power()
    assert (waiting.wait(), gate().returncode) == (3, 3)


def test_a_probes_reply_in_the_metadata_does_not_hide_an_undrain(cloud, server, protect, gate):
    agent = protect(reporting_in_metadata(cloud))
    waiting = undrain_behind_a_paused_gate(server, agent, gate)
    assert gate("--probe").returncode == 0
    until(lambda: '"ready"' in server.metadata["lameduck.report"])
    agent.kill9()
    server.times = Times(notice_off=8)
    server.machine.cut_power()
    waiting.signal(signal.SIGCONT)
    assert waiting.wait() == 3


def test_a_stuck_drained_is_removed_when_the_console_shows_a_lesser_drain(cloud, server, protect, gate):
    agent = protect(reporting_in_metadata(cloud))
    assert gate("--then", "hold").returncode == 0
    until(lambda: '"drained"' in server.metadata["lameduck.report"])
    cloud.inject(Reply(503), times=None, when=lambda request: b"lameduck.report" in request.body)
    agent.cli("undrain", check=True)
    agent.cli("drain", "--kind", "stop", check=True)
    until(lambda: server.answers()[-1].get("kind") == "stop" and server.answers()[-1]["state"] == "drained")
    agent.kill9()
    calls, waiting = len(cloud.requests), gate(spawn=True)
    until(lambda: sum(b"os-getConsoleOutput" in request.body for request in cloud.requests[calls:]) > 1)
    server.machine.cut_power()
    assert (waiting.wait(), gate().returncode) == (3, 3)


def test_one_of_two_later_verdicts_in_the_metadata_voids_the_gates_own_drained(cloud, server, protect, gate, tmp_path):
    last = f'[[step]]\nname = "last"\nwhen = ["terminate"]\nrun = "test ! -e {tmp_path}/broken"'
    agent = protect(f"{reporting_in_metadata(cloud)}\n{last}")
    waiting = undrain_behind_a_paused_gate(server, agent, gate)
    (tmp_path / "broken").touch()
    assert [gate("--kind", kind, "--then", "hold").returncode for kind in ("stop", "terminate")] == [0, 1]
    until(lambda: all(part in server.metadata["lameduck.report"] for part in ('"failed"', '"of":2')))
    agent.kill9()
    server.times = Times(notice_off=8)
    server.machine.cut_power()
    waiting.signal(signal.SIGCONT)
    assert waiting.wait() == 3


def test_the_report_of_an_agent_that_has_lost_its_run_voids_the_gates_own_drained(cloud, server, protect, gate):
    server.machine.stops_slowly, server.password = True, "c2VjcmV0"
    agent, waiting = protect(reporting_in_metadata(cloud)), gate("--kind", "stop", spawn=True)
    until(lambda: server.machine.began_to_stop)
    waiting.signal(signal.SIGSTOP)
    agent.kill9()
    (agent.lameduck.state_dir / "run.jsonl").unlink()
    agent.start_after_boot()
    until(lambda: '"idle"' in server.metadata["lameduck.report"], 40)
    agent.kill9()
    server.times = Times(notice_off=8)
    server.machine.cut_power()
    waiting.signal(signal.SIGCONT)
    assert waiting.wait() == 3
