"""The `stop_units` step against a real systemd."""

import json

import pytest

STEPS = """
[[step]]
name = "before"
run = "echo before >/dev/ttyS1"

[[step]]
name = "units"
stop_units = ["web", "app.service"]

[[step]]
name = "after"
run = "echo after $LAMEDUCK_TRIGGER >/dev/ttyS1"
"""


@pytest.mark.parametrize(
    ("ask", "trigger"), [("systemctl poweroff", "logind"), ("systemctl start poweroff.target", "guard")]
)
def test_units_stop_in_order_in_the_delay_and_in_the_stop_phase(guest, add_service, ask, trigger):
    for name in ("app", "web", "other"):
        add_service(guest, name, service="ExecStop=/bin/sleep 1")
    guest.install_lameduck(STEPS)
    guest.spawn(ask)
    guest.wait_off()
    assert guest.evidence.texts() == ["before", "web stopped", "app stopped", f"after {trigger}", "other stopped"]


def test_failures_are_named_and_undo_starts_only_what_was_stopped(guest, add_service):
    def drain(*units):
        guest.write("/etc/lameduck/config.toml", f'[[step]]\nname = "units"\nstop_units = {json.dumps(units)}\n')
        guest.run("systemctl restart lameduck")
        guest.run("lameduck drain", check=False)
        return json.loads(guest.run("lameduck status --json", check=False).stdout)["run"]["steps"][0]

    def states():
        return guest.run("systemctl is-active app part idle stubborn", check=False).stdout.split()

    guest.write("/etc/systemd/system/all.target", "[Unit]\nDescription=All of the app\n")
    add_service(guest, "app", unit="PartOf=all.target")
    add_service(guest, "part", unit="PartOf=app.service", service="ExecStop=/bin/sleep 2")
    add_service(guest, "idle")
    add_service(guest, "stubborn", service="KillSignal=SIGCONT\nTimeoutStopSec=3")
    guest.run("systemctl stop idle && systemctl start all.target")
    guest.install_lameduck()

    step = drain("app", "ap")
    assert (step["state"], step["detail"].split(";")[0]) == ("failed", "there is no unit ap.service")
    assert states() == ["active", "active", "inactive", "active"]
    guest.run("lameduck undrain")

    step = drain("all.target", "idle")
    assert (step["state"], step["detail"]) == ("done", "stopped part.service, app.service, all.target")
    assert states() == ["inactive", "inactive", "inactive", "active"]
    guest.run("lameduck undrain")
    assert states() == ["active", "active", "inactive", "active"]

    step = drain("stubborn")
    assert step["state"] == "failed"
    assert "systemd killed stubborn.service" in step["detail"]
    assert guest.run("lameduck drain", check=False).returncode == 1
    guest.run("lameduck undrain")
    assert states() == ["active", "active", "inactive", "active"]

    # systemd unloads these as they end, and then calls them a success.
    guest.run("systemd-run --collect -u brief sleep 999")
    guest.run("systemd-run --collect -u job -p TimeoutStopSec=1 -p KillSignal=SIGCONT sleep 999")
    step = drain("brief", "job")
    assert (step["state"], step["detail"].split(",")[0]) == ("failed", "systemd killed job.service")
    again = guest.run("lameduck drain", check=False)
    assert again.returncode == 1 and "systemd killed job.service" in again.stdout


def test_a_unit_that_was_started_by_hand_is_stopped_again(guest, add_service):
    add_service(guest, "web")
    add_service(guest, "app")
    add_service(guest, "part", unit="PartOf=app.service")
    guest.install_lameduck(STEPS.replace("$LAMEDUCK_TRIGGER ", ""))
    guest.run("lameduck drain && lameduck drain")
    guest.run("systemctl start part && lameduck drain")
    guest.run("systemctl start web && lameduck drain")
    guest.evidence.wait_for("after", count=3)
    first = ["before", "web stopped", "part stopped", "app stopped", "after"]
    texts = guest.evidence.texts()
    assert sorted(texts[:5]) == sorted(first) and texts[5:] == ["part stopped", "after", "web stopped", "after"]
    guest.run("lameduck undrain")
    assert guest.run("systemctl is-active web app part").stdout.split() == ["active"] * 3


