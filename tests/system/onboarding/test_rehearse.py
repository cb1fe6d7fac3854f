"""`lameduck rehearse` and `lameduck demo`, judged by what a web server and the steps saw."""

import json
import re
import signal

import pytest

from rig.http import HANG, Reply, Server
from rig.wait import until


def steps(directory, second='sleep = "500ms"', top=""):
    return f"""{top}
        [[step]]
        name = "leave"
        run = "echo leave $LAMEDUCK_KIND >>{directory}/log"
        undo = "echo rejoin >>{directory}/log"
        [[step]]
        name = "second"
        {second}
        [[step]]
        name = "delete"
        when = ["terminate"]
        run = "echo deleted >>{directory}/log"
    """


class Rehearsal:
    """Runs with an agent or without."""

    def __init__(self, has_agent, start_agent, lameduck):
        self._has_agent, self._start_agent, self._lameduck = has_agent, start_agent, lameduck
        self.directory, self.agent = lameduck.directory, None

    def start(self, *flags, **config):
        text = steps(self.directory, **config)
        if not self._has_agent:
            return self._lameduck.spawn("rehearse", "-c", self._lameduck.config(text), *flags)
        self.agent = self._start_agent(text)
        return self.agent.spawn("rehearse", *flags)

    def log(self):
        file = self.directory / "log"
        return file.read_text().splitlines() if file.exists() else []


@pytest.fixture(params=["agent", "alone"])
def rehearsal(request, start_agent, lameduck):
    return Rehearsal(request.param == "agent", start_agent, lameduck)


@pytest.fixture
def web(cleanup, tmp_path):
    """It fails each request while the file `down` exists, and counts those."""

    def handle(_):
        if not (tmp_path / "down").exists():
            return Reply()
        server.refused += 1
        return Reply(503)

    server = cleanup.enter_context(Server(handle))
    server.refused = 0
    return server


def test_it_drains_undoes_and_counts_every_request(rehearsal, web):
    process = rehearsal.start("--url", web.url)
    assert process.wait() == 0 and rehearsal.log() == ["leave stop", "rejoin"]
    assert process.stdout().splitlines()[-1] == f"0 of {len(web.requests)} requests failed"
    assert re.search(r"^second +done +\S+ +10s +\d+ +0$", process.stdout(), re.MULTILINE)
    if rehearsal.agent:
        run = rehearsal.agent.status()["run"]
        assert (run["trigger"], run["state"]) == ("rehearse", "restored")


def test_it_names_the_step_in_which_requests_failed(rehearsal, web, tmp_path):
    outage = f"cd {tmp_path}; sleep 0.5; touch down; sleep 1; rm down; sleep 2"
    process = rehearsal.start("--url", web.url, "--json", second=f'run = "{outage}"\nundo = "true"')
    assert process.wait() == 1
    found = json.loads(process.stdout())
    assert (found["requests"], found["failed"]) == (len(web.requests), web.refused) and found["drained"]
    assert [(it["name"], it["failed"]) for it in found["timeline"] if it["failed"]] == [("second", web.refused)]
    assert sum(it["requests"] for it in found["timeline"]) == found["requests"]


def test_a_url_that_fails_beforehand_drains_nothing(rehearsal, web, tmp_path):
    (tmp_path / "down").touch()
    process = rehearsal.start("--url", web.url)
    assert (process.wait(), rehearsal.log()) == (1, []) and "before the drain" in process.log()


def test_a_failed_drain_is_undone_too(rehearsal):
    process = rehearsal.start(second='run = "echo no peer; false"\nundo = "true"')
    assert (process.wait(), rehearsal.log()) == (1, ["leave stop", "rejoin"]) and "no peer" in process.stdout()


def test_a_step_without_an_undo_needs_force_and_an_irreversible_one_never_runs(rehearsal):
    process = rehearsal.start(second='run = "true"')
    assert (process.wait(), rehearsal.log()) == (2, []) and "no undo for `second`" in process.log()
    irreversible = 'when = ["stop"]\nconsul = { action = "leave", address = "127.0.0.1:1" }'
    assert (rehearsal.start("--force", second=irreversible).wait(), rehearsal.log()) == (2, [])
    process = rehearsal.start("--force", second='run = "true"', top="poweroff_is_final = true")
    assert (process.wait(), rehearsal.log()) == (0, ["leave reboot", "rejoin"]) and "stays done" in process.stdout()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGQUIT])
