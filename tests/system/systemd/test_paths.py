"""Every way to shut a machine down runs the steps once, before any service stops."""

import pytest

STEPS = """
[[step]]
name = "first"
run = "echo first $LAMEDUCK_TRIGGER $LAMEDUCK_KIND >/dev/ttyS1; sleep 2"

[[step]]
name = "second"
run = "echo second >/dev/ttyS1"
"""


def press_four_times(guest):
    guest.press_power_button()
    guest.press_power_button()
    guest.evidence.wait_for("first")
    guest.press_power_button()
    guest.press_power_button()


def command(text):
    return lambda guest: guest.spawn(text)


# How to ask, and the trigger and kind that the steps see on systemd 247, and on 252 and later.
PATHS = {
    "button": (lambda guest: guest.press_power_button(), "logind stop", "logind stop"),
    "button-four-times": (press_four_times, "logind stop", "logind stop"),
    "guest-agent": (lambda guest: guest.agent_shutdown(), "logind stop", "logind stop"),
    "systemctl-poweroff": (command("systemctl poweroff"), "logind unknown", "logind stop"),
    "poweroff": (command("poweroff"), "guard stop", "logind stop"),
    "reboot": (command("reboot"), "guard reboot", "logind reboot"),
    "shutdown-now": (command("shutdown -h now"), "guard stop", "logind stop"),
    "start-target": (command("systemctl start poweroff.target"), "guard stop", "guard stop"),
    "signal": (command("kill -s RTMIN+4 1"), "guard stop", "guard stop"),
}
MATRIX = [
    pytest.param(
        systemd, path, marks=[] if systemd == 252 or path in ("button", "poweroff") else pytest.mark.all_guests
    )
    for systemd in (247, 252, 257)
    for path in PATHS
]


@pytest.mark.parametrize(("systemd", "path"), MATRIX)
def test_the_steps_run_once_while_services_are_up(start_guest, add_service, receiver, systemd, path):
    ask, on_247, on_later = PATHS[path]
    guest = start_guest(systemd)
    add_service(guest, "app")
    guest.install_lameduck(f'{STEPS}[[callback]]\nurl = "http://{guest.forward(receiver.port)}/"\n')

    ask(guest)
    if path == "reboot":
        guest.wait_rebooted()
    else:
        guest.wait_off()

    assert guest.evidence.texts() == [f"first {on_247 if systemd == 247 else on_later}", "second", "app stopped"]
    assert receiver.states()[:2] == ["draining", "drained"]
    assert len({report["run"] for report in receiver.reports}) == 1


UNDONE = """
poweroff_is_final = true

[[step]]
name = "a"
run = "echo a $LAMEDUCK_KIND >/dev/ttyS1"
undo = "echo undo a >/dev/ttyS1"

[[step]]
name = "irreversible"
when = ["terminate"]
run = "echo irreversible >/dev/ttyS1"

[[step]]
name = "b"
run = "echo b >/dev/ttyS1"
undo = "echo undo b >/dev/ttyS1"
"""


def test_a_reboot_is_undone_in_reverse_order_and_the_next_boot_is_protected(guest, wait_for_protection):
    guest.install_lameduck(UNDONE)
    # Neither a power-off planned for later nor a press that nothing came of makes a stop of a reboot.
    guest.run("shutdown -h +600")
    guest.run("systemd-run systemd-inhibit --what=handle-power-key sleep infinity")
    guest.run("until systemd-inhibit --list | grep -q handle-power-key; do sleep 0.2; done")
    guest.press_power_button()
    guest.spawn("systemctl reboot")
    guest.wait_rebooted()
    guest.evidence.wait_for("undo a")
    assert guest.evidence.texts() == ["a reboot", "b", "undo b", "undo a"]

    wait_for_protection(guest, lock=True, guard=True, detail="")
    guest.press_power_button()
    guest.wait_off()
    assert guest.evidence.texts()[4:] == ["a terminate", "irreversible", "b"]


@pytest.mark.timeout(900)
def test_a_soft_reboot_counts_as_a_boot_and_a_reexec_does_not(start_guest, wait_for_protection):
    guest = start_guest(257)
    guest.install_lameduck(UNDONE)
    guest.run("lameduck drain --kind reboot && systemctl daemon-reexec && systemctl restart lameduck")
    assert '"earlier_boot":false' in guest.run("lameduck status --json | tr -d ' '").stdout
    assert guest.evidence.texts() == ["a reboot", "b"]

    guest.spawn("systemctl soft-reboot")
    guest.evidence.wait_for("undo a", timeout=400)
    assert guest.evidence.texts() == ["a reboot", "b", "undo b", "undo a"]


def test_the_agent_powers_the_machine_off_itself(guest):
    guest.install_lameduck(STEPS)
    guest.spawn("lameduck drain --then poweroff")
    guest.wait_off()
    assert guest.evidence.texts() == ["first drain stop", "second"]


def test_a_press_that_a_block_lock_has_stopped_does_not_make_a_reboot_final(start_guest):
    guest = start_guest(247)
    guest.install_lameduck(UNDONE)
    guest.run("systemd-run systemd-inhibit --who=APT --what=shutdown sleep infinity")
    guest.run("until systemd-inhibit --list | grep -q APT; do sleep 0.2; done")
    guest.press_power_button()
    guest.spawn("sleep 1; systemctl reboot")
    guest.evidence.wait_for("b")
    assert guest.evidence.texts() == ["a unknown", "b"]


def test_a_press_that_logind_lets_past_a_block_lock_is_a_stop(guest):
    guest.write("/etc/systemd/logind.conf.d/key.conf", "[Login]\nPowerKeyIgnoreInhibited=yes\n")
    guest.run("systemctl restart systemd-logind")
    guest.install_lameduck(STEPS)
    guest.run("systemd-run systemd-inhibit --who=APT --what=shutdown sleep infinity")
    guest.run("until systemd-inhibit --list | grep -q APT; do sleep 0.2; done")
    guest.press_power_button()
    guest.wait_off()
    assert guest.evidence.texts() == ["first logind stop", "second"]


def test_the_guard_alone_has_the_agents_variables_unless_it_has_its_own(guest):
    drop_ins = {
        "lameduck": "Environment=A=agent C=agent PATH=/opt:/usr/bin\nEnvironmentFile=/etc/vari*",
        "lameduck-guard": "Environment=C=guard",
    }
    for unit, text in drop_ins.items():
        guest.write(f"/etc/systemd/system/{unit}.service.d/variables.conf", f"[Service]\n{text}\n")
    guest.write("/etc/variables", "set -a\nB=a \\\nfile\n")
    show = {"/opt/show": "#!/bin/sh\necho $LAMEDUCK_TRIGGER $A $B $C >/dev/ttyS1"}
    guest.install_lameduck('[[step]]\nname = "show"\nrun = "show"', show)
    guest.run("systemctl daemon-reload && systemctl restart lameduck && systemctl stop lameduck")
    guest.spawn("poweroff")
    guest.wait_off()
    assert guest.evidence.texts() == ["guard agent a file guard"]
