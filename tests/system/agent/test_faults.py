"""Crashes, and saved state that cannot be written or read."""

import json
import os
import random
import shutil
import signal
import time
from collections import Counter

import pytest

from rig.wait import until

NAMES = [f"s{number}" for number in range(6)]
CHAIN = "".join(f'[[step]]\nname = "{name}"\nrun = "echo {name} >>log; sleep 0.01"\n' for name in NAMES)
HELD = """
[[step]]
name = "first"
run = "echo first >>log"
[[step]]
name = "held"
wait_for = "test -e go"
interval = 0.05
"""


def log(agent):
    path = agent.directory / "log"
    return path.read_text().split() if path.exists() else []


def test_200_kills_at_random_moments_repeat_no_finished_step(start_agent):
    agent, chance, kills = start_agent(CHAIN), random.Random(1), 0
    while kills < 200:
        (agent.directory / "log").unlink(missing_ok=True)
        agent.cli("drain", "--no-wait", check=True)
        kills_before = kills
        while NAMES[-1] not in log(agent):
            time.sleep(chance.uniform(0, 0.03))
            agent.kill9()
            kills += 1
            agent.start()
        # For a moment, the socket may still be that of the agent before, held by a step that it had just forked.
        until(lambda: agent.cli("status").returncode == 0)
        report = agent.wait_for_state("drained")

        ran = log(agent)
        assert ran == sorted(ran) and set(ran) == set(NAMES)
        assert all(
            count <= step["attempts"] for step, count in zip(report["steps"], Counter(ran).values(), strict=True)
        )
        assert sum(step["attempts"] - 1 for step in report["steps"]) <= kills - kills_before
        agent.cli("undrain", check=True)


def test_a_state_folder_that_cannot_be_written_stops_neither_a_drain_nor_its_resumption(start_agent):
    agent = start_agent(HELD)
    agent.stop()
    shutil.rmtree(agent.lameduck.state_dir)
    agent.lameduck.write("state", "a file, where the folder should be")
    agent.start()
    assert "kept in memory" in agent.status()["health"]["state"]["detail"]
    agent.cli("drain", "--no-wait", check=True)
    until(lambda: agent.status()["run"]["steps"][1]["state"] == "running")
    agent.kill9()
    agent.start()
    agent.lameduck.write("go", "")
    agent.wait_for_state("drained")
    assert log(agent) == ["first"]


def test_a_disk_that_hangs_stops_no_drain_and_gets_the_run_when_it_is_back(start_agent):
    agent = start_agent(HELD)
    agent.cli("drain", "--no-wait", check=True)
    until(lambda: agent.status()["run"]["steps"][1]["state"] == "running")
    file = agent.lameduck.state_dir / "run.jsonl"
    until(file.exists)
    os.mkfifo(fifo := agent.directory / "fifo")
    fifo.replace(file)
    agent.lameduck.write("go", "")
    agent.wait_for_state("drained")
    assert "is too slow" in agent.status()["health"]["state"]["detail"]

    file.read_bytes()
    until(file.is_file, what="the run to be saved anew")
    [run] = until(lambda: json.loads(agent.cli("history", "--json", check=True).stdout))
    assert run["state"] == "drained" and '"outcome":{"verdict":"drained"}' in file.read_text()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:100], "it is cut short"),
        (lambda text: text.replace('"format":2', '"format":3'), "which a newer lameduck wrote"),
    ],
)
def test_state_that_cannot_be_read_is_kept_and_not_trusted(start_agent, damage, cause):
    agent = start_agent(CHAIN)
    agent.cli("drain", check=True)
    agent.stop()
    file = agent.lameduck.state_dir / "run.jsonl"
    file.write_text(damaged := damage(file.read_text()))
    agent.start()

    status = agent.status()
    assert status["run"] is None and cause in status["health"]["state"]["detail"]
    assert file.with_suffix(".unreadable").read_text() == damaged
    agent.cli("drain", check=True)
    assert log(agent) == NAMES * 2


@pytest.mark.parametrize(("field", "undone"), [("boot", True), ("machine", False)])
def test_another_boot_undoes_and_another_machine_does_not(start_agent, field, undone):
    agent = start_agent('[[step]]\nname = "a"\nrun = "true"\nundo = "echo undone >>log"')
    agent.cli("drain", check=True)
    agent.stop()
    file = agent.lameduck.state_dir / "run.jsonl"
    first, rest = file.read_text().split("\n", 1)
    opening = json.loads(first)
    opening["identity"][field] = "another"
    file.write_text(json.dumps(opening) + "\n" + rest)
    agent.start()

    if undone:
        agent.wait_for_state("restored")
    else:
        assert agent.status()["run"] is None
    assert log(agent) == ["undone"] * undone


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("stopped_in", ["check", "optional step"])
def test_a_request_that_ran_out_while_the_agent_was_away_does_no_more(start_agent, tmp_path, stopped_in, is_frozen):
    hang = f"touch {tmp_path}/hanging; sleep 60"
    last = (
        f'check = "{hang}"'
        if stopped_in == "check"
        else f'[[step]]\nname = "last"\non_failure = "continue"\nrun = "{hang}"'
    )
    agent = start_agent(f'timeout = "8s"\n[[step]]\nname = "work"\nrun = "echo ran >>{tmp_path}/ran"\n{last}')
    if stopped_in == "check":
        agent.cli("drain", check=True)
    agent.cli("drain", "--no-wait", check=True)
    until((tmp_path / "hanging").exists)
    if is_frozen:
        agent.process.signal(signal.SIGSTOP)
        time.sleep(14)
        agent.process.signal(signal.SIGCONT)
    else:
        agent.stop()
        time.sleep(8)
        agent.start()
    assert "not running in time" in agent.wait_for_state("timed_out")["detail"]
    assert (tmp_path / "ran").read_text() == "ran\n"
