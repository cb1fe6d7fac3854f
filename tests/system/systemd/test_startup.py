"""A shutdown that meets an agent which is starting, cannot start, or has a bad config."""

import json

import pytest

from rig.wait import until

MARK = """
[[step]]
name = "mark"
run = "echo mark $LAMEDUCK_TRIGGER >/dev/ttyS1"
undo = "echo unmark >/dev/ttyS1"
"""
LONG = '[[step]]\nname = "long"\nrun = "sleep 15; echo done >/dev/ttyS1"\n'
PID = "systemctl show -P MainPID lameduck"
# logind would hold the machine far longer than a test waits for it to go off.
PATIENT = 'timeout = "20m"\n'


def status(guest):
    return json.loads(until(lambda: guest.run("lameduck status --json", check=False).stdout, interval=0.5))


def wait_for_state_files(guest):
    guest.run("cd /var/lib/lameduck; until test -e config.json -a -e spare; do sleep 0.5; done")


def test_with_the_binary_gone_the_lock_goes_and_the_guard_drains_on_the_last_good_config(guest):
    guest.install_lameduck(PATIENT + MARK)
    wait_for_state_files(guest)
    guest.write("/etc/lameduck/conf.d/bad.toml", "timeot = 5\n")
    assert guest.run("systemctl reload lameduck", check=False).returncode != 0
    until(lambda: "the old config stays" in status(guest)["health"]["config"]["detail"], interval=0.5)

    guest.run(f"kill -9 $({PID})")
    until(lambda: "on the last good config" in guest.run("systemctl show -P StatusText lameduck").stdout, interval=0.5)

    guest.run(f"rm /usr/local/bin/lameduck && kill -9 $({PID})")
    guest.press_power_button()
    guest.wait_off()
    assert guest.evidence.texts() == ["mark guard"]


def test_with_no_task_to_spare_a_reload_works_and_a_start_fails_in_words(guest):
    guest.install_lameduck(PATIENT)
    wait_for_state_files(guest)
    pid = guest.run(PID).stdout
    guest.write("/etc/lameduck/config.toml", PATIENT + MARK)
    guest.run(f"systemctl set-property --runtime lameduck TasksMax=1 && kill -HUP $({PID})")
    until(lambda: status(guest)["health"]["config"]["detail"].startswith("1 step"), interval=0.5)
    assert guest.run(PID).stdout == pid

    assert guest.run("systemctl restart lameduck", check=False).returncode != 0
    journal = "journalctl -t lameduck"
    until(lambda: "cannot start a thread" in guest.run(journal).stdout, interval=0.5)
    assert "panicked" not in guest.run(journal).stdout
    until(lambda: "lameduck" not in guest.run("systemd-inhibit --list").stdout, what="the lock to go", interval=0.5)

    guest.run("systemctl set-property --runtime lameduck TasksMax=infinity")
    until(lambda: status(guest)["protection"]["lock"], what="the agent to come back", interval=0.5)


def test_with_no_usable_config_a_shutdown_is_not_held(guest, wait_for_protection):
    guest.install_lameduck(PATIENT + MARK)
    wait_for_state_files(guest)
    guest.write("/etc/lameduck/config.toml", "timeot = 5\n")
    guest.run("rm /var/lib/lameduck/config.json && systemctl restart lameduck")
    wait_for_protection(guest, lock=True, guard=True)
    assert not status(guest)["protected"]
    guest.press_power_button()
    guest.wait_off()
    assert guest.evidence.texts() == []


@pytest.mark.parametrize("stopped", ["lameduck", "lameduck lameduck-guard"])
def test_a_shutdown_that_began_before_the_lock_was_taken_gets_the_whole_step(guest, stopped):
    guest.install_lameduck(LONG)
    # Another holder keeps the shutdown in its delay, under a limit that is too short, until the agent has heard of it.
    guest.write("/etc/systemd/logind.conf.d/zzz.conf", "[Login]\nInhibitDelayMaxSec=10min\n")
    guest.run(f"systemctl stop {stopped} && systemctl kill -s HUP systemd-logind")
    guest.run("systemd-run -u other systemd-inhibit --what=shutdown --mode=delay sleep infinity")
    guest.run("until systemd-inhibit --list | grep -q sleep; do sleep 0.2; done")
    guest.press_power_button()
    logind = "busctl get-property org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager"
    guest.run(f"until {logind} PreparingForShutdown | grep -q true; do sleep 0.2; done")
    guest.run("rm /etc/systemd/logind.conf.d/zzz.conf /run/systemd/logind.conf.d/*-lameduck.conf")
    guest.run("systemctl kill -s HUP systemd-logind")
    guest.run(f"until {logind} InhibitDelayMaxUSec | grep -qx 't 5000000'; do sleep 0.2; done")

    guest.run("systemctl start lameduck")
    guest.spawn("sleep 6; systemctl stop other")
    guest.wait_off()
    assert guest.evidence.texts() == ["done"]
