"""`drain`, `undrain`, `status` and `history` against a running agent."""

import json
import re
import signal
from pathlib import Path

from rig.wait import until

STEPS = """
[[step]]
name = "first"
run = "echo first >>log"
undo = "echo -first >>log"
[[step]]
name = "second"
run = "echo second >>log; test -e broken && echo 'disk is full' && exit 1; while test -e hold; do sleep 0.05; done"
undo = "echo -second >>log"
[[step]]
name = "last"
when = ["terminate"]
run = "echo last >>log"
"""


def log(agent):
    path = agent.directory / "log"
    return path.read_text().split() if path.exists() else []


def test_a_drain_fails_resumes_grows_and_is_undone(start_agent):
    agent = start_agent(STEPS)
    broken = agent.lameduck.write("broken", "")
    failed = agent.cli("drain")
    assert failed.returncode == 1 and "failed: second: disk is full" in failed.stdout

    broken.unlink()
    agent.cli("drain", check=True)
    agent.cli("drain", "--kind", "terminate", check=True)
    agent.cli("undrain", check=True)
    assert log(agent) == ["first", "second", "second", "last", "-second", "-first"]

    agent.cli("drain", check=True)
    history = json.loads(agent.cli("history", "--json", check=True).stdout)
    assert [(run["state"], run["kind"]) for run in history] == [("drained", "stop"), ("restored", "terminate")]
    assert "second  undone" in agent.cli("history", history[1]["run"][:6], check=True).stdout


def test_undrain_cancels_a_drain_that_another_terminal_follows(start_agent):
    agent = start_agent(STEPS)
    assert agent.cli("undrain").returncode == 0
    agent.lameduck.write("hold", "")
    following = agent.spawn("drain")
    until(lambda: "second" in log(agent))
    agent.cli("undrain", check=True)
    assert following.wait() == 1
    assert log(agent) == ["first", "second", "-second", "-first"]


def test_drain_follows_its_run_through_a_restart(start_agent):
    agent = start_agent(STEPS)
    hold = agent.lameduck.write("hold", "")
    following = agent.spawn("drain")
    until(lambda: "second" in log(agent))
    # The run keeps the plan that it started with.
    agent.lameduck.config("")
    agent.restart()
    until(lambda: len(log(agent)) == 3)
    hold.unlink()
    assert following.wait() == 0
    assert log(agent) == ["first", "second", "second"]


def test_signals_drain_nothing_and_a_bad_reload_keeps_the_old_config(start_agent):
    agent = start_agent("")
    agent.lameduck.config(STEPS)
    agent.process.signal(signal.SIGHUP)
    until(lambda: agent.status()["health"]["config"]["detail"].startswith("3 steps"))
    assert agent.stop() == 0
    agent.start()

    agent.lameduck.config("timeuot = 5")
    agent.process.signal(signal.SIGHUP)
    until(lambda: "did you mean `timeout`" in agent.cli("status").stdout)
    assert (agent.status()["run"], log(agent)) == (None, [])
    agent.cli("drain", check=True)
    assert log(agent) == ["first", "second"]


def test_naming_another_config_does_not_run_the_agents_steps(start_agent):
    agent = start_agent(STEPS)
    trial = agent.lameduck.write("trial.toml", "")
    for words in (("drain", "-c", trial), ("-c", trial, "drain"), ("undrain", "-c", trial)):
        done = agent.lameduck.run(*words)
        assert done.returncode == 2 and f"`lameduck run -c {trial}`" in done.stderr
    assert f"the agent's config is {agent.config}" in agent.lameduck.run("status", "-c", trial, check=True).stderr
    assert agent.status()["run"] is None

    (agent.directory / "link").symlink_to(".")
    agent.lameduck.run("drain", "-c", agent.directory / "link" / agent.config.name, check=True)
    agent.lameduck.run("undrain", check=True)
    assert log(agent) == ["first", "second", "-second", "-first"]


def test_a_second_agent_is_refused(start_agent):
    agent = start_agent("")
    second = agent.cli("agent")
    assert second.returncode == 1 and "another agent" in second.stderr
    assert agent.status()["run"] is None


def test_a_script_that_became_writable_is_not_run(start_agent, tmp_path):
    agent = start_agent("")
    script = agent.lameduck.write("steps.d/flush", "#!/bin/sh\necho ran >>log\n", 0o755)
    agent.restart()
    script.chmod(0o777)
    done = agent.cli("drain")
    assert done.returncode == 1 and f"other users can write {script}" in done.stdout
    assert log(agent) == []


def test_a_gigabyte_of_output_does_not_grow_the_agent(start_agent):
    def peak_kib():
        return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{agent.process.pid}/status").read_text())[1])

    agent = start_agent('[[step]]\nname = "flood"\nrun = "test -e flood || exit 1; yes | head -c 1G; echo last"')
    agent.cli("drain")
    before = peak_kib()
    agent.lameduck.write("flood", "")
    report = json.loads(agent.cli("drain", "--json", check=True, timeout=280).stdout)
    assert report["steps"][0]["detail"] == "last"
    assert peak_kib() - before < 2048
    assert len(agent.log()) < 1 << 20