def test_an_interrupt_undoes(rehearsal, number):
    process = rehearsal.start(second='sleep = "10m"')
    until(rehearsal.log)
    process.signal(number)
    assert (process.wait(), rehearsal.log()) == (1, ["leave stop", "rejoin"])


@pytest.mark.parametrize("victims", ["command", "agent", "both"])
def test_the_agent_undoes_whoever_is_killed(start_agent, lameduck, victims):
    rehearsal = Rehearsal(True, start_agent, lameduck)
    process = rehearsal.start(second='sleep = "10m"')
    process.wait_for_log("second: running")
    if victims != "command":
        rehearsal.agent.kill9()
    if victims != "agent":
        process.kill9()
    if victims != "command":
        rehearsal.agent.start()
    rehearsal.agent.wait_for_state("restored")
    assert rehearsal.log() == ["leave stop", "rejoin"] and process.wait() != 0


def test_a_real_request_is_never_undone_by_a_rehearsal(start_agent, lameduck, tmp_path):
    rehearsal = Rehearsal(True, start_agent, lameduck)
    process = rehearsal.start(second=f'wait_for = "test -e {tmp_path}/go"')
    until(rehearsal.log)
    rehearsal.agent.cli("drain", "--no-wait", check=True)
    (tmp_path / "go").touch()
    assert process.wait() == 1 and "another request has joined" in process.stdout()
    again = rehearsal.agent.cli("rehearse")
    assert again.returncode == 2 and "drained or draining already" in again.stderr
    assert (rehearsal.agent.status()["run"]["state"], rehearsal.log()) == ("drained", ["leave stop"])


def test_no_rehearsal_runs_beside_the_agent_or_over_the_drain_of_one_that_is_down(start_agent, lameduck, tmp_path):
    agent = start_agent(steps(tmp_path))
    assert agent.cli("rehearse", "-c", lameduck.config(steps(tmp_path))).returncode == 2
    agent.cli("drain", check=True)
    agent.stop()
    assert agent.cli("rehearse").returncode == 2
    assert (tmp_path / "log").read_text() == "leave stop\n"


def test_a_rehearsal_leaves_the_work_of_an_agent_that_has_started_meanwhile(start_agent, tmp_path):
    agent = start_agent(steps(tmp_path, second=f'wait_for = "test -e {tmp_path}/go"'))
    agent.stop()
    process = agent.spawn("rehearse")
    until((tmp_path / "log").exists)
    agent.start()
    agent.cli("drain", "--no-wait", check=True)
    (tmp_path / "go").touch()
    assert process.wait() == 1 and "rejoin" not in (tmp_path / "log").read_text()


def test_an_undo_that_fails_is_named(rehearsal):
    process = rehearsal.start(second='run = "true"\nundo = "false"', top='undo_timeout = "1s"')
    assert process.wait() == 1 and re.search("NOT back in service.*cannot undo second", process.stdout())


def test_a_url_that_redirects_drains_nothing(rehearsal, cleanup):
    balancer = cleanup.enter_context(Server(lambda _: Reply(301, "", {"Location": "https://lb.example/"})))
    assert rehearsal.start("--url", balancer.url).wait() == 1 and rehearsal.log() == []


def test_the_demo_loses_requests_only_without_a_drain_and_needs_no_other_program(lameduck):
    shown = lameduck.run("demo", env={"PATH": "/none"}, check=True).stdout
    (lost, _), (lost_with_a_drain, sent) = (map(int, it) for it in re.findall(r"(\d+) of (\d+) requests", shown))
    assert lost > 0 and lost_with_a_drain == 0 and sent > 0


def test_ctrl_c_while_requests_hang_is_no_pass(lameduck, cleanup, tmp_path):
    down = tmp_path / "down"
    web = cleanup.enter_context(Server(lambda _: HANG if down.exists() else Reply()))
    config = lameduck.config(f'[[step]]\nname = "leave"\nrun = "touch {down}"\nundo = "rm {down}"\n')
    rehearsal = lameduck.spawn("rehearse", "--url", web.url, "-c", config)
    until(down.exists)
    until(lambda: not down.exists())
    sent = len(web.requests)
    until(lambda: len(web.requests) > sent + 10)
    rehearsal.signal(signal.SIGINT)
    assert rehearsal.wait() == 1