@pytest.mark.parametrize(
    ("units", "cause"),
    [("[]", "the list is empty"), ('["a b"]', "several names"), ('["lameduck"]', "runs the drain")],
)
def test_a_list_that_cannot_work_is_refused(lameduck, units, cause):
    done = lameduck.run("check", "-c", lameduck.config(f'[[step]]\nname = "units"\nstop_units = {units}\n'))
    assert done.returncode == 2
    assert "config.toml:3" in done.stderr
    assert cause in done.stderr


def test_without_systemd_the_step_fails_at_once(lameduck):
    done = lameduck.run("run", "--json", "-c", lameduck.config('[[step]]\nname = "units"\nstop_units = ["app"]\n'))
    assert done.returncode == 1
    assert "cannot reach systemd" in json.loads(done.stdout)["steps"][0]["detail"]


def test_a_unit_that_a_stop_propagates_to_is_waited_for_and_started_again(guest, add_service):
    add_service(guest, "worker", service="ExecStop=/bin/sleep 3")
    add_service(guest, "app", unit="PropagatesStopTo=worker.service")
    add_service(guest, "web")
    guest.install_lameduck(STEPS)
    guest.run("lameduck drain")
    assert guest.evidence.texts()[-2:] == ["worker stopped", "after drain"]
    guest.run("lameduck undrain")
    assert guest.run("systemctl is-active app worker").stdout.split() == ["active", "active"]

    # A unit that a later one brings back is not stopped.
    guest.write("/etc/systemd/system/app.service.d/again.conf", "[Service]\nExecStopPost=systemctl start web\n")
    guest.run("systemctl daemon-reload")
    assert "web.service is active again" in guest.run("lameduck drain", check=False).stdout


def test_a_typo_keeps_no_other_unit_from_stopping_first_in_a_shutdown(guest, add_service, receiver):
    add_service(guest, "app")
    last = '[[step]]\nname = "last"\nessential = true\ntimeout = "10s"\nrun = "echo last >/dev/ttyS1"\n'
    callback = f'[[callback]]\nurl = "http://{guest.forward(receiver.port)}/"\n'
    guest.install_lameduck(f'[[step]]\nname = "units"\nstop_units = ["tpyo", "app"]\n{last}{callback}')
    guest.press_power_button()
    guest.wait_off()
    assert guest.evidence.texts() == ["app stopped", "last"]
    assert "there is no unit tpyo.service" in receiver.wait_for_state("failed")["steps"][0]["detail"]


def test_a_unit_that_the_shutdown_has_killed_before_the_step_fails_it(guest, receiver):
    service = "[Service]\nExecStart=/bin/sleep 999\nExecStop=/bin/sleep 999\nTimeoutStopSec=1\n"
    config = f"""
        [[step]]
        name = "killed"
        wait_for = "systemctl is-failed by-hand"
        [[step]]
        name = "units"
        stop_units = ["by-hand"]
        [[callback]]
        url = "http://{guest.forward(receiver.port)}/"
    """
    guest.install_lameduck(config, {"/etc/systemd/system/by-hand.service": service})
    guest.run("systemctl start by-hand")
    guest.spawn("systemctl start poweroff.target")
    assert "systemd killed by-hand.service" in receiver.wait_for_state("failed")["steps"][1]["detail"]


def test_a_kill_behind_an_exit_code_or_an_earlier_stop_and_a_wrong_instance_fail(guest, add_service):
    def drain(unit):
        guest.write("/etc/lameduck/config.toml", f'[[step]]\nname = "units"\nstop_units = ["{unit}"]\n')
        guest.run("systemctl reload lameduck && lameduck drain", check=False)
        step = json.loads(guest.run("lameduck status --json", check=False).stdout)["run"]["steps"][0]
        return step["state"], step["detail"].split(",")[0]

    add_service(guest, "hidden", service="ExecStop=/bin/false\nKillSignal=SIGCONT\nTimeoutStopSec=2")
    add_service(guest, "begun", service="KillSignal=SIGCONT\nTimeoutStopSec=15")
    guest.write("/etc/systemd/system/db@.service", "[Service]\nExecStart=/bin/sleep infinity\n")
    guest.run("systemctl start db@16")
    guest.install_lameduck()

    assert drain("hidden") == ("failed", "systemd killed hidden.service")
    guest.run("lameduck undrain && systemctl stop --no-block begun")
    assert [drain("begun"), drain("begun")] == [("failed", "systemd killed begun.service")] * 2
    guest.run("lameduck undrain")
    assert drain("db@15") == ("failed", "db@15.service is neither running nor enabled")
    assert drain("db@16") == ("done", "stopped db@16.service")


