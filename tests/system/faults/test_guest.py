"""What only a real machine can do to a drain."""

import json

import pytest

from rig.wait import until

CONFIG = """
timeout = "10m"
[[step]]
name = "first"
run = "echo first >/dev/ttyS1"
undo = "echo -first >/dev/ttyS1"
[[step]]
name = "held"
run = "echo held >/dev/ttyS1; until test -e /run/go; do sleep 0.5; done"
undo = "echo -held >/dev/ttyS1"
[[step]]
name = "last"
run = "echo last >/dev/ttyS1"
"""


def status(guest):
    return json.loads(until(lambda: guest.run("lameduck status --json", check=False).stdout, interval=0.5))


def test_a_stepped_clock_and_a_stop_phase_in_the_delay_do_not_disturb_a_drain(guest):
    guest.install_lameduck(CONFIG)
    guest.press_power_button()
    guest.evidence.wait_for("held")
    before = status(guest)["run"]
    for shift in ["+1 hour", "-2 hours"]:
        # A new agent has only the saved state and the clocks to go by.
        guest.run(f"date -s '{shift}' && systemctl restart lameduck")
        run = status(guest)["run"]
        assert (run["state"], run["deadline"]) == ("draining", before["deadline"])
        assert 300 < run["seconds_left"] < before["seconds_left"]
    guest.evidence.wait_for("held", count=3)

    # The guest agent goes in the stop phase, so a process outside every service lets the step end.
    waits = "until systemctl list-jobs lameduck-guard.service | grep -q running; do sleep 0.5; done"
    guest.run(f"systemd-run -p DefaultDependencies=no sh -c '{waits}; sleep 3; echo go >/dev/ttyS1; touch /run/go'")
    guest.spawn("systemctl start poweroff.target")
    guest.wait_off()
    assert guest.evidence.texts() == ["first", "held", "held", "held", "go", "last"]


def test_a_drain_on_a_full_disk_is_undone_after_the_boot(guest):
    guest.install_lameduck(CONFIG)
    fill = "fallocate -l $(df -B1 --output=avail / | tail -1) /filler; cat /dev/zero >>/filler; sync"
    for _ in range(3):
        guest.run(f"touch /run/go; {fill}; cat /dev/zero >>/filler; lameduck drain && lameduck undrain")
    guest.run("cat /dev/zero >>/filler; lameduck drain && systemctl --no-block reboot", check=False)
    guest.wait_rebooted(120)
    until(lambda: guest.evidence.texts() == ["first", "held", "last", "-held", "-first"] * 4)


def test_the_reserved_room_comes_back_when_the_disk_has_been_cleaned(guest):
    guest.install_lameduck(CONFIG)
    fill = "fallocate -l $(df -B1 --output=avail / | tail -1) /filler; cat /dev/zero >>/filler; sync"
    for _ in range(3):
        guest.run(f"touch /run/go; {fill}; cat /dev/zero >>/filler; lameduck drain; test ! -e /run/lameduck/run.jsonl")
        guest.run("rm /filler; lameduck undrain && lameduck drain && lameduck undrain")


def test_a_full_and_a_read_only_disk_stop_no_drain_and_an_ordinary_user_starts_none(guest):
    guest.install_lameduck(CONFIG)
    guest.run("touch /run/go; useradd eve; mount -t tmpfs -o size=64k,mode=700 none /var/lib/lameduck")
    for fault, cause in [
        ("cat /dev/zero >/var/lib/lameduck/filler || true", "No space left"),
        ("rm /var/lib/lameduck/filler; mount -o remount,ro /var/lib/lameduck", "Read-only file system"),
    ]:
        guest.run(f"{fault}; lameduck drain && systemctl restart lameduck")
        assert status(guest)["run"]["state"] == "drained"
        guest.run("lameduck undrain")
        assert cause in status(guest)["health"]["state"]["detail"]
    expected = ["first", "held", "last", "-held", "-first"] * 2
    assert guest.evidence.texts() == expected

    def as_eve(command):
        return guest.run(f"setpriv --reuid eve --regid eve --clear-groups {command}", check=False)

    for command in ["drain", "undrain", "status"]:
        refused = as_eve(f"lameduck {command}")
        assert refused.returncode == 3 and "only root may use" in refused.stderr
    for command in ["ls /var/lib/lameduck", "cat /run/lameduck/run.jsonl", "touch /etc/lameduck/steps.d"]:
        assert "Permission denied" in as_eve(command).stderr
    assert "lameduck" not in guest.run("ss --listening --tcp --udp --processes").stdout

    guest.write("/etc/lameduck/steps.d/hers", "#!/bin/sh\n", 0o755)
    for change, back, cause in [
        ("chown eve steps.d/hers", "chown root steps.d/hers", "steps.d/hers belongs to another user"),
        ("chgrp eve . && chmod g+w .", "chmod g-w .", "other users can write /etc/lameduck;"),
    ]:
        refused = guest.run(f"cd /etc/lameduck && {change} && lameduck check; code=$?; {back}; exit $code", check=False)
        assert refused.returncode == 2 and cause in refused.stderr
    assert guest.evidence.texts() == expected

    guest.write("/tmp/as-eve.toml", '[[step]]\nname = "who"\nuser = "eve"\nrun = "echo $(id -un; id -Gn) $HOME"')
    report = json.loads(guest.run("lameduck run --json -c /tmp/as-eve.toml").stdout)
    assert report["steps"][0]["detail"] == "eve eve /home/eve"


