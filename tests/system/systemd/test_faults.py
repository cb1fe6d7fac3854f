"""A shutdown is held, and let go, whatever else goes wrong."""

import json

import pytest

from rig.http import HANG
from rig.process import free_port
from rig.wait import until

MARK = """
[[step]]
name = "mark"
run = "echo mark $LAMEDUCK_TRIGGER >/dev/ttyS1"
undo = "echo unmark >/dev/ttyS1"
"""

# The second step kills whatever runs it, once.
CRASH = """
[[step]]
name = "one"
run = "echo one >/dev/ttyS1"

[[step]]
name = "two"
run = '''
echo two >/dev/ttyS1
if mkdir /run/crashed; then kill -9 $(systemctl show -P MainPID lameduck); sleep 600; fi
sleep 2
'''

[[step]]
name = "three"
run = "echo three $(systemctl is-system-running) >/dev/ttyS1"
"""


def locks(guest):
    return guest.run("systemd-inhibit --list", check=False).stdout.count("Drain before shutdown")


def test_a_step_of_40_seconds_outlasts_the_limit_of_unattended_upgrades(guest, wait_for_protection):
    drop_in = "/usr/lib/systemd/logind.conf.d/unattended-upgrades-logind-maxdelay.conf"
    guest.write(drop_in, "[Login]\nInhibitDelayMaxSec=30\n")
    guest.run("systemctl kill -s HUP systemd-logind")
    step = '[[step]]\nname = "long"\nrun = "sleep 40; echo done $(systemctl is-system-running) >/dev/ttyS1"\n'
    guest.install_lameduck(f'timeout = "10s"\n{step}')
    wait_for_protection(guest, logind_limit_seconds=40)
    guest.write("/etc/lameduck/config.toml", f'timeout = "10m"\n{step}')
    guest.run("systemctl reload lameduck")
    wait_for_protection(guest, logind_limit_seconds=630)

    guest.press_power_button()
    guest.wait_off(timeout=180)
    assert guest.evidence.texts() == ["done running"]


@pytest.mark.parametrize(
    ("ask", "phase"), [("systemctl poweroff", "running"), ("systemctl start poweroff.target", "stopping")]
)
def test_a_killed_agent_is_resumed_and_the_machine_waits(guest, add_service, ask, phase):
    add_service(guest, "app")
    guest.install_lameduck(CRASH)
    guest.spawn(ask)
    guest.wait_off()
    assert guest.evidence.texts() == ["one", "two", "two", f"three {phase}", "app stopped"]


def test_managing_the_units_drains_nothing_and_the_guard_stands_in_for_a_stopped_agent(guest, wait_for_protection):
    guest.install_lameduck(MARK)
    assert "protected: lock held" in guest.run("systemctl show -P StatusText lameduck").stdout
    for verb in ("restart", "reload", "stop", "start"):
        guest.run(f"systemctl {verb} lameduck-guard && systemctl {verb} lameduck")
        assert locks(guest) == (0 if verb == "stop" else 1)

    guest.run("systemctl stop lameduck-guard")
    assert "lameduck-guard.service is inactive" in wait_for_protection(guest, lock=True, guard=False)["detail"]
    agent = guest.run("systemctl show -P MainPID lameduck").stdout
    assert "updated" not in guest.run("lameduck install").stdout
    assert guest.run("systemctl show -P MainPID lameduck").stdout == agent
    wait_for_protection(guest, lock=True, guard=True)

    guest.run("printf upgraded >>/root/lameduck && /root/lameduck install")
    assert guest.run("systemctl show -P MainPID lameduck").stdout != agent
    assert locks(guest) == 1

    guest.write("/etc/lameduck/conf.d/bad.toml", "timeot = 5\n")
    assert guest.run("systemctl reload lameduck", check=False).returncode != 0
    guest.run("rm /etc/lameduck/conf.d/bad.toml")

    # Only logind's own word starts a drain.
    name = guest.run("busctl list --unique | awk '$3 == \"lameduck\" {print $1}'").stdout.split()
    assert name
    for each in name:
        signal = "/org/freedesktop/login1 org.freedesktop.login1.Manager.PrepareForShutdown boolean:true"
        guest.run(f"dbus-send --system --type=signal --dest={each} {signal}")
    assert json.loads(guest.run("lameduck status --json").stdout)["run"] is None

    guest.run("systemctl stop lameduck")
    assert guest.evidence.texts() == []
    guest.press_power_button()
    guest.wait_off()
    assert guest.evidence.texts() == ["mark guard"]


def test_the_lock_comes_back_after_restarts_and_a_failed_shutdown(guest, wait_for_protection):
    guest.install_lameduck(MARK)
    for restart in ("restart systemd-logind", "daemon-reexec", "restart dbus"):
        guest.run(f"systemctl {restart}")
        until(lambda: locks(guest) == 1, what=f"the lock after {restart}", interval=0.5)
        wait_for_protection(guest, lock=True, guard=True)

    # The shutdown is accepted, and fails when its delay ends.
    refusal = "/run/systemd/system/poweroff.target.d/refuse.conf"
    guest.write(refusal, "[Unit]\nRefuseManualStart=yes\n")
    guest.run("systemctl daemon-reload")
    guest.press_power_button()
    guest.evidence.wait_for("unmark")
    until(lambda: locks(guest) == 1, what="the lock after the failed shutdown", interval=0.5)

    guest.run(f"rm {refusal} && systemctl daemon-reload")
    guest.press_power_button()
    guest.wait_off()
    assert guest.evidence.texts() == ["mark logind", "unmark", "mark logind"]


def test_the_guard_does_not_wait_for_what_a_step_leaves_behind(guest):
    leftover = "(trap '' TERM; sleep 600) >/dev/null 2>&1 & sleep 0.5; echo left >/dev/ttyS1"
    guest.install_lameduck(f'[[step]]\nname = "leave"\nrun = "{leftover}"\n')
    guest.run("systemctl stop lameduck")
    guest.press_power_button()
    guest.wait_off()
    assert guest.evidence.texts() == ["left"]


def test_with_no_logind_and_no_bus_the_guard_protects_and_status_says_so(guest, wait_for_protection):
    guest.install_lameduck(MARK)
    guest.run("systemctl mask --now systemd-logind")
    assert "logind is not running" in wait_for_protection(guest, lock=False, guard=True)["detail"]
    assert "the guard alone holds a shutdown" in guest.run("lameduck status").stdout

    guest.run("systemctl mask --now dbus.socket dbus.service && systemctl restart lameduck")
    guest.run("systemctl stop lameduck-guard")
    assert "no shutdown is held" in wait_for_protection(guest, lock=False, guard=False)["detail"]
    guest.run("systemctl start lameduck-guard")
    assert "cannot reach the system bus" in wait_for_protection(guest, lock=False, guard=True)["detail"]

    guest.spawn("systemctl poweroff")
    guest.wait_off()
    assert guest.evidence.texts() == ["mark guard"]


def test_receivers_that_hang_or_are_down_do_not_hold_the_machine(guest, receiver):
    receiver.inject(HANG, times=None)
    callbacks = [f'[[callback]]\nurl = "http://{guest.forward(port)}/"\n' for port in (receiver.port, free_port())]
    guest.install_lameduck(f'timeout = "2m"\n{MARK}{"".join(callbacks)}')
    guest.press_power_button()
    guest.wait_off(timeout=120)
    assert guest.evidence.texts() == ["mark logind"]
    assert receiver.requests