def test_a_unit_that_stops_when_unneeded_or_in_an_earlier_step_is_judged(guest, add_service):
    deaf = "KillSignal=SIGCONT\nTimeoutStopSec=3"
    add_service(guest, "early", service=deaf)
    unneeded = f"[Unit]\nStopWhenUnneeded=yes\n[Service]\nExecStart=/bin/sleep infinity\n{deaf}\n"
    for name in ("worker", "shared"):
        guest.write(f"/etc/systemd/system/{name}.service", unneeded)
    guest.write("/etc/systemd/system/app.target", "[Unit]\nWants=worker.service shared.service\n")
    guest.write("/etc/systemd/system/other.target", "[Unit]\nWants=shared.service\n")
    guest.run("systemctl start app.target other.target")

    guest.install_lameduck('[[step]]\nname = "units"\nstop_units = ["app.target"]\n')
    assert "systemd killed worker.service" in guest.run("! lameduck drain 2>&1").stdout
    guest.run("systemctl is-active shared && lameduck undrain && systemctl is-active worker")

    earlier = '[[step]]\nname = "ask"\nrun = "systemctl stop early"\n'
    guest.write("/etc/lameduck/config.toml", earlier + '[[step]]\nname = "units"\nstop_units = ["early"]\n')
    assert "systemd killed early.service" in guest.run("systemctl reload lameduck && ! lameduck drain 2>&1").stdout


def test_a_killed_unit_that_waits_for_its_restart_fails_and_a_needed_one_comes_back(guest):
    sleeps, units = "[Service]\nExecStart=/bin/sleep infinity\n", "/etc/systemd/system"
    files = {
        "/opt/app": "#!/bin/sh\n(trap '' TERM; sleep infinity) &\nuntil [ -e /run/quit ]; do sleep 0.2; done\n",
        f"{units}/app.service": "[Service]\nExecStart=/opt/app\nTimeoutStopSec=1\nRestart=always\nRestartSec=120\n",
        f"{units}/db.service": sleeps,
        f"{units}/pool.service": f"[Unit]\nRequires=db.service\nStopWhenUnneeded=yes\n{sleeps}",
        f"{units}/web.service": f"[Unit]\nWants=pool.service\n{sleeps}",
    }
    ask = "touch /run/quit; until systemctl show app | grep -qx SubState=auto-restart; do sleep 0.2; done; rm /run/quit"
    steps = f'[[step]]\nname = "ask"\nrun = "{ask}"\n[[step]]\nname = "units"\nstop_units = ["app", "db"]\n'
    guest.install_lameduck(steps, files)
    assert "systemd killed app.service" in guest.run("systemctl start app web && ! lameduck drain 2>&1").stdout
    assert guest.run("lameduck undrain >/dev/null && systemctl is-active db pool").stdout.split() == ["active"] * 2


def test_the_undo_calls_off_a_stop_that_waits_for_another(guest):
    sleeps = "[Service]\nExecStart=/bin/sleep infinity\n"
    worker = f"[Unit]\nPartOf=app.service\nAfter=app.service\n{sleeps}ExecStop=/bin/sleep 6\n"
    files = {"/etc/systemd/system/app.service": sleeps, "/etc/systemd/system/worker.service": worker}
    guest.install_lameduck('[[step]]\nname = "units"\nstop_units = ["app"]', files)
    guest.run("systemctl start app worker && lameduck drain --no-wait")
    guest.run("until systemctl list-jobs | grep -q app.service; do sleep 0.2; done; lameduck undrain")
    guest.run("while systemctl list-jobs | grep -q app.service; do sleep 0.2; done")
    assert guest.run("systemctl is-active app worker").stdout.split() == ["active", "active"]


