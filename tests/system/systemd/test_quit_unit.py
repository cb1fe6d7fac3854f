"""`quit_unit` under a real systemd. tests/system/recipes/test_units.py has the recipes that use it."""

import pytest

APP = """#!/bin/sh
trap 'echo work cut short >/dev/ttyS1; exit 0' TERM
trap 'systemd-notify STOPPING=1; touch /run/quitting' USR2
trap 'touch /run/quitting; echo quitting >/dev/ttyS1' USR1
rm -f /run/quitting /run/go
touch /run/ready
until [ -e /run/go ]; do sleep 0.2 & wait; done
echo work done >/dev/ttyS1
exit "$(cat /run/go)"
"""
UNIT = "[Unit]\nStartLimitIntervalSec=0\n[Service]\nExecStart=/opt/app\nIgnoreSIGPIPE=no\nNotifyAccess=all\n"
FILES = {"/opt/app": APP, "/etc/systemd/system/app.service": UNIT}
STEP = '[[step]]\nname = "quit"\nquit_unit = { unit = "app", signal = "USR1", program = "app" }\n'
START = "rm -f /run/ready && systemctl restart --no-block app && until [ -e /run/ready ]; do sleep 0.1; done"


def drain_with(guest, event):
    """What a drain says if `event` comes after the signal."""
    guest.run(START)
    return guest.run(f"(until [ -e /run/quitting ]; do sleep 0.1; done; {event}) & lameduck drain 2>&1", check=False)


def test_it_signals_once_waits_for_the_exit_and_the_undo_starts_the_unit(guest):
    guest.install_lameduck(STEP, FILES)
    guest.run(f"{START} && lameduck drain --no-wait")
    guest.evidence.wait_for("quitting")
    guest.run("systemctl restart lameduck && sleep 2 && echo 0 >/run/go && lameduck drain")
    assert guest.evidence.texts() == ["quitting", "work done"]
    guest.run("! systemctl is-active app && lameduck undrain && systemctl is-active app")

    guest.write("/etc/lameduck/config.toml", STEP.replace('program = "app"', 'program = "other"'))
    assert "is not other" in guest.run("systemctl reload lameduck && ! lameduck drain 2>&1").stdout
    assert guest.evidence.texts() == ["quitting", "work done"]


def test_a_service_that_does_not_end_by_itself_and_well_fails_every_attempt(guest):
    guest.install_lameduck(STEP + "retries = 1\n", FILES)
    for event, cause in [
        ("systemctl stop app", "was stopped meanwhile"),
        ("systemctl restart app; sleep 4; echo 0 >/run/go", "so its work may be cut short"),
        ("systemctl kill -s SEGV app", "did not end cleanly"),
        ("systemctl kill -s PIPE app", "died of signal 13"),
        ("echo 3 >/run/go", "did not end cleanly (exit-code)"),
    ]:
        drain = drain_with(guest, event)
        assert (drain.returncode, cause in drain.stdout) == (1, True), drain.stdout
        guest.run("lameduck undrain")


def test_a_step_that_is_renamed_after_a_crash_still_fails(guest):
    guest.install_lameduck(STEP, FILES)
    assert drain_with(guest, "systemctl kill -s SEGV app").returncode == 1
    guest.write("/etc/lameduck/config.toml", STEP.replace('"quit"', '"renamed"'))
    assert "did not end cleanly" in guest.run("systemctl reload lameduck && ! lameduck drain 2>&1").stdout
    guest.run("lameduck undrain")
    assert drain_with(guest, "echo 0 >/run/go").returncode == 0


def test_a_crash_while_the_agent_is_down_fails_the_step(guest):
    guest.install_lameduck(STEP, FILES)
    guest.run(f"{START} && lameduck drain --no-wait")
    guest.evidence.wait_for("quitting")
    guest.run("systemctl stop lameduck && systemctl kill -s SEGV app && systemctl start lameduck")
    assert "did not end cleanly" in guest.run("! lameduck drain 2>&1").stdout