def test_a_stalled_journald_does_not_stall_a_drain(guest):
    guest.install_lameduck("""
        [[step]]
        name = "chatty"
        run = "kill -STOP $(pidof systemd-journald); seq 2000"
        [[step]]
        name = "scores"
        run = "echo $(cat /proc/$PPID/oom_score_adj /proc/self/oom_score_adj)"
    """)
    report = json.loads(guest.run("lameduck drain --json").stdout)
    # Only the agent is shielded from the OOM killer.
    assert [step["detail"] for step in report["steps"]] == ["2000", "-900 0"]
    guest.run("kill -CONT $(pidof systemd-journald); journalctl --sync; lameduck undrain; journalctl --sync")
    assert "messages are lost" in guest.run("journalctl -t lameduck -p warning").stdout


def hang_mnt(guest):
    # Nothing ever answers the kernel on this descriptor.
    mount = "modprobe fuse; exec 3<>/dev/fuse; mount -i -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 hung /mnt"
    guest.run(f"systemd-run -p DefaultDependencies=no sh -c '{mount}; sleep infinity'")
    guest.run("until grep -q ^hung /proc/mounts; do sleep 0.2; done")


def test_a_script_on_a_mount_that_hangs_fails_its_own_step_alone(guest):
    config = """
        [[step]]
        name = "far"
        run = "/mnt/drain"
        timeout = "3s"
        [[step]]
        name = "near"
        run = "echo near >/dev/ttyS1"
        essential = true
        timeout = "30s"
    """
    guest.install_lameduck(config, files={"/mnt/drain": "#!/bin/sh\n"})
    hang_mnt(guest)
    far, _ = json.loads(guest.run("lameduck drain --json", check=False).stdout)["steps"]
    assert far["state"] == "timed_out"
    assert "a mount or the user database does not answer" in far["detail"]
    assert guest.evidence.texts() == []

    # Once the machine goes regardless, the essential step runs, here under the guard.
    guest.run("systemctl stop lameduck")
    guest.spawn("systemctl poweroff")
    guest.evidence.wait_for("near")


@pytest.mark.slow
def test_a_secret_on_a_mount_that_hangs_does_not_keep_the_guard(guest):
    config = '[[callback]]\nurl = "http://127.0.0.1:1/"\nsecret_file = "/mnt/key"'
    guest.install_lameduck(config, files={"/mnt/key": "whsec_" + "k" * 32})
    stopped = "-p ExecStop='/bin/sh -c \"echo stopped >/dev/ttyS1\"' -p Before=lameduck-guard.service"
    guest.run(f"systemctl stop lameduck && systemd-run {stopped} sleep infinity")
    hang_mnt(guest)
    guest.spawn("systemctl poweroff")
    guest.evidence.wait_for("stopped", timeout=200)


def test_a_power_cut_is_undone_by_the_machine_and_not_by_its_clone(guest, start_guest):
    guest.install_lameduck(CONFIG)
    guest.run("sync; lameduck drain --no-wait")
    guest.evidence.wait_for("held")
    guest.cut_power()

    clone = start_guest(clone_of=guest)
    assert (status(clone)["run"], clone.evidence.texts()) == (None, [])
    assert "this may be a clone" in status(clone)["health"]["state"]["detail"]
    clone.cut_power()

    guest.boot()
    until(lambda: status(guest)["run"]["state"] == "restored")
    assert guest.evidence.texts() == ["first", "held", "-held", "-first"]