@pytest.mark.parametrize("verb", ["start", "restart"])
def test_a_unit_that_waits_to_start_counts_as_running_and_a_rehearsal_spares_a_transient_one(guest, verb):
    after_slow = "[Unit]\nWants=slow.service\nAfter=slow.service\n"
    files = {
        "/etc/systemd/system/slow.service": "[Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=/bin/sleep 8\n",
        "/etc/systemd/system/app.service": f"{after_slow}[Service]\nExecStart=sleep 9999\n",
    }
    guest.install_lameduck('[[step]]\nname = "units"\nstop_units = ["app"]', files)
    guest.run(f"lameduck drain && systemctl {verb} --no-block app && lameduck drain && systemctl start slow")
    guest.run("sleep 1 && ! systemctl is-active app && lameduck undrain && systemctl is-active app")

    guest.write("/etc/lameduck/config.toml", '[[step]]\nname = "units"\nstop_units = ["fleeting"]')
    guest.run("systemd-run --unit=fleeting sleep 9999 && systemctl reload lameduck")
    assert "is transient" in guest.run("! lameduck rehearse 2>&1 && systemctl is-active fleeting").stdout


@pytest.mark.parametrize("collect", ["inactive", "inactive-or-failed"])
@pytest.mark.parametrize(("end", "is_kill"), [("kill -9 $$", True), ("exit 137", True), ("exit 143", False)])
def test_a_kill_that_systemd_did_not_send_fails_the_step(guest, end, is_kill, collect):
    files = {
        "/opt/app": f"#!/bin/sh\ntrap '{end}' TERM\ntouch /run/ready\nsleep infinity &\nwait\n",
        "/etc/systemd/system/app.service": f"[Unit]\nCollectMode={collect}\n[Service]\nExecStart=/opt/app\n",
    }
    guest.install_lameduck('[[step]]\nname = "units"\nstop_units = ["app"]\n', files)
    guest.run("systemctl start app && until [ -e /run/ready ]; do sleep 0.1; done")
    for _ in range(2):
        drain = guest.run("lameduck drain 2>&1", check=False)
        assert (drain.returncode, "app.service was killed" in drain.stdout) == (int(is_kill), is_kill)


@pytest.mark.parametrize("enable", ["true", "systemctl add-wants multi-user.target app"])
def test_a_kill_is_excused_only_by_name(guest, enable):
    script = '#!/bin/sh\ntrap "exit $(cat /run/code)" TERM\ntouch /run/ready\nsleep infinity &\nwait\n'
    guest.install_lameduck('[[step]]\nname = "units"\nstop_units = ["app"]\n', {"/opt/app": script})
    for more, code, passes in [("", 137, False), ("", 1, True), ("SuccessExitStatus=137", 137, True)]:
        guest.write("/etc/systemd/system/app.service", f"[Service]\nExecStart=-/opt/app\n{more}\n")
        guest.run(f"echo {code} >/run/code; systemctl daemon-reload; {enable}; systemctl stop app; rm -f /run/ready")
        guest.run("systemctl start app; until [ -e /run/ready ]; do sleep 0.1; done")
        for _ in range(2):
            drain = guest.run("lameduck drain 2>&1", check=False)
            assert (drain.returncode == 0, "app.service was killed" in drain.stdout) == (passes, not passes)
        guest.run("lameduck undrain")


def test_a_unit_that_waits_for_its_restart_fails_only_for_a_kill_in_the_drain(guest):
    service = "[Service]\nExecStart=/bin/sleep infinity\nRestart=always\nRestartSec=120\nWatchdogSec=20\n"
    ask = "until systemctl show app | grep -qx SubState=auto-restart; do sleep 0.2; done"
    steps = f'[[step]]\nname = "ask"\nrun = "{ask}"\n[[step]]\nname = "units"\nstop_units = ["app"]\n'
    guest.install_lameduck(steps, {"/etc/systemd/system/app.service": service})
    guest.run("systemctl start app && systemctl kill -s KILL app && sleep 1 && lameduck drain && lameduck undrain")
    assert "app.service was killed (watchdog)" in guest.run("! lameduck drain 2>&1", timeout=90).stdout