def test_a_corrected_signal_is_sent_and_a_service_may_say_that_it_is_stopping(guest):
    guest.install_lameduck(STEP.replace("USR1", "WINCH") + 'timeout = "2s"\n', FILES)
    guest.run(f"{START} && systemctl add-wants multi-user.target app && ! lameduck drain")
    guest.write("/etc/lameduck/config.toml", STEP.replace("USR1", "USR2"))
    guest.run("systemctl reload lameduck && lameduck drain --no-wait")
    guest.run("until systemctl is-active app | grep -q deactivating; do sleep 0.1; done")
    guest.run("echo 0 >/run/go && lameduck drain && lameduck undrain && systemctl is-active app")
    assert guest.evidence.texts() == ["work done"]


def test_doctor_names_a_wrong_instance_and_a_restart_that_comes_at_once(guest):
    steps = STEP.replace('"app",', '"app@a",') + STEP.replace('"app",', '"app@b",').replace('"quit"', '"other"')
    guest.install_lameduck(steps, {"/opt/app": APP, "/etc/systemd/system/app@.service": UNIT + "Restart=always\n"})
    said = guest.run("systemctl start app@a && sleep 1 && ! lameduck doctor").stdout
    assert "set its RestartSec=" in said and "app@b.service is neither running nor enabled" in said


@pytest.mark.parametrize(
    ("set_up", "cause"), [("true", "unseen"), ("systemctl add-wants default.target app", "stopped")]
)
def test_a_stop_between_two_attempts_fails_the_step(guest, set_up, cause):
    guest.install_lameduck(STEP + 'timeout = "2s"\n', FILES)
    guest.run(f"{set_up} && {START} && ! lameduck drain && systemctl stop app")
    assert cause in guest.run("! lameduck drain 2>&1").stdout


def test_a_renamed_step_sends_no_second_signal_and_the_next_step_knows_a_unit_that_is_gone(guest):
    guest.install_lameduck(STEP + 'timeout = "2s"\n', {"/opt/app": APP})
    guest.run("systemd-run -u app /opt/app && until [ -e /run/ready ]; do sleep 0.1; done && ! lameduck drain")
    stop = '[[step]]\nname = "stop"\nstop_units = ["app"]\n'
    guest.write("/etc/lameduck/config.toml", STEP.replace('"quit"', '"renamed"') + stop)
    guest.run("systemctl reload lameduck; (sleep 3; echo 0 >/run/go) & lameduck drain")
    assert guest.evidence.texts() == ["quitting", "work done"]


def test_an_earlier_drain_does_not_excuse_a_unit_that_has_been_renamed(guest):
    guest.install_lameduck(STEP, FILES)
    assert drain_with(guest, "echo 0 >/run/go").returncode == 0
    guest.run("lameduck undrain && systemctl stop app && cd /etc/systemd/system && mv app.service new.service")
    assert "there is no unit" in guest.run("systemctl daemon-reload && ! lameduck drain 2>&1").stdout


def test_a_service_that_outlives_its_main_process_is_waited_for(guest):
    parent = "#!/bin/sh\ntrap 'touch /run/quitting; exit 0' USR1\n/opt/worker &\nwait\n"
    files = {"/opt/app": parent, "/opt/worker": APP, "/etc/systemd/system/app.service": UNIT + "ExitType=cgroup\n"}
    files["/etc/systemd/system/app.service"] += "ExecReload=/bin/sleep 1\n"
    guest.install_lameduck(STEP + 'timeout = "3s"\n', files)
    assert drain_with(guest, "true").returncode == 1
    guest.write("/etc/lameduck/config.toml", STEP)
    meanwhile = "sleep 4; systemctl reload app; systemctl start app; sleep 1; echo 0 >/run/go"
    guest.run(f"systemctl reload lameduck; ({meanwhile}) & lameduck drain")
    assert guest.evidence.texts() == ["work done"]
    guest.run("lameduck undrain && systemctl is-active app")
    assert "was stopped meanwhile" in drain_with(guest, "sleep 1; systemctl stop app").stdout


