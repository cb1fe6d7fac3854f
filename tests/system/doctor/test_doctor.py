"""`doctor` passes a healthy machine, and finds each fault that is planted on it."""

import json
import socket

import pytest

from rig import binary
from rig.wait import until

CONFIG = """
timeout = "10m"

[metrics]
file = "/run/lameduck.prom"

[[step]]
name = "script"
run = "/opt/drain"
timeout = "1m"

[[step]]
name = "units"
stop_units = ["app"]
timeout = "1m"

[[callback]]
url = "http://{receiver}/"
"""
FILES = {
    "/opt/drain": "#!/bin/sh\necho ran >/dev/ttyS1\n",
    "/etc/systemd/system/app.service": (
        "[Service]\nExecStart=/bin/sleep infinity\nTimeoutStopSec=45\n[Install]\nWantedBy=multi-user.target\n"
    ),
}


def drop_in(folder, text):
    """The commands that add a drop-in under /etc/systemd and take it away."""
    reload = "systemctl kill -s HUP systemd-logind" if "logind" in folder else "systemctl daemon-reload"
    file = f"/etc/systemd/{folder}/zzz.conf"
    return f"printf '{text}\\n' | install -D -m 644 /dev/stdin {file} && {reload}", f"rm {file} && {reload}"


def extra_config(text):
    file = "/etc/lameduck/conf.d/extra.toml"
    return f"printf '{text}\\n' | install -D -m 644 /dev/stdin {file}", f"rm {file}"


# How to plant it and mend it, then the check that finds it, its level, and words from what it says.
FAULTS = [
    (*drop_in("logind.conf.d", "[Login]\\nInhibitDelayMaxSec=5"), "logind's delay", "problem", "zzz.conf"),
    (*drop_in("logind.conf.d", "[Login]\\nHandlePowerKey=ignore"), "power button", "problem", "`ignore`"),
    (*drop_in("system/lameduck-guard.service.d", "[Service]\\nTimeoutStopSec=20"), "guard", "warning", "allows 20s"),
    (*drop_in("system/poweroff.target.d", "[Unit]\\nJobTimeoutSec=30"), "whole shutdown", "warning", "allows 30s"),
    ("systemctl stop lameduck-guard", "systemctl start lameduck-guard", "guard", "warning", "is inactive"),
    ("systemctl stop lameduck-guard lameduck", "systemctl start lameduck lameduck-guard", "lock", "problem", "no lock"),
    ("systemctl disable lameduck lameduck-guard", "lameduck install", "next boot", "problem", "not enabled"),
    ("systemctl disable app", "systemctl enable app", "app.service", "warning", "not ordered before the guard"),
    ("chmod -x /opt/drain", "chmod +x /opt/drain", "step script", "problem", "chmod +x /opt/drain"),
    ("chmod o+w /opt/drain", "chmod o-w /opt/drain", "step script", "problem", "other users can write"),
    ("echo systemctl stop app >>/opt/drain", "sed -i 3d /opt/drain", "step script", "warning", "/opt/drain:3"),
    (*extra_config('[[step]]\\nname = "x"\\nstop_units = ["ap"]'), "step x", "problem", "no unit ap.service"),
    (*extra_config('stop_limit = "1m"'), "config", "warning", "the agent runs another config"),
    (*extra_config("timeot = 5"), "config", "problem", "extra.toml:1"),
]


def findings(diagnosis):
    """A disk that is slow is the busy host's doing."""
    return [check for check in diagnosis["checks"] if check["level"] != "ok" and "is too slow" not in check["detail"]]


def finds(diagnosis, name, level, words):
    return any(
        (check["name"], check["level"]) == (name, level) and words in check["detail"] and check["fix"]
        for check in findings(diagnosis)
    )


def wait_for(diagnose, wanted, what):
    """Asks until a diagnosis is as wanted: logind, the agent and its files follow a change in their own time."""
    seen = []

    def ask():
        seen.append(diagnose())
        return seen[-1] if wanted(seen[-1]) else None

    try:
        return until(ask, 180, what, interval=1)
    except TimeoutError as error:
        error.add_note(f"last found: {findings(seen[-1])}")
        raise


