"""Shutdowns that are cancelled, or replaced by another, while the drain holds them."""

import pytest

from rig.wait import until

STEPS = """
[[step]]
name = "mark"
run = "echo mark $LAMEDUCK_TRIGGER >/dev/ttyS1"
undo = "echo unmark >/dev/ttyS1"

[[step]]
name = "wait"
wait_for = "touch /run/waits; test -e /run/go"
"""


def only_for(kind):
    return f'[[step]]\nname = "only"\nwhen = ["{kind}"]\nrun = "echo only for {kind} >/dev/ttyS1"\n'


def shut_down(guest, command, then):
    """Runs `then` while the drain waits, from a unit that the shutdown leaves alone."""
    guest.write("/root/operator", f"until test -e /run/waits; do sleep 0.2; done\n{then}\n")
    guest.run("systemd-run -p DefaultDependencies=no sh /root/operator")
    guest.spawn(command)


def test_one_that_is_cancelled_in_the_delay_is_undone(start_guest):
    guest = start_guest(257)
    guest.install_lameduck(STEPS)
    guest.run("shutdown -h +0")
    guest.evidence.wait_for("mark logind")
    guest.run("shutdown -c")
    guest.evidence.wait_for("unmark")
    until(lambda: "lameduck" in guest.run("systemd-inhibit --list").stdout, what="the lock", interval=0.5)

    guest.run("touch /run/go")
    guest.press_power_button()
    guest.wait_off()
    assert guest.evidence.texts() == ["mark logind", "unmark", "mark logind"]


def test_one_that_is_cancelled_in_the_stop_phase_is_undone_and_the_guard_holds_the_next(guest, add_service):
    add_service(guest, "app")
    guest.install_lameduck(STEPS)
    operator = """
        systemctl cancel
        touch /run/go
        until lameduck status | grep -q restored && systemctl is-active lameduck-guard; do sleep 0.2; done
        systemctl start poweroff.target
    """
    shut_down(guest, "systemctl start poweroff.target", operator)
    guest.wait_off()
    assert guest.evidence.texts() == ["mark guard", "unmark", "mark guard", "app stopped"]


@pytest.mark.parametrize("second", ["systemctl poweroff", "systemctl start --no-block poweroff.target"])
def test_a_power_off_in_place_of_the_guards_reboot_gets_its_own_steps(guest, add_service, second):
    add_service(guest, "app")
    guest.install_lameduck(STEPS + only_for("stop"))
    shut_down(guest, "systemctl start reboot.target", f"systemctl cancel; {second}; sleep 5; touch /run/go")
    guest.wait_off()
    assert guest.evidence.texts() == ["mark guard", "only for stop", "app stopped"]


def test_a_guard_with_no_agent_runs_the_steps_of_a_power_off_in_place_of_its_reboot(guest):
    guest.install_lameduck(STEPS + only_for("stop"))
    replace = "systemctl cancel; systemctl start --no-block poweroff.target; sleep 1; touch /run/go"
    shut_down(guest, "systemctl stop lameduck; systemctl reboot", replace)
    guest.wait_off()
    assert guest.evidence.texts() == ["mark guard", "only for stop"]


def test_a_power_off_that_logind_cannot_name_gets_its_steps_after_the_guards_reboot(start_guest):
    guest = start_guest(247)
    guest.install_lameduck(STEPS + only_for("stop"))
    shut_down(guest, "systemctl start reboot.target", "systemctl cancel; systemctl poweroff; sleep 5; touch /run/go")
    guest.wait_off()
    assert guest.evidence.texts() == ["mark guard", "only for stop"]


def test_a_guard_whose_agent_crashes_drains_for_the_shutdown_that_has_replaced_its_own(guest):
    guest.install_lameduck(f"poweroff_is_final = true\n{STEPS}{only_for('terminate')}")
    replace = "systemctl cancel; systemctl start --no-block reboot.target; sleep 3"
    crash = "kill -9 $(systemctl show --property MainPID --value lameduck)"
    shut_down(guest, "systemctl start poweroff.target", f"{replace}; {crash}; touch /run/go")
    guest.wait_rebooted(120)
    assert "only for terminate" not in guest.evidence.texts()