def test_a_kill_counts_in_a_direct_restart_and_not_where_it_is_the_stop_signal(start_guest):
    guest = start_guest(257)
    service = "[Service]\nExecStart=/bin/sleep infinity\nRestart=always\nRestartSec=120\nRestartMode=direct\n"
    steps = """
        step = [
            { name = "meant", stop_units = ["fleeting"] },
            { name = "kill", run = "systemctl kill -s KILL app; sleep 1" },
            { name = "units", stop_units = ["app"] },
        ]
    """
    guest.install_lameduck(steps, {"/etc/systemd/system/app.service": service})
    guest.run("systemctl start app && systemd-run --collect -u fleeting -p KillSignal=SIGKILL sleep 999")
    assert "units: app.service was killed" in guest.run("! lameduck drain 2>&1").stdout


def test_a_killed_stop_command_and_a_timeout_behind_a_bad_exit_fail_the_step(guest):
    script = "#!/bin/sh\ntrap 'exit 143' TERM\n(trap '' TERM; touch /run/ready; exec sleep infinity) &\nwait\n"
    guest.install_lameduck('[[step]]\nname = "units"\nstop_units = ["app"]\n', {"/opt/app": script})
    for unit, cause in [
        ("[Service]\nExecStart=/opt/app\nKillMode=mixed\nExecStop=/bin/sh -c 'kill -9 $$$$'\n", "was killed"),
        ("[Unit]\nCollectMode=inactive-or-failed\n[Service]\nExecStart=/opt/app\nTimeoutStopSec=2\n", "in time"),
    ]:
        guest.write("/etc/systemd/system/app.service", unit)
        guest.run("systemctl stop app; systemctl daemon-reload; rm -f /run/ready; systemctl start app")
        guest.run("until [ -e /run/ready ]; do sleep 0.1; done")
        assert cause in guest.run("! lameduck drain 2>&1 && lameduck undrain").stdout


def test_a_main_process_that_systemd_leaves_running_is_waited_for(guest):
    script = "#!/bin/sh\ntrap 'sleep 4; echo done >/dev/ttyS1; exit' USR1\ntouch /run/ready\nsleep infinity &\nwait\n"
    unit = "[Service]\nExecStart=/opt/app\nKillMode=none\nExecStop=/bin/kill -USR1 $MAINPID\n"
    files = {"/opt/app": script, "/etc/systemd/system/app.service": unit}
    guest.install_lameduck('[[step]]\nname = "units"\nstop_units = ["app"]\n', files)
    guest.run("systemctl start app; until [ -e /run/ready ]; do sleep 0.1; done; lameduck drain")
    assert guest.evidence.texts() == ["done"]


@pytest.mark.parametrize("action", ['stop_units = ["app"]', 'quit_unit = { unit = "app", signal = "TERM" }'])
def test_a_main_process_that_has_outlasted_an_earlier_stop_is_waited_for(guest, action):
    script = (
        "#!/bin/sh\ntrap '' TERM\ntouch /run/ready\nuntil [ -e /run/go ]; do sleep 0.2; done\necho done >/dev/ttyS1\n"
    )
    unit = "[Service]\nExecStart=/opt/app\nSendSIGKILL=no\nTimeoutStopSec=1\n"
    files = {"/opt/app": script, "/etc/systemd/system/app.service": unit}
    guest.install_lameduck(f'[[step]]\nname = "units"\n{action}\n', files)
    guest.run("systemctl start app; until [ -e /run/ready ]; do sleep 0.1; done; systemctl stop app")
    guest.run("systemctl reset-failed app; (sleep 5; touch /run/go) & lameduck drain; echo drained >/dev/ttyS1")
    guest.evidence.wait_for("drained")
    assert guest.evidence.texts() == ["done", "drained"]