def test_an_alias_names_the_unit_that_has_had_its_signal(guest):
    guest.install_lameduck(STEP + 'timeout = "2s"\n', FILES)
    guest.run(f"ln -s app.service /etc/systemd/system/other.service && systemctl daemon-reload && {START}")
    guest.run("! lameduck drain")
    guest.write("/etc/lameduck/config.toml", STEP.replace('unit = "app"', 'unit = "other"') + 'timeout = "2s"\n')
    guest.run("systemctl reload lameduck && ! lameduck drain")
    assert guest.evidence.texts() == ["quitting"]


@pytest.mark.parametrize(
    ("unit", "event", "cause"),
    [
        (UNIT + "Type=oneshot\n", "systemctl stop app", "was stopped meanwhile"),
        (UNIT.replace("=/opt", "=-/opt"), "echo 2 >/run/go", "exit code 2"),
        (
            UNIT + "ExecReload=-/bin/sleep 9\n",
            "systemctl reload --no-block app; sleep 1; systemctl stop app",
            "stopped",
        ),
    ],
    ids=["oneshot", "dash", "reloading"],
)
def test_a_bad_end_that_systemd_calls_a_success_fails_the_step(guest, unit, event, cause):
    guest.install_lameduck(STEP + 'undo = "true"\n', FILES | {"/etc/systemd/system/app.service": unit})
    assert drain_with(guest, "echo 0 >/run/go").returncode == 0
    guest.run("lameduck undrain")
    assert cause in drain_with(guest, event).stdout


def test_the_step_waits_for_the_stop_command(guest):
    unit = UNIT + "ExecStop=/bin/sh -c 'sleep 5; echo flushed >/dev/ttyS1'\nExecStop=/bin/kill $MAINPID\n"
    guest.install_lameduck(STEP, FILES | {"/etc/systemd/system/app.service": unit})
    assert drain_with(guest, "echo 0 >/run/go").returncode == 0
    assert guest.evidence.texts() == ["quitting", "work done", "flushed"]
    guest.run("lameduck undrain && sleep 2 && echo 0 >/run/go && sleep 1 && lameduck drain")
    assert guest.evidence.texts()[3:] == ["work done", "flushed"]


def test_an_exit_that_the_unit_names_as_a_success_passes_though_its_stop_command_fails(guest):
    unit = UNIT + "SuccessExitStatus=143\nExecStop=/bin/kill $MAINPID\n"
    guest.install_lameduck(STEP, FILES | {"/etc/systemd/system/app.service": unit})
    assert drain_with(guest, "echo 143 >/run/go").returncode == 0


def test_a_oneshot_is_waited_for_to_its_last_command_and_started_again(guest):
    unit = UNIT + "Type=oneshot\nExecStartPost=/bin/sh -c 'sleep 5; echo uploaded >/dev/ttyS1'\n"
    guest.install_lameduck(STEP, FILES | {"/etc/systemd/system/app.service": unit})
    assert drain_with(guest, "echo 0 >/run/go").returncode == 0
    assert guest.evidence.texts() == ["quitting", "work done", "uploaded"]
    guest.run("lameduck undrain && systemctl is-active app | grep -x activating")


def test_a_oneshot_that_is_restarted_with_its_dependency_fails_the_step(guest):
    files = FILES | {
        "/etc/systemd/system/app.service": UNIT.replace("[Unit]", "[Unit]\nRequires=db.service\nAfter=db.service")
        + "Type=oneshot\n",
        "/etc/systemd/system/db.service": "[Service]\nExecStart=/bin/sleep infinity\nExecStop=/bin/sleep 6\n",
    }
    guest.install_lameduck(STEP, files)
    assert "was stopped meanwhile" in drain_with(guest, "systemctl restart db").stdout