def test_a_step_that_starts_a_unit_under_the_guard_does_not_undo_the_drain(guest, add_service):
    add_service(guest, "app")
    guest.write("/etc/systemd/system/job.service", "[Service]\nType=oneshot\nExecStart=/bin/true\n")
    guest.install_lameduck(STEPS + only_for("stop"))
    shut_down(guest, "systemctl start poweroff.target", "systemctl start --no-block job; sleep 3; touch /run/go")
    guest.evidence.wait_for("app stopped")
    assert guest.evidence.texts() == ["mark guard", "only for stop", "app stopped"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("shutdown -h +0", "shutdown -c; systemctl reboot"),
        ("shutdown -h +0", "shutdown -c; systemctl start --no-block reboot.target"),
        ("systemctl start poweroff.target", "systemctl cancel; systemctl start --no-block reboot.target"),
        ("systemctl start poweroff.target", "systemctl cancel; systemctl reboot"),
        ("systemctl stop lameduck; poweroff", "systemctl cancel; systemctl start --no-block reboot.target"),
    ],
)
def test_a_reboot_in_place_of_a_final_power_off_runs_no_terminate_step(start_guest, first, second):
    guest = start_guest(257)
    guest.install_lameduck(f"poweroff_is_final = true\n{STEPS}{only_for('terminate')}")
    shut_down(guest, first, f"{second}; sleep 3; touch /run/go")
    guest.wait_rebooted(120)
    until(lambda: guest.evidence.texts()[-1] == "unmark")
    assert "only for terminate" not in guest.evidence.texts()


def test_a_reboot_that_logind_cannot_name_runs_no_terminate_step_after_the_guards_power_off(start_guest):
    guest = start_guest(247)
    guest.install_lameduck(f"poweroff_is_final = true\n{STEPS}{only_for('terminate')}")
    shut_down(guest, "systemctl start poweroff.target", "systemctl cancel; systemctl reboot; sleep 4; touch /run/go")
    guest.wait_rebooted(150)
    assert "only for terminate" not in guest.evidence.texts()


def test_the_guard_is_started_again_after_other_shutdowns_have_replaced_its_own(start_guest, add_service):
    guest = start_guest(257)
    add_service(guest, "app")
    guest.install_lameduck(STEPS)
    operator = """
        systemctl cancel
        for kind in -r -h; do shutdown $kind +0; sleep 3; shutdown -c; sleep 3; done
        touch /run/go
        until lameduck status | grep -q restored && systemctl is-active lameduck-guard; do sleep 0.2; done
        systemctl start poweroff.target
    """
    shut_down(guest, "systemctl start poweroff.target", operator)
    guest.wait_off()
    assert guest.evidence.texts()[-2:] == ["mark guard", "app stopped"]


def test_a_guard_that_has_waited_for_a_delayed_shutdown_holds_a_drain_that_began_meanwhile(guest, add_service):
    add_service(guest, "app")
    guest.install_lameduck(STEPS + only_for("terminate").replace("echo", "sleep 6; echo"))
    operator = """
        systemctl cancel
        systemd-inhibit --what=shutdown --mode=delay sh -c 'until test -e /run/free; do sleep 0.2; done' & sleep 2
        systemctl poweroff; sleep 2; touch /run/go
        until lameduck status --json | grep -q '"ended": *"'; do sleep 0.2; done; sleep 2
        lameduck drain --kind terminate --no-wait; touch /run/free; wait
    """
    shut_down(guest, "systemctl start poweroff.target", operator)
    guest.wait_off()
    assert guest.evidence.texts() == ["mark guard", "only for terminate", "app stopped"]


def test_a_guard_with_no_agent_waits_for_a_power_off_that_logind_delays(start_guest, add_service):
    guest = start_guest(257)
    add_service(guest, "app")
    guest.install_lameduck(STEPS + only_for("stop"))
    neighbour = "systemd-inhibit --what=shutdown --mode=delay sleep 12 & sleep 2"
    operator = f"systemctl cancel; {neighbour}; systemctl poweroff; sleep 1; touch /run/go; wait"
    shut_down(guest, "systemctl stop lameduck; systemctl start reboot.target", operator)
    guest.wait_off()
    assert guest.evidence.texts() == ["mark guard", "only for stop", "app stopped"]


def test_a_final_power_off_that_logind_cannot_name_gets_its_steps_before_the_services_stop(start_guest, add_service):
    guest = start_guest(247)
    add_service(guest, "app")
    guest.install_lameduck(f"poweroff_is_final = true\n{STEPS}{only_for('terminate')}")
    neighbour, reload = "systemd-inhibit --what=shutdown --mode=delay sleep 18 & sleep 2", "systemctl daemon-reload"
    operator = f"systemctl cancel; {neighbour}; systemctl poweroff; sleep 4; touch /run/go; sleep 2; {reload}; wait"
    shut_down(guest, "systemctl start poweroff.target", operator)
    guest.wait_off()
    assert guest.evidence.texts() == ["mark guard", "only for terminate", "app stopped"]