@pytest.mark.parametrize("action", ['stop_units = ["app"]', 'quit_unit = { unit = "app", signal = "TERM" }'])
def test_the_undo_fails_and_goes_no_further_if_systemd_refuses_the_start(guest, action):
    service = "[Service]\nExecStart=/bin/sh -c 'trap exit TERM; while sleep 0.2; do :; done'\nSuccessExitStatus=143"
    unit = f"[Unit]\nAssertPathExists=/run/ok\n{service}\n[Install]\nWantedBy=multi-user.target\n"
    guest.write("/etc/systemd/system/app.service", unit)
    guest.run("touch /run/ok; systemctl enable --now app")
    pool = '[[step]]\nname = "pool"\nrun = "true"\nundo = "echo rejoined >/dev/ttyS1"'
    guest.install_lameduck(f'undo_timeout = "3s"\n{pool}\n[[step]]\nname = "app"\n{action}')
    guest.run("lameduck drain && rm /run/ok")
    assert guest.run("lameduck undrain", check=False).returncode == 1
    assert guest.evidence.texts() == []


def test_the_undo_starts_a_socket_before_its_service_and_does_not_wait_for_a_timers_job(guest):
    units = {
        "app.socket": "[Socket]\nListenStream=127.0.0.1:7001",
        "app.service": "[Service]\nExecStart=/bin/sleep infinity",
        "job.timer": "[Timer]\nOnCalendar=daily",
        "job.service": "[Service]\nType=oneshot\nExecStart=/bin/sleep infinity\nSuccessExitStatus=TERM",
    }
    for name, text in units.items():
        guest.write(f"/etc/systemd/system/{name}", text)
    guest.run("systemctl start app.socket job.timer && systemctl start --no-block app job")
    guest.install_lameduck(f'undo_timeout = "10s"\n[[step]]\nname = "units"\nstop_units = {json.dumps(list(units))}')
    guest.run("lameduck drain && lameduck undrain")
    states = guest.run(f"systemctl is-active {' '.join(units)}", check=False).stdout.split()
    assert states == ["active", "active", "active", "activating"]


@pytest.mark.parametrize("wants", ["", "Wants=app.socket"])
def test_doctor_foresees_whether_a_socket_in_a_step_of_its_own_comes_back(guest, wants):
    guest.write("/etc/systemd/system/app.socket", "[Socket]\nListenStream=127.0.0.1:7001")
    guest.write("/etc/systemd/system/app.service", f"[Unit]\n{wants}\n[Service]\nExecStart=/bin/sleep infinity")
    guest.run("systemctl start app.socket && systemctl start app")
    steps = '[[step]]\nname = "a"\nstop_units = ["app.socket"]\n[[step]]\nname = "b"\nstop_units = ["app"]'
    guest.install_lameduck(f'undo_timeout = "6s"\n{steps}')
    warns = "its undo fails while app.service runs" in guest.run("lameduck doctor", check=False).stdout
    guest.run("lameduck drain")
    is_undone = guest.run("lameduck undrain", check=False).returncode == 0
    is_back = guest.run("systemctl is-active app.socket", check=False).returncode == 0
    assert (not warns, is_undone, is_back) == (bool(wants),) * 3


def test_the_undo_passes_a_timers_job_that_has_nothing_to_do_but_not_one_that_cannot_start(guest):
    guest.write("/etc/systemd/system/job.timer", "[Timer]\nOnCalendar=daily")
    job = "[Unit]\nConditionPathExists=/run/work\n[Service]\nExecStart=/bin/sleep infinity"
    guest.write("/etc/systemd/system/job.service", job)
    guest.run("touch /run/work && systemctl start job.timer job")
    guest.install_lameduck('undo_timeout = "6s"\n[[step]]\nname = "a"\nstop_units = ["job.timer", "job"]')
    guest.run("lameduck drain && rm /run/work && lameduck undrain && systemctl is-active job.timer")
    guest.write("/etc/systemd/system/job.service", job.replace("[Unit]", "[Unit]\nRequisite=needed.service"))
    guest.write(
        "/etc/systemd/system/needed.service", "[Unit]\nBefore=job.service\n[Service]\nExecStart=/bin/sleep infinity"
    )
    guest.run("touch /run/work && systemctl daemon-reload && systemctl start needed job && lameduck drain")
    guest.run("rm /run/work && systemctl start job && systemctl stop needed && ! lameduck undrain")