@pytest.mark.timeout(1200)
def test_a_healthy_machine_passes_and_each_planted_fault_is_found(guest, receiver):
    def doctor():
        done = guest.run("lameduck doctor --json", check=False, timeout=200)
        assert "{" in done.stdout, done.stderr
        diagnosis = json.loads(done.stdout)
        assert done.returncode == (0 if diagnosis["protected"] else 1)
        return diagnosis

    def wait_healthy():
        return wait_for(doctor, lambda it: it["protected"] and not findings(it), "a healthy machine")

    def wait_found(name, level, words):
        protected = level == "warning"
        wait_for(doctor, lambda it: finds(it, name, level, words) and it["protected"] == protected, f"{name}: {words}")

    guest.copy_in(binary.path(), "/root/lameduck")
    before = json.loads(guest.run("/root/lameduck doctor --json", check=False, timeout=200).stdout)
    problems = [(check["name"], check["fix"]) for check in before["checks"] if check["level"] == "problem"]
    assert problems == [("agent", "run `lameduck install`")]

    guest.install_lameduck(CONFIG.format(receiver=guest.forward(receiver.port)), FILES)
    guest.run("systemctl enable --now app", timeout=200)
    healthy = wait_healthy()
    assert healthy["needs"] == {"worst_case_seconds": 120, "slowest_run_seconds": None}
    assert [(limit["name"], limit["seconds"], limit["tightest"]) for limit in healthy["limits"]] == [
        ("timeout", 600, True),
        ("logind's delay", 630, False),
        ("guard", 1800, False),
        ("whole shutdown", 1800, False),
        ("app.service", 45, False),
    ]
    assert healthy["limits"][1]["source"].endswith("/00-lameduck.conf")
    until(lambda: "\nlameduck_protected 1\n" in guest.read("/run/lameduck.prom"), what="the metrics", interval=1)

    for plant, mend, *finding in FAULTS:
        guest.run(plant, timeout=200)
        wait_found(*finding)
        guest.run(mend, timeout=200)

    wait_healthy()
    refused = guest.run("setpriv --reuid 65534 lameduck doctor", check=False)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "sudo /usr/local/bin/lameduck doctor" in refused.stderr
    assert (guest.evidence.texts(), receiver.reports) == ([], [])


def test_the_screen_shows_limits_against_the_history(start_agent):
    agent = start_agent('timeout = "1m"\nstop_limit = 1\n[[step]]\nname = "slow"\nrun = "sleep 1.2"\n')

    def doctor():
        return json.loads(agent.cli("doctor", "--json").stdout)

    assert finds(doctor(), "hypervisor's stop", "warning", "the plan can take 1m")

    agent.cli("drain", check=True)
    # The agent does not wait for a slow disk, so the history can follow the verdict.
    diagnosis = wait_for(doctor, lambda it: it["needs"]["slowest_run_seconds"], "the run in the history")
    assert finds(diagnosis, "hypervisor's stop", "problem", "the slowest run took")
    assert finds(diagnosis, "agent", "warning", "out of service")

    done = agent.cli("doctor")
    lines = done.stdout.splitlines()
    assert done.returncode == 1
    assert ["worst case" in lines[0], "slowest run" in lines[1], "◀ tightest: `stop_limit`" in lines[2]] == [True] * 3
    assert lines[0].count("█") > lines[2].count("█") > 0
    assert lines[-1].startswith("Not protected: 2 problems")


@pytest.fixture
def closed_port():
    """Bound, so that no other test's server can take it."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def test_endpoints_are_reached_and_nothing_is_changed(lameduck, receiver, closed_port):
    config = f"""
        [[step]]
        name = "leave"
        http = {{ method = "DELETE", url = "{receiver.url}/host" }}
        [[callback]]
        url = "http://127.0.0.1:{closed_port}/secret-path"
        [aws]
        metadata_url = "http://127.0.0.1:{closed_port}"
    """
    done = lameduck.run("doctor", "--json", "-c", lameduck.config(config))
    levels = {check["name"]: check["level"] for check in json.loads(done.stdout)["checks"]}
    assert [levels[name] for name in ("step leave", "callback 1", "aws", "agent")] == ["ok", *["problem"] * 3]
    assert "secret-path" not in done.stdout
    assert all(request.method in ("GET", "HEAD", "OPTIONS") for request in receiver.requests)


def test_a_script_that_stops_a_unit_is_found_wherever_the_command_names_it(lameduck):
    script = lameduck.write("stop", "#!/bin/sh\nsystemctl stop app\n", 0o755)
    commands = ["bash -e stop", f"timeout 60 {script}", "sync && ./stop"]
    config = "".join(f'[[step]]\nname = "{index}"\nrun = "{run}"\n' for index, run in enumerate(commands))
    checks = json.loads(lameduck.run("doctor", "--json", "-c", lameduck.config(config)).stdout)["checks"]
    assert [check["name"] for check in checks if f"{script}:2" in check["detail"]] == ["step 0", "step 1", "step 2"]
